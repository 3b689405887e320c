"""The scheduler records when and why a job was blocked, held or ended before a rerun."""

from gridtui.core.states import SubjobState
from gridtui.core.timing.attempt_table import AttemptTable, TimedAttempt, pack_attempts
from gridtui.core.wait_periods import WaitKind
from tests.support.core_simulator import CoreSimulator


class RecordingSimulator(CoreSimulator):
    """Collects each ended period as its kind, its cause and its length."""

    def __init__(self):
        super().__init__({"a": 1})
        self.periods = []

    def observe_effects(self, effects):
        for _, (kind, cause, started_at, ended_at) in effects.ended_wait_periods:
            self.periods.append((kind, cause.partition(":")[0], ended_at - started_at))


def test_each_wait_of_a_job_is_recorded_with_its_cause():
    simulator = RecordingSimulator()
    job = simulator.submit_task()
    simulator.disconnect_node("a")
    simulator.run_iteration(7)
    simulator.connect_node("a")
    simulator.end_attempt(job.id, exit_status=1, elapsed_seconds=0)
    simulator.run_iteration(60)
    simulator.drain_node("a", "disk swap")
    simulator.run_operation("rerun", job.id)
    simulator.run_iteration(5)
    simulator.run_operation("hold", job.id)
    simulator.run_iteration(3)
    simulator.run_operation("cancel", job.id)
    assert simulator.periods == [
        (WaitKind.UNOBSERVED, "a is unreachable", 7),
        (WaitKind.BLOCKED, "ended, until it was rerun or accepted", 60),
        (WaitKind.BLOCKED, "a is drained (disk swap)", 5),
        (WaitKind.BLOCKED, "Held by operator", 3),
    ]
    assert job.status.wait_period is None


def test_waiting_for_a_slot_is_no_wait_period():
    simulator = RecordingSimulator()
    simulator.submit_task()
    simulator.submit_task()
    simulator.run_iteration(9)
    simulator.finish_all_attempts()
    assert simulator.periods == []


def test_suspension_is_blocked_time_and_not_part_of_the_attempt():
    simulator = RecordingSimulator()
    job = simulator.submit_task()
    scheduler, attempt = simulator.scheduler, simulator.get_subjob(job.id).live_attempt
    scheduler.handle_attempt_progress(simulator.now, attempt, SubjobState.RUNNING, simulator.now)
    for seconds, is_suspended in (2, True), (30, False):
        simulator.run_iteration(seconds)
        scheduler.handle_suspension_reported(simulator.now, attempt, is_suspended)
        scheduler.handle_attempt_progress(
            simulator.now, attempt, SubjobState.RUNNING, attempt.started_at
        )
        simulator.run_iteration()
    assert simulator.periods == [(WaitKind.BLOCKED, "suspended", 30)]
    chunk = pack_attempts([TimedAttempt(attempt, "running")], simulator.state.nodes, simulator.now)
    assert AttemptTable(chunk).durations == [2]

"""The predicted time left, the `due` time that uses it, and stragglers."""

import pytest
from msgspec.structs import replace

from gridtui.core.events import EventKind
from gridtui.core.model import AttemptOutcome
from gridtui.core.reporting.view_builders import build_job_view, build_subjob_view
from gridtui.core.states import SubjobState
from gridtui.runner.shared.protocol import AttemptSample, EndReason, NodeUsageReport
from gridtui.specs.task import TaskSpec
from tests.support.core_simulator import CoreSimulator
from tests.support.job_replay import (
    CHECKPOINTS,
    SCENARIOS,
    build_step_history,
    compute_mean_error,
    replay_scenario,
    update_forecast,
)

LINES = [f"D{index},,,*" for index in range(8)]


def submit_grid(simulator, **options):
    return simulator.submit_grid("*=a,b", *LINES, **{"steps": ("one",)} | options)


def build_history(**seconds_by_step):
    return {
        step: build_step_history({f"D{index}": seconds for index in range(8)})
        for step, seconds in seconds_by_step.items()
    }


def mark_running(simulator):
    for attempt in simulator.state.live_attempts.values():
        simulator.scheduler.handle_attempt_progress(
            simulator.now, attempt, SubjobState.RUNNING, attempt.started_at
        )


def finish_subjobs(simulator, *subjob_ids):
    for attempt in [simulator.get_subjob(key).live_attempt for key in subjob_ids]:
        outcome = AttemptOutcome(
            end_reason=EndReason.EXITED,
            exit_status=0,
            started_at=attempt.started_at,
            elapsed_seconds=simulator.now - attempt.started_at,
        )
        simulator.scheduler.handle_attempt_ended(simulator.now, attempt, outcome)
    simulator.run_iteration()
    mark_running(simulator)


def report_sample(simulator, subjob_id, cpu_seconds, silent_seconds):
    subjob = simulator.get_subjob(subjob_id)
    sample = AttemptSample(0, cpu_seconds, 100, 100, "text", silent_seconds)
    simulator.scheduler.handle_attempt_sampled(simulator.now, subjob.live_attempt, sample)
    return build_subjob_view(subjob)


@pytest.fixture
def simulator():
    return CoreSimulator({"a": 2, "b": 2}, resources={"db": 1})


@pytest.mark.parametrize("name", SCENARIOS)
def test_replayed_jobs_are_predicted_within_15_percent(name):
    runs = [replay_scenario(SCENARIOS[name], seed) for seed in range(15)]
    for part, predictions in zip(CHECKPOINTS, zip(*runs, strict=True), strict=True):
        for item in predictions:
            assert abs(item.predicted_seconds - item.true_seconds) < 0.15 * item.total_seconds
        # After that, the noise of the last long subjob is a large part of what little is left.
        if part <= 0.75:
            assert compute_mean_error(predictions, "predicted_seconds") < 0.15


def test_there_is_no_time_left_until_three_subjobs_have_finished(simulator):
    job = submit_grid(simulator)
    simulator.run_iteration(60)
    finish_subjobs(simulator, "1.D0", "1.D1")
    assert update_forecast(simulator, job) is None
    assert build_job_view(simulator.state, job).remaining_seconds is None
    finish_subjobs(simulator, "1.D2", "1.D3")
    assert update_forecast(simulator, job) == 60
    simulator.run_iteration(10)
    assert build_job_view(simulator.state, job).remaining_seconds == 50
    simulator.run_iteration(100)
    assert build_job_view(simulator.state, job).remaining_seconds is None
    assert update_forecast(simulator, job)
    simulator.run_operation("hold", 1)
    assert build_job_view(simulator.state, job).remaining_seconds is None


@pytest.mark.parametrize(
    ("settings", "expected_seconds"),
    [({}, 20), ({"cpus": 2}, 40), ({"max_running": 3}, 30), ({"resources": ["db"]}, 80)],
)
def test_subjobs_are_laid_over_the_slots_and_limits(simulator, settings, expected_seconds):
    job = submit_grid(simulator, **settings)
    assert update_forecast(simulator, job, build_history(one=10)) == pytest.approx(expected_seconds)


def test_memory_drained_nodes_and_other_jobs_reduce_the_slots():
    nodes = {name: {"slots": 2, "memory": "3G"} for name in "ab"}
    simulator, history = CoreSimulator({"a": 2, "b": 2}, nodes=nodes), build_history(one=10)
    assert update_forecast(simulator, submit_grid(simulator, memory="2G"), history) == 40
    simulator.finish_all_attempts()
    simulator.drain_node("b")
    simulator.submit_task()
    assert update_forecast(simulator, submit_grid(simulator), history) == 80


def test_steps_follow_each_other_and_share_the_measured_slowdown(simulator):
    job, history = submit_grid(simulator, steps=("one", "two")), build_history(one=10, two=20)
    assert update_forecast(simulator, job, history) == pytest.approx(20 + 40)
    simulator.run_iteration(20)
    finish_subjobs(simulator, *(f"1.one:D{index}" for index in range(4)))
    assert update_forecast(simulator, job, history) == pytest.approx(20 + 80, rel=0.06)


@pytest.mark.parametrize(("usual_seconds", "is_late"), [(3000, False), (7200, True)])
@pytest.mark.parametrize("is_held", [False, True])
def test_late_is_notified_once_the_prediction_has_held(simulator, usual_seconds, is_late, is_held):
    plan = simulator.build_plan(TaskSpec(command=("work",), hold=is_held, settings={"notify": "x"}))
    conditions = replace(plan.start_conditions, due_at=simulator.now + 3600, due_label="06:00")
    job = simulator.submit_plan(replace(plan, start_conditions=conditions))
    history = {"main": build_step_history({"work": usual_seconds})}
    update_forecast(simulator, job, history)
    assert not simulator.notifications
    for _ in range(2):
        simulator.run_iteration(60)
        update_forecast(simulator, job, history)
    assert simulator.notifications == [(1, "late")] * is_late
    texts = [event.text for event in simulator.events if event.kind is EventKind.LATE]
    assert [text[:45] for text in texts] == [
        "it is due at 06:00, and is predicted to end 1"
    ] * is_late


def test_straggler_is_compared_with_its_history_or_else_with_its_step(simulator):
    job = submit_grid(simulator)
    for names in (["D1", "D2", "D3"], ["D4", "D5", "D6"]):
        simulator.run_iteration(10)
        finish_subjobs(simulator, *(f"1.{name}" for name in names))
    update_forecast(simulator, job)
    assert not build_job_view(simulator.state, job).straggler_count
    simulator.run_iteration(21)
    update_forecast(simulator, job)
    assert build_job_view(simulator.state, job).straggler_examples == {
        "1.D0": "4× its step's median"
    }
    history = build_history(one=10)
    history["one"].seconds_by_name.update(D0=40, D7=2)
    update_forecast(simulator, job, history)
    assert build_job_view(simulator.state, job).straggler_examples == {"1.D7": "10× its usual time"}
    assert simulator.explain_state("1.D7").endswith("for 21s, 10× its usual time")
    assert len(simulator.launched_attempts) == len(LINES)
    finish_subjobs(simulator, "1.D7")
    assert not build_job_view(simulator.state, job).straggler_count


def test_only_subjob_of_a_job_is_a_straggler_at_twice_its_usual_time(simulator):
    job, history = simulator.submit_task(), {"main": build_step_history({"work": 60})}
    mark_running(simulator)
    for seconds, expected in [(119, {}), (1, {"1": "2× its usual time"})]:
        simulator.run_iteration(seconds)
        update_forecast(simulator, job, history)
        assert build_job_view(simulator.state, job).straggler_examples == expected


@pytest.mark.parametrize(
    ("cpu_seconds", "silent_seconds", "expected"),
    [
        (0, 599, ""),
        (0, 1200, "no output for 20m"),
        (0, None, "no output for 1h05m"),
        (3900, 1200, "no output for 20m"),
        (3900, None, ""),
    ],
)
def test_silence_marks_a_straggler(simulator, cpu_seconds, silent_seconds, expected):
    simulator.submit_task()
    mark_running(simulator)
    simulator.run_iteration(3900)
    assert report_sample(simulator, 1, cpu_seconds, silent_seconds).straggler_text == expected


def test_suspended_subjob_is_no_straggler_and_its_paused_time_does_not_count(simulator):
    job, history = simulator.submit_task(), {"main": build_step_history({"work": 6000})}
    mark_running(simulator)
    simulator.run_iteration(660)
    simulator.get_subjob(1).live_attempt.suspended_at = simulator.now
    simulator.run_iteration(3600)
    assert update_forecast(simulator, job, history) == pytest.approx(5340)
    assert report_sample(simulator, 1, 0, 3600).straggler_text == ""


def test_percentages_cover_the_time_between_samples(simulator):
    simulator.submit_task()
    mark_running(simulator)
    node, percentages = simulator.state.nodes["a"], []
    for cpu_seconds, busy_ticks, total_ticks in [(1, 0, 100), (5, 25, 200), (3, 125, 300)]:
        simulator.run_iteration(2)
        percentages.append(report_sample(simulator, 1, cpu_seconds, 0).usage.cpu_percent)
        report = NodeUsageReport(busy_ticks, total_ticks, 1, 4)
        simulator.scheduler.handle_node_sampled(simulator.now, node, report)
    assert percentages == [50, 200, 0]
    assert (node.usage.cpu_history, node.usage.memory_history) == ((25, 100), (25, 25, 25))

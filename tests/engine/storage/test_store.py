"""A stored job matches the job in memory, however many subjobs an operation changes."""

from contextlib import closing

import pytest

from gridtui.config.settings import Settings
from gridtui.core.plan import JobPlan, StepPlan, SubjobSpec
from gridtui.core.subjob_ranges import isolate_members
from gridtui.engine.storage.store import Store
from gridtui.specs.array import ArraySpec
from tests.support.storing_simulator import StoringSimulator, get_persistent_fields

SUBJOB_COUNT = 500


@pytest.fixture
def simulator(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        simulator = StoringSimulator(store, {"a": 2})
        plan = simulator.build_plan(ArraySpec(command=("work",), count=SUBJOB_COUNT))
        simulator.job = simulator.submit_plan(plan)
        yield simulator


def test_loaded_job_matches_memory_after_every_operation(simulator):
    for operation, *ids in [
        ("cancel", "1.9", "1.7", "1.8", "1.20", "1.22"),
        ("hold", "1"),
        ("release", "1.100", "1.102"),
        ("release", "1"),
        ("rerun", "1.8"),
        ("cancel", "1"),
    ]:
        simulator.run_operation(operation, *ids)
        assert get_persistent_fields(simulator.store.load_job(1)) == get_persistent_fields(
            simulator.job
        ), operation
    simulator.finish_all_attempts()
    loaded_job = simulator.store.load_job(1)
    simulator.scheduler.restore_job(loaded_job)
    assert {state: count for state, count in loaded_job.state_counts.items() if count} == {
        "succeeded": 2,
        "cancelled": SUBJOB_COUNT - 2,
    }
    assert loaded_job.steps[0].has_ended


def test_hold_released_by_cancel_on_a_running_finally_order_is_stored_as_released(simulator):
    simulator.run_operation("cancel", 1)
    simulator.finish_all_attempts()
    settings = Settings(queue="main")
    final_step = StepPlan(
        "last", settings, ("work",), subjob_specs=(SubjobSpec("last"),), is_final=True
    )
    simulator.submit_plan(JobPlan("flow", "flow", settings, (final_step,), "/"))
    simulator.run_operation("hold", 2)
    simulator.run_operation("cancel", 2)
    assert [subjob.hold_reason for subjob in simulator.store.load_job(2).subjobs] == [""]


def test_whole_job_operation_takes_few_writes_and_leaves_no_stale_queue_entries(simulator):
    isolate_members(simulator.job.subjobs)
    statements = []
    simulator.store._db.set_trace_callback(statements.append)
    for operation in ("hold", "priority", "release", "priority"):
        simulator.run_operation(operation, 1, priority=20)
    assert 0 < sum("INTO subjob" in statement for statement in statements) < 10
    assert [len(queue.entries) for queue in simulator.state.ready_queues._queues.values()] == [
        SUBJOB_COUNT - 2
    ]

"""Ranges of subjobs save memory and time, and change nothing that a client or the store sees."""

import random
from contextlib import closing

import pytest
from msgspec import structs

from gridtui.config.settings import Settings
from gridtui.core.lifecycle import prefetch
from gridtui.core.plan import JobKind, JobPlan, StepPlan
from gridtui.core.reporting.explanations import explain_job
from gridtui.core.reporting.view_builders import build_job_detail_view, build_subjob_view
from gridtui.core.states import TERMINAL_STATES
from gridtui.core.subjob_ranges import isolate_members, iter_members, resolve_ranges
from gridtui.engine.storage.store import Store
from gridtui.errors import InvalidInputError
from tests.support.storing_simulator import StoringSimulator, get_persistent_fields

OPERATIONS = ("hold", "release", "cancel", "rerun", "accept", "suspend", "resume", "priority")


def build_plan(subjob_count, **settings):
    """Return two numbered steps, of which the second depends on the first, and a final one."""
    settings = Settings(queue="main", **settings)

    def build_step(name, **fields):
        return StepPlan(name, settings, ("work",), subjob_count=subjob_count, **fields)

    steps = (
        build_step("a"),
        build_step("b", dependency_names=("a",)),
        build_step("z", is_final=True),
    )
    return JobPlan(JobKind.FLOW, "ranges", settings, steps, "/")


class WatchedSimulator(StoringSimulator):
    """Also keeps the views that a client would have, from the published changes alone."""

    def __init__(self, store, settings, *, has_ranges):
        self.settings = settings
        self.published_views = {}
        self.has_ranges = has_ranges
        super().__init__(store, {"n1": 2, "n2": 1})
        self.job = self.submit_plan(build_plan(30, **settings))
        self.published_views = self.build_views()

    def prepare_job(self, plan):
        job = super().prepare_job(plan)
        if not self.has_ranges:
            isolate_members(job.subjobs)
        return job

    def observe_effects(self, effects):
        super().observe_effects(effects)
        if effects.reloaded_jobs:
            self.published_views = self.build_views()
        for member in iter_members(resolve_ranges(effects.subjobs_to_publish)):
            self.published_views[member.id] = build_subjob_view(member)

    def build_views(self):
        return {member.id: build_subjob_view(member) for member in iter_members(self.job.subjobs)}

    def describe_job(self):
        return (
            self.build_views(),
            build_job_detail_view(self.state, self.job),
            explain_job(self.state, self.job, self.job.subjobs),
            self.launch_order,
            self.events,
        )

    def apply_random_event(self, seed):
        """Apply the event that `seed` selects, and return its output or error message."""
        generator = random.Random(seed)
        subjob_ids = [f"1.{name}:{generator.randrange(30)}" for name in "aabz"]
        target_ids = generator.sample(["1", "1", "1", "1.a", "1.b", *subjob_ids], 2)
        del target_ids[generator.choice([1, 1, 2]) :]
        node_name = generator.choice([None, None, "n2"])
        try:
            match generator.randrange(12):
                case 0:
                    return self.explain_state(subjob_ids[0])
                case 1 if generator.random() < 0.3:
                    return self.run_operation("move", *target_ids, node_name=node_name)
                case 2:
                    return self.drain_node("n1", generator.choice(["", "", "drained"]))
                case 3:
                    plan = build_plan(generator.choice([20, 30, 40]), **self.settings)
                    if generator.random() < 0.5:
                        plan = structs.replace(plan, steps=(plan.steps[-1], *plan.steps[:-1]))
                    return self.run_operation("rerun", *target_ids, reload=True, plan=plan)
                case 4 | 5 | 6 | 7:
                    operation = generator.choice(OPERATIONS)
                    return self.run_operation(
                        operation,
                        *target_ids,
                        priority=generator.randint(1, 20),
                        node_name=node_name if operation == "rerun" else None,
                    )
        except InvalidInputError as error:
            return str(error)
        for attempt in list(self.state.live_attempts.values())[:3]:
            self.end_attempt(
                attempt.subjob.id,
                exit_status=int(generator.random() < 0.1),
                elapsed_seconds=generator.choice([0.01, 0.01, 1]),
            )
        return None


@pytest.mark.parametrize("seed", range(25))
def test_job_with_ranges_behaves_as_one_with_an_object_for_each_subjob(tmp_path, monkeypatch, seed):
    # The usual prefetch depth comes from an estimate of a ready queue's length, which may differ.
    monkeypatch.setattr(
        prefetch, "_count_missing_attempts", lambda node, *_: 6 - node.used_slot_count
    )
    generator = random.Random(seed)
    settings = {
        "retries": generator.choice([0, 1]),
        "max_failures": generator.choice([None, 3]),
        "tolerated_failures": generator.choice([None, "20%"]),
    }
    with closing(Store(tmp_path / "1")) as store, closing(Store(tmp_path / "2")) as other_store:
        simulator = WatchedSimulator(store, settings, has_ranges=True)
        reference = WatchedSimulator(other_store, settings, has_ranges=False)
        for _ in range(50):
            event_seed = generator.random()
            assert simulator.apply_random_event(event_seed) == reference.apply_random_event(
                event_seed
            )
            assert simulator.describe_job() == reference.describe_job()
            assert simulator.published_views == reference.published_views
            loaded_job = store.load_job(1)
            assert get_persistent_fields(loaded_job) == get_persistent_fields(reference.job)
            for state in TERMINAL_STATES:
                assert loaded_job.state_counts[state] == reference.job.state_counts[state]


def test_operations_on_a_million_subjobs_create_few_objects_and_rows(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        simulator = StoringSimulator(store, {"n1": 2})
        job = simulator.submit_plan(build_plan(500_000))
        assert simulator.run_operation("cancel", "1.a:250000") == ["Job 1: cancelling 1 subjob."]
        assert simulator.run_operation("hold", 1) == [
            "Job 1: held 1,499,997 subjobs, and any retries of 2 running subjobs."
        ]
        simulator.run_operation("release", 1)
        simulator.run_operation("cancel", 1, is_immediate=True)
        simulator.finish_all_attempts()
        assert simulator.run_operation("rerun", 1) == ["Job 1: rerunning 1,499,998 subjobs."]
        simulator.run_operation("rerun", 1, reload=True, plan=build_plan(600_000))
        assert len(job.subjobs) < 16
        assert len(store.load_job(1).subjobs) < 16
        assert simulator.launch_order == ["1.a:0", "1.a:1", "1.a:2", "1.a:3"]


def test_move_that_is_rejected_or_has_one_destination_splits_no_range(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        simulator = StoringSimulator(store, {"n1": 1, "n2": 1})
        job = simulator.submit_plan(build_plan(100))
        with pytest.raises(InvalidInputError, match=r"1\.b:18 and 81 more waits for n9"):
            simulator.run_operation("move", "1.b", source_node_name="n9")
        assert simulator.run_operation("move", "1.b", source_node_name="n1") == [
            "Job 1: moved 100 subjobs to n2."
        ]
    assert len(job.steps_by_name["b"].subjobs) == 1


@pytest.mark.parametrize("operation", ["hold", "move"])
def test_event_names_the_first_members_of_a_selected_range(tmp_path, operation):
    with closing(Store(tmp_path / "store")) as store:
        simulator = StoringSimulator(store, {"n1": 1, "n2": 1, "n3": 1})
        simulator.submit_plan(build_plan(100))
        simulator.run_operation(operation, "1.b")
    expected_ids = " ".join(f"1.b:{index}" for index in range(19))
    assert simulator.events[-1].subject == f"{expected_ids} and 81 more"

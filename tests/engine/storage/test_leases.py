"""Attempts that are dispatched together are stored as one row, and each is restored from it."""

import random
import sqlite3
from contextlib import closing

import pytest

from gridtui.core.model import AttemptOutcome
from gridtui.engine.storage.store import Store
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.array import ArraySpec
from tests.support.storing_simulator import StoringSimulator, get_persistent_fields


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path / "store")) as store:
        yield store


def start_prefetching(store):
    simulator = StoringSimulator(store, {"a": 1, "b": 2})
    simulator.submit_plan(simulator.build_plan(ArraySpec(command=("work",), count=400)))
    simulator.end_attempt("1.0", elapsed_seconds=0.01)
    return simulator


def apply_random_change(simulator, generator):
    """End, return or hold some consecutive live attempts, or change the whole job."""
    attempts = list(simulator.state.live_attempts.values())
    start = generator.randrange(len(attempts) + 1)
    selected = attempts[start : start + generator.choice((1, 5, 30))]
    change = generator.choice(("end", "end", "return", "hold and return", "release"))
    job = simulator.jobs[1]
    if change == "hold and return" and not job.status.hold_reason:
        simulator.run_operation("hold", 1)
    elif change == "release" and job.status.hold_reason:
        simulator.run_operation("release", 1)
    outcome = AttemptOutcome(EndReason.EXITED, "", 0, 0, simulator.now, 0.01)
    for attempt in selected:
        if change == "end":
            simulator.scheduler.handle_attempt_ended(simulator.now, attempt, outcome)
        elif attempt.is_prefetched:
            simulator.scheduler.handle_attempt_returned(simulator.now, attempt)
    simulator.run_iteration(0.1)


def test_prefetched_attempts_share_a_row(store, tmp_path):
    simulator = start_prefetching(store)
    assert len(simulator.state.live_attempts) == 43
    store.close()
    with closing(sqlite3.connect(tmp_path / "store")) as db:
        assert db.execute("SELECT start, stop FROM subjob_ranges").fetchall() == [(4, 44)]
        assert db.execute("SELECT count(*) FROM subjobs").fetchone() == (4,)


@pytest.mark.parametrize("seed", range(4))
def test_stored_attempts_match_memory_after_ends_returns_and_holds(store, seed):
    simulator, generator = start_prefetching(store), random.Random(seed)
    for _ in range(20):
        apply_random_change(simulator, generator)
        assert get_persistent_fields(store.load_job(1)) == get_persistent_fields(simulator.jobs[1])
        expected_nodes = {
            key: item.node_name for key, item in simulator.state.live_attempts.items()
        }
        assert store.quarantine_job(1, simulator.now)[1] == expected_nodes

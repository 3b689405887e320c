"""A CoreSimulator that commits to a real store, as the engine does."""

from gridtui.core.states import TERMINAL_STATES
from gridtui.core.subjob_ranges import iter_members
from gridtui.engine.storage.schema import build_subjob_record
from tests.support.core_simulator import CoreSimulator


class StoringSimulator(CoreSimulator):
    """Stores each new job, and commits the effects of each iteration."""

    def __init__(self, store, slot_counts):
        super().__init__(slot_counts)
        self.store = store

    def prepare_job(self, plan):
        job = super().prepare_job(plan)
        self.store.add_job(self.state, job)
        return job

    def observe_effects(self, effects):
        commit_effects(self.store, self.state, effects)


def commit_effects(store, state, effects):
    """Commit `effects`, which have already been taken from `state`, to `store`."""
    pending_effects, state.effects = state.effects, effects
    store.commit_effects(state, [])
    state.effects = pending_effects


def get_persistent_fields(job):
    """Return the stored fields of each subjob. Non-terminal states are recomputed on load."""
    records = map(build_subjob_record, iter_members(job.subjobs))
    return [
        (
            record.state in TERMINAL_STATES and (record.state, record.reason),
            record.hold_reason,
            record.is_blocked_by_dependency,
            record.attempt_count,
            record.pinned_node_name,
            record.latest_attempt,
        )
        for record in records
    ]

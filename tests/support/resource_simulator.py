"""A core simulator whose runners report memory and GPUs, and whose engine can be restarted."""

from typing import NamedTuple

from gridtui.core.scheduler import Scheduler
from gridtui.specs.array import ArraySpec
from tests.support.core_simulator import CoreSimulator
from tests.support.storing_simulator import commit_effects

GIBIBYTE = 2**30


class NodeSize(NamedTuple):
    """What a node's runner reports."""

    slot_count: int
    memory_gibibytes: int = 64
    gpu_ids: tuple[str, ...] | None = ()
    """None if the runner does not answer the request for its devices."""


class ResourceSimulator(CoreSimulator):
    """Each node's size is unknown until it connects. A `store` gets every commit."""

    def __init__(self, sizes, *, store=None, **options):
        super().__init__(dict.fromkeys(sizes, 1), **{"nodes": {}} | options)
        self.sizes = sizes
        self.store = store

    def _report_connected(self, node, journal_id, known_attempt_ids):
        size = self.sizes[node.name]
        if known_attempt_ids is None:
            known_attempt_ids = [attempt.id for attempt in node.attempts]
        self.scheduler.handle_node_connected(
            self.now,
            node,
            journal_id=journal_id,
            cpu_count=size.slot_count,
            memory_bytes=size.memory_gibibytes * GIBIBYTE,
            known_attempt_ids=set(known_attempt_ids),
        )
        if size.gpu_ids is not None:
            self.scheduler.handle_gpus_discovered(self.now, node, size.gpu_ids)

    def prepare_job(self, plan):
        job = super().prepare_job(plan)
        if self.store:
            self.store.add_job(self.state, job)
        return job

    def submit_array(self, count, **settings):
        spec = ArraySpec(command=("work",), count=count, settings=settings)
        return self.submit_plan(self.build_plan(spec))

    def observe_effects(self, effects):
        if self.store:
            commit_effects(self.store, self.state, effects)

    def restart_engine(self):
        """Replace the scheduler with one that knows only what the store has."""
        self.scheduler = Scheduler(self.state.config, self.now)
        self.state = self.scheduler.state
        self.store.restore_state(self.scheduler)
        self.jobs = {key: self.store.load_job(key) for key in self.store.list_active_job_ids()}
        for job in self.jobs.values():
            self.scheduler.restore_job(job)
        self.run_iteration()

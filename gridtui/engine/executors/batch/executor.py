"""Runs attempts through batch schedulers.

An attempt's PoolLocation is committed before it is written to a spool. The store also records each
pool before its spool is written, and each submission before its submit command runs. A restarted
engine therefore knows which attempts may have been claimed.
"""

import asyncio
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from weakref import WeakKeyDictionary

from gridtui.batch.scheduler_client import SchedulerClient
from gridtui.batch.script import create_tag
from gridtui.core.model import Attempt, BacklogLocation, BatchLocation, Job, PoolLocation, Step
from gridtui.core.scheduling.batch_packing import BatchRequirements, HostSelector
from gridtui.core.scheduling.constraints import get_required_node_names
from gridtui.core.scheduling.scheduler_state import Effects
from gridtui.core.states import SubjobState
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task, run_in_batch_pool
from gridtui.engine.executors.base import Executor, ExecutorContext
from gridtui.engine.executors.batch.monitor import BatchCluster
from gridtui.engine.executors.batch.pool import AttemptPool
from gridtui.engine.executors.batch.provisioner import Provisioner
from gridtui.engine.executors.batch.spool import SpoolRoot
from gridtui.engine.executors.batch.submission import PoolContext, StoredSubmissions, remove_spool
from gridtui.runner.shared.control_messages import SignalRequest, SuspendRequest
from gridtui.runner.shared.file_read import build_read_response
from gridtui.runner.shared.protocol import (
    FileReadRequest,
    FileReadResponse,
    StdinWriteRequest,
    StdinWriteResponse,
)
from gridtui.runner.shared.stdin_spool import build_write_response

log = logging.getLogger(__name__)

type PoolKey = tuple[Step, BatchRequirements]


class BatchExecutor(Executor):
    """The executor for batch queues. It puts attempts into pools, and tracks each pool."""

    def __init__(self, context: ExecutorContext) -> None:
        self._context = context
        self._scheduler = context.scheduler
        self._clusters: dict[SchedulerClient, BatchCluster] = {}
        self._spool_roots: dict[Path, SpoolRoot] = {}
        self._host_selectors: WeakKeyDictionary[Job, HostSelector] = WeakKeyDictionary()
        self._pools_by_tag: dict[str, AttemptPool] = {}
        self._pools_by_key: dict[PoolKey, list[AttemptPool]] = {}
        self._prepared_pools: dict[AttemptPool, bool] = {}
        """The pools with attempts that await a commit, and whether each pool is new."""
        self._committed = asyncio.Event()

    def owns_attempt(self, attempt: Attempt) -> bool:
        return attempt.is_batch

    def restore_attempts(self) -> None:
        """Resume the pools for which a submit command may have run, and requeue the others."""
        records = self._context.store.submissions.load_submissions()
        submissions_by_pool: dict[str, StoredSubmissions] = {}
        for tag, (directory, submission_id) in records.items():
            # A version 1 spool is both a pool and its only submission.
            pool_tag = directory.parent.name if directory.parent.name in records else tag
            submissions_by_pool.setdefault(pool_tag, {})[tag] = directory, submission_id
        submitted_tags = {
            pool_tag
            for pool_tag, submissions in submissions_by_pool.items()
            if any(submission_id is not None for _, submission_id in submissions.values())
        }
        attempts_by_pool: dict[str, list[Attempt]] = {}
        for attempt in list(self._scheduler.state.live_attempts.values()):
            if (tag := _get_pool_tag(attempt)) in submitted_tags:
                attempts_by_pool.setdefault(tag, []).append(attempt)
            elif attempt.is_batch:
                self._scheduler.handle_attempt_returned(get_engine_time(), attempt)
        for tag, submissions in submissions_by_pool.items():
            directory, _ = records[tag]
            if attempts := attempts_by_pool.get(tag):
                pool = self._create_pool(self._get_pool_key(attempts[0]), directory, attempts[0])
                pool.add_attempts(attempts)
                self.cancel_attempts([attempt for attempt in attempts if attempt.stop_intent])
                create_background_task(self._run_pool(pool, submissions))
            else:
                create_background_task(self._remove_spool(list(submissions), directory))

    def prepare_launches(self, attempts: list[Attempt]) -> None:
        """Assign each new attempt to a pool."""
        attempts_by_key: dict[PoolKey, list[Attempt]] = {}
        for attempt in attempts:
            if isinstance(attempt.location, BacklogLocation) and attempt.ended_at is None:
                attempts_by_key.setdefault(self._get_pool_key(attempt), []).append(attempt)
        for key, members in attempts_by_key.items():
            pools = self._pools_by_key.get(key)
            if pools and pools[-1].accepts_attempts:
                pool = pools[-1]
                self._prepared_pools.setdefault(pool, False)
            else:
                directory = self._get_spool_path(key[0]) / create_tag()
                pool = self._create_pool(key, directory, members[0])
                self._prepared_pools[pool] = True
            pool.add_attempts(members)
            location = PoolLocation(pool.context.tag)
            self._scheduler.handle_batch_assigned(get_engine_time(), members, location)

    def _get_pool_key(self, attempt: Attempt) -> PoolKey:
        """Choose the host of `attempt`, and return what it shares with the rest of its pool."""
        subjob, spec = attempt.subjob, attempt.subjob.spec
        host = ""
        if hosts := get_required_node_names(subjob):
            selector = self._host_selectors.setdefault(subjob.step.job, HostSelector())
            host = selector.select_host(spec, hosts, subjob.retry_count)
        resource_name = spec.resource_name if spec else ""
        return subjob.step, BatchRequirements(host, resource_name, subjob.grown_limits)

    def _get_spool_path(self, step: Step) -> Path:
        queue = step.plan.queue_config
        if queue and queue.spool:
            return Path(os.path.expanduser(queue.spool))
        return self._context.state_directory_path / "batch"

    def _create_pool(self, key: PoolKey, directory: Path, first_attempt: Attempt) -> AttemptPool:
        step, requirements = key
        assert step.plan.queue_config
        client = SchedulerClient.from_queue(step.plan.queue_config, step.job.submitter.environ)
        state_directory_path = self._context.state_directory_path
        context = PoolContext(
            executor=self._context,
            cluster=self._clusters.setdefault(client, BatchCluster(client)),
            root=self._spool_roots.setdefault(directory.parent, SpoolRoot(state_directory_path)),
            tag=directory.name,
            directory=directory,
            step=step,
            step_plan=step.plan,
            plan=first_attempt.subjob.effective_plan,
            requirements=requirements,
            exchange_requested=asyncio.Event(),
            update_requested=asyncio.Event(),
        )
        pool = AttemptPool(context, Provisioner(context, self, first_attempt.number > 1))
        self._pools_by_tag[context.tag] = pool
        self._pools_by_key.setdefault(key, []).append(pool)
        return pool

    def launch_attempts(self, attempts: list[Attempt]) -> None:
        """Publish the attempts that `prepare_launches` assigned."""
        for pool, is_new in self._prepared_pools.items():
            pool.publish_attempts()
            if is_new:
                create_background_task(self._run_pool(pool, None))
        self._prepared_pools.clear()

    def revoke_attempts(self, attempts: list[Attempt]) -> None:
        # An attempt revoked only for its rank keeps its position in its pool.
        self.cancel_attempts(list(filter(self._scheduler.is_start_blocked, attempts)))

    def cancel_attempts(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            if pool := self._pools_by_tag.get(_get_pool_tag(attempt)):
                pool.withdraw_attempt(attempt)

    def send_control_message(
        self, attempt: Attempt, message: SignalRequest | SuspendRequest
    ) -> bool:
        pool = self._pools_by_tag.get(_get_pool_tag(attempt))
        # The runner of a version 1 spool would disconnect at a message that it does not know.
        if pool is None or isinstance(attempt.location, BatchLocation):
            return False
        return pool.send_to_attempt(attempt, message)

    def handle_commit(self, effects: Effects) -> None:
        self._committed.set()
        if self._pools_by_tag:
            # An attempt that was lost while its pool still tracks it was given up.
            self.cancel_attempts(
                [item for item, state, _ in effects.ended_attempts if state is SubjobState.LOST]
            )

    def request_usage(self, attempts: list[Attempt]) -> None:
        attempt_ids = {attempt.id for attempt in attempts}
        for tag in set(map(_get_pool_tag, attempts)) & self._pools_by_tag.keys():
            self._pools_by_tag[tag].request_usage(attempt_ids)

    async def read_output(self, attempt: Attempt, request: FileReadRequest) -> FileReadResponse:
        return await run_in_batch_pool(build_read_response, request)

    async def write_stdin(self, attempt: Attempt, request: StdinWriteRequest) -> StdinWriteResponse:
        return await run_in_batch_pool(build_write_response, request)

    def count_live_jobs(self, pool: PoolContext) -> int:
        """Return the number of batch jobs that count towards the `max_jobs` of `pool`."""
        pools = self._pools_by_key[pool.step, pool.requirements]
        return sum(len(other.provisioner.live_jobs) for other in pools)

    def has_accepted_jobs(self, pool: PoolContext) -> bool:
        """Return whether any pool has a live batch job in the scheduler of `pool`."""
        others = (
            item for item in self._pools_by_tag.values() if item.context.cluster is pool.cluster
        )
        return any(job.id for other in others for job in other.provisioner.live_jobs)

    def limit_array_size(self, pool: PoolContext, batch_job_count: int) -> int:
        """Enforce `max_running_jobs` across a job's arrays. A scheduler limits only one array."""
        if not (limit := pool.plan.batch_options.max_running_batch_jobs):
            return batch_job_count
        used_count = sum(min(limit, size) for size in self._list_limited_array_sizes(pool.step.job))
        return min(batch_job_count, max(0, limit - used_count)) if used_count else batch_job_count

    def _list_limited_array_sizes(self, job: Job) -> Iterator[int]:
        for pool in self._pools_by_tag.values():
            context = pool.context
            if context.step.job is job and context.plan.batch_options.max_running_batch_jobs:
                yield from (len(item.live_jobs) for item in pool.provisioner.active_submissions)

    async def _run_pool(self, pool: AttemptPool, stored: StoredSubmissions | None) -> None:
        context = pool.context
        try:
            await pool.run_until_ended(stored)
        except Exception:
            log.exception("Pool %s failed. Restarting the engine resumes it", context.tag)
            return
        finally:
            key = context.step, context.requirements
            del self._pools_by_tag[context.tag]
            self._pools_by_key[key].remove(pool)
            if not self._pools_by_key[key]:
                del self._pools_by_key[key]
        tags = [*pool.provisioner.submissions_by_tag, *(stored or ())]
        await self._remove_spool([*tags, context.tag], context.directory)

    async def _remove_spool(self, tags: list[str], directory: Path) -> None:
        """Delete a spool after the next commit. Until then it has the only copy of the results."""
        self._committed.clear()
        self._context.schedule_iteration()
        await self._committed.wait()
        await remove_spool(self._context, tags, directory)


def _get_pool_tag(attempt: Attempt) -> str:
    """Return the tag of the pool that has `attempt`, or "" if there is none."""
    location = attempt.location
    return location.pool_tag if isinstance(location, PoolLocation | BatchLocation) else ""

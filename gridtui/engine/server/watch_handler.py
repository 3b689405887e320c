"""Handles a watch request: streams a snapshot, and then the changes to it."""

import re
from collections.abc import AsyncGenerator, Iterable
from itertools import batched, chain, pairwise

from gridtui.core.model import Attempt, Job, NodeLocation, Subjob
from gridtui.core.reporting.view_builders import (
    build_job_view,
    build_node_view,
    build_subjob_view,
    is_node_visible,
)
from gridtui.core.reporting.views import JobView, SubjobView
from gridtui.core.selection import build_job_not_found_error
from gridtui.core.subjob_ranges import iter_members, resolve_ranges
from gridtui.engine.clock import get_engine_time, get_system_clock_offset
from gridtui.engine.concurrency import wait_for_event
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.callers import current_caller
from gridtui.engine.server.node_handlers import list_known_nodes
from gridtui.engine.subscriptions import Subscriber
from gridtui.protocol.requests import WatchRequest
from gridtui.protocol.responses import WatchUpdate

PAGE_ROW_COUNT = 1000
"""The most subjobs in one response, so that neither side blocks on a large job."""
_MAX_REPLAYED_EVENTS = 10_000
_TOKEN_PATTERN = re.compile(r"(?P<journal_id>\w+)\.(?P<attempt_id>[0-9]{1,18})")


async def handle_watch(engine: Engine, request: WatchRequest) -> AsyncGenerator[WatchUpdate]:
    """Yield a snapshot, and then batches of changes, until the client disconnects."""
    engine.subscribers.require_capacity(request)
    subscriber = Subscriber(request)
    ended_jobs = _prepare_snapshot(engine, subscriber)
    engine.subscribers.members.add(subscriber)
    if request.can_answer_prompts:
        engine.prompt_broker.register_client()
        engine.node_executor.retry_failed_logins()
    loan = _find_slot_loan(engine, request)
    if loan:
        engine.scheduler.handle_wait_started(get_engine_time(), *loan)
    try:
        # When the stream ends, the client connects again.
        while not subscriber.needs_snapshot:
            subscriber.update_available.clear()
            subscriber.flush_requested.clear()
            members = iter_members(resolve_ranges(subscriber.changed_subjobs))
            subscriber.changed_subjobs = {}
            pages = batched(members, PAGE_ROW_COUNT, strict=False)
            for page, next_page in pairwise(chain([next(pages, ())], pages, [()])):
                yield _take_update(engine, subscriber, ended_jobs, page, has_more=bool(next_page))
                ended_jobs = []
            await wait_for_event(request.interval_seconds, subscriber.flush_requested)
            await subscriber.update_available.wait()
    finally:
        engine.subscribers.members.discard(subscriber)
        if loan:
            engine.scheduler.handle_wait_ended(get_engine_time(), *loan)
        if request.can_answer_prompts:
            engine.prompt_broker.unregister_client()


def _find_slot_loan(engine: Engine, request: WatchRequest) -> tuple[Attempt, Job] | None:
    """Return the attempt inside which the client runs, and the other job for which it waits."""
    state = engine.state
    token = _TOKEN_PATTERN.fullmatch(request.attempt_token)
    attempt = state.live_attempts.get(int(token["attempt_id"])) if token else None
    job = state.active_jobs.get(request.job_id or 0)
    if not (token and attempt and job) or attempt.subjob.step.job is job:
        return None
    # The client may be inside a subjob of another engine, with the same attempt id.
    location = attempt.location
    if isinstance(location, NodeLocation) and location.journal_id.startswith(token["journal_id"]):
        return attempt, job
    return None


def _prepare_snapshot(engine: Engine, subscriber: Subscriber) -> list[JobView]:
    """Mark everything that `subscriber` watches as changed, and return the ended jobs to send."""
    request = subscriber.request
    subscriber.changed_nodes = dict.fromkeys(list_known_nodes(engine))
    for job in filter(None, map(engine.find_job, request.detailed_job_ids)):
        subscriber.changed_subjobs |= {subjob.change_key: None for subjob in job.subjobs}
    if request.after_event_id is not None:
        subscriber.add_events(
            engine.store.list_events(
                after_event_id=request.after_event_id, max_count=_MAX_REPLAYED_EVENTS
            )
        )
    jobs = engine.unarchived_jobs
    if request.job_id is None:
        subscriber.changed_jobs = dict.fromkeys(jobs.values())
        return engine.store.list_ended_job_views(request.history_limit)
    if request.job_id in jobs:
        subscriber.changed_jobs[jobs[request.job_id]] = None
        return []
    if view := engine.store.load_ended_job_view(request.job_id):
        return [view]
    raise build_job_not_found_error(request.job_id)


def _take_update(
    engine: Engine,
    subscriber: Subscriber,
    ended_jobs: list[JobView],
    subjobs: Iterable[Subjob],
    has_more: bool,
) -> WatchUpdate:
    """Return an update with `subjobs` and the subscriber's other changes, and clear those."""
    state = engine.state
    subjobs_by_job: dict[int, list[SubjobView]] = {}
    for subjob in subjobs:
        subjobs_by_job.setdefault(subjob.step.job.id, []).append(build_subjob_view(subjob))
    listed_nodes = [node for node in subscriber.changed_nodes if is_node_visible(state, node)]
    update = WatchUpdate(
        jobs=ended_jobs + [build_job_view(state, job) for job in subscriber.changed_jobs],
        forgotten_job_ids=subscriber.forgotten_job_ids,
        subjobs_by_job=subjobs_by_job,
        nodes=[build_node_view(state, node) for node in listed_nodes],
        dropped_node_names=[node.name for node in subscriber.changed_nodes.keys() - listed_nodes],
        events=list(subscriber.pending_events),
        prompts=engine.prompt_broker.pending_prompts
        if subscriber.request.can_answer_prompts
        else [],
        engine_error=engine.error_message,
        clock_offset_seconds=round(get_system_clock_offset(), 1),
        has_more=has_more,
        role=current_caller.get().role,
    )
    subscriber.changed_jobs, subscriber.changed_nodes, subscriber.forgotten_job_ids = {}, {}, []
    subscriber.pending_events.clear()
    return update

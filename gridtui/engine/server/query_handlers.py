"""Handles the read-only requests about jobs, subjobs, attempts and events."""

from collections.abc import AsyncGenerator, Iterator
from functools import cache
from itertools import batched
from typing import NamedTuple

from msgspec import structs

from gridtui.core.events import Event, EventKind
from gridtui.core.model import Attempt, NodeLocation, Subjob
from gridtui.core.plan import JobPlan
from gridtui.core.reporting import explanations
from gridtui.core.reporting.placement_line import format_placement_line, get_data_variables
from gridtui.core.reporting.view_builders import (
    build_job_detail_view,
    build_job_view,
    build_subjob_view,
)
from gridtui.core.reporting.views import JobDetailView, JobView
from gridtui.core.selection import resolve_job, resolve_selection, resolve_subjob
from gridtui.core.states import PENDING_STATES
from gridtui.core.subjob_ranges import count_members, iter_members
from gridtui.engine.executors.runner_messages import UNKNOWN_ACCOUNT
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.callers import current_caller
from gridtui.engine.server.live_usage import update_active_jobs, update_job_usage
from gridtui.engine.server.report_fields import build_report_fields
from gridtui.engine.server.watch_handler import PAGE_ROW_COUNT
from gridtui.engine.step_templates import build_start_request, build_step_template
from gridtui.engine.storage.schema import AttemptHistoryRecord, RunnerAccount, restore_attempt
from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_count
from gridtui.protocol.requests import (
    ExplainRequest,
    GetJobRequest,
    GetPlanRequest,
    InspectRequest,
    ListEventsRequest,
    ListJobsRequest,
    ListReportsRequest,
    ListSubjobsRequest,
)
from gridtui.protocol.responses import AttemptDetailView, ReportView, SubjobListEntry
from gridtui.runner.shared.protocol import EMPTY_TRACE, AttemptTrace, StartRequest, StepTemplate
from gridtui.runner.shared.report import render_report
from gridtui.runner.shared.variables import build_pseudo_variables


class AttemptLookupResult(NamedTuple):
    """An attempt with what its runner reported. Only an ended attempt has a history record."""

    attempt: Attempt | None
    account: RunnerAccount = UNKNOWN_ACCOUNT
    trace: AttemptTrace = EMPTY_TRACE
    history_record: AttemptHistoryRecord | None = None


_MAX_EXPLAINED_NOTES = 5


def find_attempt(engine: Engine, subjob: Subjob, number: int | None) -> AttemptLookupResult:
    """Return attempt `number` of `subjob`, or its latest attempt, from memory or the store."""
    if number is not None and not 1 <= number <= subjob.attempt_count:
        raise _build_attempt_number_error(subjob)
    handler, attempt = engine.message_handler, subjob.live_attempt
    if attempt and number in (None, attempt.number):
        return AttemptLookupResult(attempt, *handler.live_traces.get(attempt.id, ()))
    if number := number or subjob.attempt_count:
        record = handler.find_uncommitted_record(subjob, number)
        if record := record or engine.store.load_attempt_history(subjob, number):
            attempt = restore_attempt(subjob, record.attempt)
            return AttemptLookupResult(attempt, record.account, record.result.trace, record)
    return AttemptLookupResult(None)


def _build_attempt_number_error(subjob: Subjob) -> InvalidInputError:
    return InvalidInputError(
        f"{subjob.id} has had {format_count(subjob.attempt_count, 'attempt')}."
    )


def _iter_pages(engine: Engine, subjobs: list[Subjob]) -> Iterator[tuple[Subjob, ...]]:
    """Yield pages of `subjobs`, committing before each one, as attempts end between pages."""
    for page in batched(iter_members(subjobs), PAGE_ROW_COUNT, strict=False):
        engine.run_iteration()
        yield page


async def handle_inspect(engine: Engine, request: InspectRequest) -> list[AttemptDetailView]:
    subjobs = [resolve_subjob(target_id, engine.find_job) for target_id in request.target_ids]
    if engine.usage_sampler.is_watched:
        engine.usage_sampler.request_samples(filter(None, (item.live_attempt for item in subjobs)))
    return [_build_attempt_detail(engine, subjob, request.attempt_number) for subjob in subjobs]


def _rebuild_start_request(
    engine: Engine, attempt: Attempt, template: StepTemplate, trace: AttemptTrace
) -> StartRequest:
    """Return the request that started `attempt`, with the hosts that its runner has reported."""
    request = build_start_request(attempt, template, engine.state.config)
    return request._replace(slot_allocations=trace.slot_allocations or request.slot_allocations)


def _build_placeholder_attempt(subjob: Subjob) -> Attempt:
    """Return an attempt on no node, to expand the variables of a `subjob` that has had none."""
    return Attempt(
        id=0,
        subjob=subjob,
        number=0,
        node_name="",
        slot_allocations=(),
        location=NodeLocation(""),
        dispatched_at=0,
    )


def _build_attempt_detail(engine: Engine, subjob: Subjob, number: int | None) -> AttemptDetailView:
    """Return the detail of attempt `number` of `subjob`, or of the latest if it is None."""
    attempt, account, trace, record = find_attempt(engine, subjob, number)
    if record and number is not None and number < subjob.attempt_count:
        subjob = structs.replace(
            subjob,
            state=record.state,
            reason=record.reason,
            attempt_count=number,
            latest_attempt=attempt,
        )
    plan = subjob.step.plan
    processor_count = plan.rank_count if plan.is_multi_node else plan.slot_count
    overrides = {} if attempt else {"np": str(processor_count), "attempt": ""}
    attempt = attempt or _build_placeholder_attempt(subjob)
    template = build_step_template(subjob.step)
    if not current_caller.get().is_owner:
        # The environment overrides some pseudo-variables.
        template = template._replace(base_env={}, env={})
    start_request = _rebuild_start_request(engine, attempt, template, trace)
    result = record.result if record else None
    host = attempt.batch_host or attempt.node_name
    variables = build_pseudo_variables(template, start_request, *account, trace, result, host)
    started_at = attempt.started_at or 0
    data_variables = get_data_variables(subjob) if current_caller.get().is_owner else {}
    return AttemptDetailView(
        subjob=build_subjob_view(subjob),
        explanation=explanations.explain_subjob(engine.state, subjob),
        variables=variables | overrides,
        timeline=[(name, started_at + offset, text) for name, offset, text in trace.timeline],
        report=render_report(template, start_request, result) if result else "",
        placement_line=format_placement_line(subjob) if data_variables else "",
        data_variables=data_variables,
    )


async def handle_list_reports(
    engine: Engine, request: ListReportsRequest
) -> AsyncGenerator[list[ReportView]]:
    """Yield the selected subjobs' reports in pages. A missing report has empty text."""
    subjobs = resolve_selection(request.target_id, engine.find_job).subjobs
    number = request.attempt_number or 0
    if number and all(subjob.attempt_count < number for subjob in subjobs):
        if count_members(subjobs) == 1:
            raise _build_attempt_number_error(subjobs[0])
        raise InvalidInputError(
            f"No subjob of {request.target_id} has had {format_count(number, 'attempt')}."
        )
    get_template = cache(build_step_template)

    def build_report(subjob: Subjob) -> ReportView:
        if subjob.attempt_count >= number:
            attempt, _, trace, record = find_attempt(engine, subjob, request.attempt_number)
            if attempt and record:
                template = get_template(subjob.step)
                start_request = _rebuild_start_request(engine, attempt, template, trace)
                if request.is_structured:
                    fields = build_report_fields(template, start_request, record.result)
                    return ReportView(start_request.subjob_id, "", fields)
                text = render_report(template, start_request, record.result)
                return ReportView(start_request.subjob_id, text)
        return ReportView(subjob.id, "")

    for page in _iter_pages(engine, subjobs):
        yield list(map(build_report, page))


async def handle_list_jobs(engine: Engine, request: ListJobsRequest) -> list[JobView]:
    if request.samples_usage:
        await update_active_jobs(engine)
    ended_views = engine.store.list_ended_job_views(request.history_limit, request.states)
    views = {view.id: view for view in ended_views}
    for job in engine.unarchived_jobs.values():
        view = build_job_view(engine.state, job)
        if not request.states or view.state in request.states or view.state_label in request.states:
            views[job.id] = view
    return [views[job_id] for job_id in sorted(views)]


async def handle_get_job(engine: Engine, request: GetJobRequest) -> JobDetailView:
    job = resolve_job(request.target_id, engine.find_job)
    if request.samples_usage:
        await update_job_usage(engine, job)
    return build_job_detail_view(engine.state, job)


async def handle_list_subjobs(
    engine: Engine, request: ListSubjobsRequest
) -> AsyncGenerator[list[SubjobListEntry]]:
    subjobs = resolve_selection(request.target_id, engine.find_job).subjobs
    if request.states:
        subjobs = [
            subjob
            for subjob in subjobs
            if subjob.state in request.states or subjob.state_label in request.states
        ]
    for page in _iter_pages(engine, subjobs):
        if request.is_view_only:
            yield [SubjobListEntry(build_subjob_view(item), "", None, None) for item in page]
        else:
            yield [_build_list_entry(engine, subjob) for subjob in page]


def _build_list_entry(engine: Engine, subjob: Subjob) -> SubjobListEntry:
    """Describe `subjob`, with the resources of its latest attempt, or its next if pending."""
    attempt, _, trace, record = find_attempt(engine, subjob, None)
    plan = subjob.step.plan
    result = record.result if record and record.result.exit_status is not None else None
    current = attempt if subjob.state not in PENDING_STATES else None
    has_error_file = bool(plan.settings.error_template)
    if trace.output_path or trace.streams:
        has_error_file = bool(trace.streams and trace.streams.error_path)
    view = build_subjob_view(subjob)
    usage = result or view.usage
    return SubjobListEntry(
        subjob=view,
        step_name=subjob.step.name,
        output_path=trace.output_path or None,
        report_path=trace.report_path or None,
        has_error_file=has_error_file,
        cpu_count=plan.cpus_per_rank,
        memory_bytes=(current or subjob).memory_bytes or None,
        gpu_count=plan.settings.gpus,
        gpu_ids=current.gpu_ids if current else (),
        cpu_seconds=usage.cpu_seconds if usage else None,
        peak_memory_bytes=(usage and usage.peak_memory_bytes) or None,
    )


async def handle_explain(engine: Engine, request: ExplainRequest) -> str:
    """Explain the state of a job or subjob, followed by the latest notes on it."""
    await update_job_usage(engine, resolve_job(request.target_id, engine.find_job))
    job, subjobs, _ = resolve_selection(request.target_id, engine.find_job)
    if count_members(subjobs) == 1:
        text = explanations.format_subjob_explanation(engine.state, subjobs[0])
    else:
        text = explanations.explain_job(engine.state, job, subjobs)
    events = await handle_list_events(engine, ListEventsRequest(request.target_id))
    notes = [event for event in events if event.kind is EventKind.NOTE][-_MAX_EXPLAINED_NOTES:]
    lines = (f"Note on {note.subject} by {note.operator}: {note.note}" for note in notes)
    return "\n".join([text, *lines])


async def handle_get_plan(engine: Engine, request: GetPlanRequest) -> JobPlan:
    return resolve_job(request.target_id, engine.find_job).plan


async def handle_list_events(engine: Engine, request: ListEventsRequest) -> list[Event]:
    """Return the latest events: all, or those about the job or subjobs of `target_id`."""
    since = request.since_timestamp
    if request.target_id is None:
        return engine.store.list_events(since_timestamp=since, max_count=request.max_count)
    job, subjobs, is_whole_job = resolve_selection(request.target_id, engine.find_job)
    events = engine.store.list_events(job_id=job.id, since_timestamp=since)
    if not is_whole_job:
        ids = {str(job.id), *(subjob.id for subjob in iter_members(subjobs))}
        events = [
            event
            for event in events
            if event.subject in ids or not ids.isdisjoint(event.subject.split())
        ]
    return events[-(request.max_count or len(events)) :]

"""The read-only commands about jobs and subjobs: `status`, `why`, `report` and `events`."""

from collections.abc import Iterable
from itertools import batched

import click
from msgspec import to_builtins

from gridtui.cli.json_output import serialize_event, serialize_job, serialize_subjob
from gridtui.cli.output import (
    attempt_option,
    format_timestamp,
    json_option,
    print_json,
    print_message,
    print_result,
    print_table,
)
from gridtui.client.api import EngineClient
from gridtui.core.reporting.summary import format_blockage, format_job_summary, format_stragglers
from gridtui.core.reporting.views import JobView, SubjobView
from gridtui.core.selection_syntax import parse_states
from gridtui.core.states import (
    BLOCKED_LABEL,
    SUSPENDED_LABEL,
    JobState,
    SubjobState,
    format_state_counts,
)
from gridtui.core.usage import AttemptUsage
from gridtui.errors import OutputUnavailableError
from gridtui.formats.durations import format_duration, format_time_left, parse_duration
from gridtui.formats.text import format_list
from gridtui.protocol.requests import ListEventsRequest
from gridtui.protocol.responses import ReportView
from gridtui.runner.shared.sizes import format_memory_size

_HISTORY_LIMIT = 30
_REPORT_PAGE_SIZE = 1000
_MAX_SUBJECT_LENGTH = 40
_MAX_LISTED_IDS = 10
_MAX_LAST_LINE_LENGTH = 60


@click.command("status")
@json_option
@click.option("--state", metavar="S,...", default="", help="List only these states.")
@click.option("--name", help="List all jobs with this name.")
@click.option("--all", "show_all", is_flag=True, help="List every ended job.")
@click.argument("target_id", required=False, metavar="[ID]")
def status_command(
    as_json: bool, state: str, name: str | None, show_all: bool, target_id: str | None
) -> None:
    """List the jobs, or the subjobs of one job.

    \b
    Examples:
      gridtui status
      gridtui status --state failed,lost 7
    """
    client = EngineClient()
    labels = [*SubjobState] if target_id else [*JobState, BLOCKED_LABEL]
    states = parse_states(state, [*labels, SUSPENDED_LABEL])
    if target_id and name is not None:
        raise click.UsageError("Give --name or an ID, not both.")
    if target_id is None:
        show_all |= name is not None
        jobs = client.list_jobs(
            None if as_json or show_all else _HISTORY_LIMIT, states, samples_usage=True
        )
        jobs = [job for job in jobs if name in (None, job.name)]
        if as_json:
            print_json([serialize_job(job) | {"counts": job.state_counts} for job in jobs])
        else:
            _print_jobs(jobs, client.read_engine_time(), is_history_limited=not show_all)
        return
    # The job is read first, so that if it is shown as ended, so are all of its subjobs.
    detail = client.get_job(target_id, samples_usage=True)
    if as_json:
        entries = client.list_subjobs(target_id, states)
        print_json(serialize_job(detail.job) | {"subjobs": list(map(serialize_subjob, entries))})
    else:
        _print_subjobs(list(client.list_subjob_views(target_id, states)), client.read_engine_time())
        print_result(f"\n{format_job_summary(detail)}")


def _format_elapsed_time(view: JobView | SubjobView, now: float) -> str | None:
    if view.started_at is None:
        return None
    return format_duration(max(0, (view.ended_at or now) - view.started_at))


def _format_time_left(job: JobView) -> str | None:
    return None if job.remaining_seconds is None else format_time_left(job.remaining_seconds)


def _format_usage(usage: AttemptUsage | None) -> tuple[str | None, str | None]:
    if usage is None:
        return None, None
    return f"{usage.cpu_percent}%", format_memory_size(usage.memory_bytes)


def _describe_subjob(subjob: SubjobView) -> str:
    """Return the subjob's reason, or else why it is a straggler and its last line of output."""
    last_line = subjob.usage.last_line[:_MAX_LAST_LINE_LENGTH] if subjob.usage else ""
    parts = subjob.straggler_text, last_line and f"> {last_line}"
    return subjob.reason or " ".join(filter(None, parts))


def _print_jobs(jobs: list[JobView], now: float, *, is_history_limited: bool) -> None:
    """Print the job table, and a note if the history limit may have omitted ended jobs."""
    if not jobs:
        print_message('There are no jobs to show. "gridtui demo" runs sample jobs.')
        return
    has_time_left = any(job.remaining_seconds is not None for job in jobs)
    rows = (
        (
            job.id,
            job.name,
            job.kind,
            job.state_label,
            format_timestamp(job.submitted_at),
            _format_elapsed_time(job, now),
            *([_format_time_left(job)] if has_time_left else []),
            format_state_counts(job.state_counts, job.suspended_count),
        )
        for job in jobs
    )
    times = ["TIME", "LEFT"] if has_time_left else ["TIME"]
    print_table(["JOB", "NAME", "KIND", "STATE", "SUBMITTED", *times, "SUBJOBS"], rows)
    if straggler_lines := [line for job in jobs for line in format_stragglers(job)]:
        print_result("\n" + "\n".join(straggler_lines))
    blocked_ids: dict[str, list[str]] = {}
    for job in jobs:
        if job.is_blocked:
            blocked_ids.setdefault(format_blockage(job), []).append(str(job.id))
    for blockage, ids in blocked_ids.items():
        subject = f"Jobs {format_list(ids, _MAX_LISTED_IDS)} are" if ids[1:] else f"Job {ids[0]} is"
        print_result(f"\n{subject} blocked:\n{blockage}")
    if is_history_limited and sum(job.ended_at is not None for job in jobs) == _HISTORY_LIMIT:
        print_message(
            f"Only the last {_HISTORY_LIMIT} ended jobs are listed. --all lists the rest."
        )


def _print_subjobs(subjobs: list[SubjobView], now: float) -> None:
    has_batch_jobs = any(subjob.batch_job_id for subjob in subjobs)
    location = ["NODE", "BATCH JOB"] if has_batch_jobs else ["NODE"]
    usage_titles = ["CPU", "MEMORY"] if any(subjob.usage for subjob in subjobs) else []
    rows = (
        (
            subjob.id,
            subjob.state_label,
            *((subjob.node_name, subjob.batch_job_id) if has_batch_jobs else (subjob.node_name,)),
            subjob.attempt_count,
            format_timestamp(subjob.started_at),
            _format_elapsed_time(subjob, now),
            *(_format_usage(subjob.usage) if usage_titles else ()),
            subjob.exit_status,
            _describe_subjob(subjob),
        )
        for subjob in subjobs
    )
    titles = ["ID", "STATE", *location, "ATTEMPT", "STARTED", "TIME", *usage_titles]
    print_table([*titles, "STATUS", "REASON"], rows)


@click.command("why")
@click.argument("target_id", metavar="ID")
def why_command(target_id: str) -> None:
    """Explain what a subjob is waiting for, or why it ended.

    \b
    Example:
      gridtui why 7.DATA0001
    """
    print_result(EngineClient().explain_state(target_id))


@click.command("report")
@json_option
@attempt_option
@click.argument("target_id", metavar="ID")
def report_command(as_json: bool, attempt: int | None, target_id: str) -> None:
    """Print a subjob's report, or the reports of a job's subjobs.

    \b
    Example:
      gridtui report 7.DATA0001
    """
    client = EngineClient()
    reports = client.list_reports(target_id, attempt, is_structured=as_json)
    if not (_print_report_fields(reports) if as_json else _print_report_texts(reports)):
        explanation = client.explain_state(target_id)
        raise OutputUnavailableError(f"There is no report, as no attempt has ended. {explanation}")


def _print_report_fields(reports: Iterable[ReportView]) -> bool:
    """Print the reports that exist as a JSON array, and return whether there was one."""
    if records := [to_builtins(report.fields) for report in reports if report.fields]:
        print_json(records)
    return bool(records)


def _print_report_texts(reports: Iterable[ReportView]) -> bool:
    """Print the reports that exist, and return whether there was one."""
    heading = ""
    has_printed = False
    for page in batched(reports, _REPORT_PAGE_SIZE, strict=False):
        if len(page) > 1:
            heading = "==> {} <==\n"
        texts = [heading.format(report.subjob_id) + report.text for report in page if report.text]
        if texts:
            print_result("".join(texts).removesuffix("\n"))
            has_printed = True
    return has_printed


@click.command("events")
@json_option
@click.option("--since", metavar="TIME", help="List only the last 12h, 30m and so on.")
@click.argument("target_id", required=False, metavar="[ID]")
def events_command(as_json: bool, since: str | None, target_id: str | None) -> None:
    """List operator actions, hook messages and node changes.

    \b
    Example:
      gridtui events --since 12h
    """
    try:
        max_age_seconds = parse_duration(since) if since else None
    except ValueError as error:
        raise click.UsageError(f"--since {since} {error}.") from None
    client = EngineClient()
    since_timestamp = 0 if max_age_seconds is None else client.read_engine_time() - max_age_seconds
    events = client.list_events(ListEventsRequest(target_id, since_timestamp))
    if as_json:
        print_json(list(map(serialize_event, events)))
        return
    rows = (
        (
            format_timestamp(event.occurred_at),
            event.kind,
            event.subject[:_MAX_SUBJECT_LENGTH],
            event.operator or None,
            f'{event.text} ("{event.note}")' if event.note else event.text,
        )
        for event in events
    )
    print_table(["TIME", "EVENT", "SUBJECT", "OPERATOR", "MESSAGE"], rows)

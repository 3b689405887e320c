"""Records samples and forecasts, marks stragglers, and reports a job predicted to be late."""

from gridtui.core.lifecycle.job_start import report_late_job
from gridtui.core.model import Attempt, Job, Node
from gridtui.core.monitoring.stragglers import describe_straggler
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.usage import NODE_HISTORY_LENGTH, AttemptUsage, Forecast, NodeCounters, NodeUsage
from gridtui.formats.durations import format_duration
from gridtui.runner.shared.protocol import AttemptSample, NodeUsageReport

_MAX_SAMPLE_AGE_SECONDS = 60
# CPU time is counted in ticks of 10 ms, so a shorter interval would give a coarse percentage.
_MIN_CPU_INTERVAL_SECONDS = 0.5
# A job is late once its predicted end has been past `due` for this long, or for this fraction
# of the time to `due`.
_LATE_CONFIRMATION_SECONDS = 60
_LATE_CONFIRMATION_FRACTION = 0.1


def record_attempt_sample(state: SchedulerState, attempt: Attempt, sample: AttemptSample) -> None:
    now, previous = state.now, attempt.usage
    since = previous.sampled_at if previous else attempt.started_at or now
    previous_cpu_seconds = previous.cpu_seconds if previous else 0
    # The time of an orphan leaves the sum when that process exits.
    cpu_seconds = max(sample.cpu_seconds, previous_cpu_seconds)
    interval_seconds = max(now - since, _MIN_CPU_INTERVAL_SECONDS)
    attempt.usage = AttemptUsage(
        sampled_at=now,
        cpu_seconds=cpu_seconds,
        cpu_percent=round(100 * (cpu_seconds - previous_cpu_seconds) / interval_seconds),
        memory_bytes=sample.memory_bytes,
        peak_memory_bytes=max(
            sample.peak_memory_bytes, previous.peak_memory_bytes if previous else 0
        ),
        last_line=sample.last_line,
        last_output_at=None if sample.silent_seconds is None else now - sample.silent_seconds,
    )
    _update_straggler(state, attempt)
    _publish_attempt(state, attempt)


def record_node_sample(state: SchedulerState, node: Node, report: NodeUsageReport) -> None:
    """Extend the history of `node`. It starts again after a gap in the samples."""
    counters, usage = node.cpu_counters, node.usage
    cpu_history: tuple[int, ...] = ()
    memory_history: tuple[int, ...] = ()
    if counters and usage and state.now - counters.sampled_at <= _MAX_SAMPLE_AGE_SECONDS:
        busy_ticks = report.busy_ticks - counters.busy_ticks
        cpu_percent = _compute_percentage(busy_ticks, report.total_ticks - counters.total_ticks)
        cpu_history, memory_history = (*usage.cpu_history, cpu_percent), usage.memory_history
    memory_percent = _compute_percentage(report.used_memory_bytes, report.total_memory_bytes)
    node.cpu_counters = NodeCounters(state.now, report.busy_ticks, report.total_ticks)
    node.usage = NodeUsage(
        used_memory_bytes=report.used_memory_bytes,
        total_memory_bytes=report.total_memory_bytes,
        cpu_history=cpu_history[-NODE_HISTORY_LENGTH:],
        memory_history=(*memory_history, memory_percent)[-NODE_HISTORY_LENGTH:],
    )
    state.effects.nodes_with_usage_change[node] = None


def _compute_percentage(part: int, total: int) -> int:
    return min(max(0, round(100 * part / total)), 100) if total > 0 else 0


def record_forecast(
    state: SchedulerState, job: Job, forecast: Forecast, attempts: list[Attempt]
) -> None:
    """Set the forecast of an active job, and apply it to `due` and to its running `attempts`."""
    if forecast.ends_at or (job.forecast and job.forecast.ends_at):
        state.effects.jobs_to_publish[job] = None
    job.forecast = forecast
    job.stragglers = {key: text for key, text in job.stragglers.items() if key.ended_at is None}
    for attempt in attempts:
        is_stale = attempt.usage and state.now - attempt.usage.sampled_at > _MAX_SAMPLE_AGE_SECONDS
        if is_stale:
            attempt.usage = None
        if _update_straggler(state, attempt) or is_stale:
            _publish_attempt(state, attempt)
    _check_due_time(state, job, forecast.ends_at)


def _update_straggler(state: SchedulerState, attempt: Attempt) -> bool:
    """Mark or unmark `attempt`, and return whether its text has changed."""
    stragglers = attempt.subjob.step.job.stragglers
    old_text = stragglers.pop(attempt, "")
    if text := describe_straggler(attempt, state.now):
        stragglers[attempt] = text
    return text != old_text


def _publish_attempt(state: SchedulerState, attempt: Attempt) -> None:
    state.effects.subjobs_to_publish.append(attempt.subjob)
    state.effects.jobs_to_publish[attempt.subjob.step.job] = None


def _check_due_time(state: SchedulerState, job: Job, ends_at: float | None) -> None:
    conditions = job.plan.start_conditions
    if ends_at is None or conditions.due_at is None or ends_at <= conditions.due_at:
        job.predicted_late_at = None
        return
    since = job.predicted_late_at = job.predicted_late_at or state.now
    delay = min(
        _LATE_CONFIRMATION_SECONDS, _LATE_CONFIRMATION_FRACTION * (conditions.due_at - since)
    )
    if state.now >= since + delay:
        excess = format_duration(max(1, round(ends_at - conditions.due_at)))
        text = f"it is due at {conditions.due_label}, and is predicted to end {excess} later"
        report_late_job(state, job, text)

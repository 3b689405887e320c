"""Decides whether a running subjob is a straggler. That only marks it, and changes nothing else."""

from gridtui.core.model import Attempt
from gridtui.core.states import SubjobState
from gridtui.core.usage import StepNorms

MIN_SILENT_SECONDS = 600
_MIN_EXCESS_SECONDS = 5
_MIN_RATIO_TO_USUAL = 2
_MIN_RATIO_TO_MEDIAN = 3
_NO_NORMS = StepNorms(usual_seconds_by_name={}, slowdown=1, median_seconds=None, long_seconds=0)


def describe_straggler(attempt: Attempt, now: float) -> str:
    """Return text such as "4× its usual time" or "no output for 20m", or "" for a normal one."""
    subjob = attempt.subjob
    if subjob.state is not SubjobState.RUNNING or subjob.is_suspended:
        return ""
    forecast = subjob.step.job.forecast
    norms = forecast.norms_by_step_name.get(subjob.step.name, _NO_NORMS) if forecast else _NO_NORMS
    seconds = attempt.get_running_seconds(now)
    usual_seconds = norms.usual_seconds_by_name.get(subjob.name)
    clauses = (
        _describe_slowness(seconds, usual_seconds, norms),
        _describe_silence(attempt, is_within_usual_time=seconds < (usual_seconds or 0)),
    )
    return ", ".join(filter(None, clauses))


def _describe_slowness(seconds: float, usual_seconds: float | None, norms: StepNorms) -> str:
    """Compare `seconds` with the subjob's own history or, if it has none, with its step."""
    if usual_seconds:
        # When the whole step is slow, no subjob is a straggler.
        threshold = _MIN_RATIO_TO_USUAL * usual_seconds * max(1, norms.slowdown)
        reference_seconds, label = usual_seconds, "its usual time"
    elif norms.median_seconds:
        threshold = max(
            _MIN_RATIO_TO_MEDIAN * norms.median_seconds, _MIN_RATIO_TO_USUAL * norms.long_seconds
        )
        reference_seconds, label = norms.median_seconds, "its step's median"
    else:
        return ""
    if seconds < max(threshold, reference_seconds + _MIN_EXCESS_SECONDS):
        return ""
    return f"{int(seconds / reference_seconds):,}× {label}"


def _describe_silence(attempt: Attempt, *, is_within_usual_time: bool) -> str:
    """Report a long silence, unless the subjob uses CPU time, and output is not yet expected."""
    usage = attempt.usage
    if usage is None:
        return ""
    if usage.cpu_percent and (usage.last_output_at is None or is_within_usual_time):
        return ""
    seconds = min(
        usage.sampled_at - (usage.last_output_at or 0) - attempt.suspended_seconds,
        attempt.get_running_seconds(usage.sampled_at),
    )
    if seconds < MIN_SILENT_SECONDS:
        return ""
    hours, minutes = divmod(int(seconds) // 60, 60)
    return f"no output for {f'{hours}h{minutes:02}' if hours else minutes}m"

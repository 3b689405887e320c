"""Parses the output of start programs and probes, and adds the subjobs that it defines."""

from pathlib import Path

from msgspec import structs

from gridtui.core.events import EventKind
from gridtui.core.model import Attempt, AttemptOutcome, Subjob
from gridtui.core.plan import StepRole
from gridtui.core.scheduler import Scheduler
from gridtui.engine.clock import get_engine_time
from gridtui.engine.memory_budget import require_memory
from gridtui.engine.step_templates import build_large_job_warnings
from gridtui.errors import GridtuiError, InvalidPlacementError
from gridtui.formats.array_protocol import parse_round_sizes
from gridtui.formats.placement import MAX_PLACEMENT_BYTES, MAX_PLACEMENT_LINES
from gridtui.formats.placement.document import EXIT_PLACEMENT_OVER_LIMIT
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.grid import parse_placement_subjobs


def apply_program_output(
    scheduler: Scheduler, attempt: Attempt, outcome: AttemptOutcome, capture_path: Path
) -> AttemptOutcome:
    """Apply what a start program or probe printed. Return `outcome`, or a failure if invalid."""
    subjob = attempt.subjob
    is_probe = subjob.step.plan.role is StepRole.PROBE
    try:
        if outcome.end_reason is EndReason.EXITED and outcome.exit_status == 0:
            apply_output = _apply_rounds if is_probe else _apply_placement
            apply_output(scheduler, subjob, capture_path.read_bytes())
        elif outcome.end_reason is EndReason.OUTPUT_LIMIT_EXCEEDED and not is_probe:
            limits = f"{MAX_PLACEMENT_LINES:,} lines or {MAX_PLACEMENT_BYTES:,} bytes"
            message = f"it was stopped, as it printed more than {limits}"
            raise InvalidPlacementError(message, EXIT_PLACEMENT_OVER_LIMIT)
    except OSError as error:
        message = f"its output was lost: {error.strerror}"
        return structs.replace(outcome, end_reason=EndReason.FAILED, end_message=message)
    except GridtuiError as error:
        if isinstance(error, InvalidPlacementError):
            scheduler.handle_placement_rejected(get_engine_time(), subjob.step.job, error.exit_code)
        if error.hint:
            _record_message(scheduler, subjob, str(error))
        return structs.replace(outcome, end_reason=EndReason.FAILED, end_message=error.message)
    return outcome


def _apply_placement(scheduler: Scheduler, subjob: Subjob, output: bytes) -> None:
    delimiter = subjob.step.plan.settings.datainfo_delimiter
    node_names = scheduler.state.config.remote_node_names
    specs, warnings = parse_placement_subjobs("placement", output, delimiter, node_names)
    if warnings:
        _record_message(scheduler, subjob, warnings)
    require_memory(len(specs))
    scheduler.handle_placement_printed(get_engine_time(), subjob.step, specs)


def _apply_rounds(scheduler: Scheduler, subjob: Subjob, output: bytes) -> None:
    job = subjob.step.job
    was_warned = bool(build_large_job_warnings(job))
    round_sizes = parse_round_sizes(output)
    require_memory(sum(round_sizes))
    scheduler.handle_rounds_announced(get_engine_time(), subjob.step, round_sizes)
    if not was_warned:
        for warning in build_large_job_warnings(job):
            _record_message(scheduler, subjob, warning)


def _record_message(scheduler: Scheduler, subjob: Subjob, text: str) -> None:
    scheduler.record_event(get_engine_time(), EventKind.MESSAGE, subjob.step.job, subjob.id, text)

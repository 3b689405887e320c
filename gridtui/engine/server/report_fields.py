"""Builds the structured form of an attempt's report."""

from collections import Counter

from gridtui.protocol.responses import ReportFields
from gridtui.runner.shared.protocol import AttemptResult, StartRequest, StepTemplate


def build_report_fields(
    template: StepTemplate, start: StartRequest, result: AttemptResult
) -> ReportFields:
    """Return the values that `render_report` formats, with None for those that it leaves empty."""
    processor_counts: Counter[str] = Counter()
    for host, count in start.slot_allocations:
        processor_counts[host] += count
    has_run = result.exit_status is not None
    return ReportFields(
        subjob_id=start.subjob_id,
        attempt_number=start.attempt_number,
        command=template.command + start.args,
        processor_count=processor_counts.total(),
        processor_counts_by_node=dict(processor_counts),
        working_directory=result.trace.working_directory or template.working_directory,
        output_path=result.trace.output_path or None,
        started_at=result.trace.started_at or None,
        work_seconds=result.work_seconds if has_run else None,
        exit_status=result.exit_status,
        signal_number=result.signal_number,
        has_core_dump=result.has_core_dump,
        end_message=result.end_message or None,
        cpu_seconds=result.cpu_seconds if has_run else None,
        peak_memory_bytes=result.peak_memory_bytes or None,
    )

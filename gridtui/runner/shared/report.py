"""The text of an attempt's report file (the `rep` setting)."""

import functools
import re
import time

from .protocol import AttemptResult, StartRequest, StepTemplate
from .variables import quote_arguments

_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def render_report(template: StepTemplate, start: StartRequest, result: AttemptResult) -> str:
    """Return an attempt's report as `Label: value` lines.

    Users' scripts parse the labels. Times are UTC, so the node and the engine render the same text.
    """
    command = template.command + start.args
    trace = result.trace
    nodes = ",".join([f"{host}:{count}" for host, count in start.slot_allocations])
    has_run = result.exit_status is not None
    directory = trace.working_directory or template.working_directory
    work_time = f"{result.work_seconds:.3f} s" if has_run else ""
    cpu_time = f"{result.cpu_seconds:.3f} s" if has_run else ""
    peak_memory = f"{result.peak_memory_bytes // 1024} KiB" if result.peak_memory_bytes else ""
    return (
        f"Task: {_escape_value(command[0] if command else '')}\n"
        f"Arguments: {_escape_value(quote_arguments(command[1:]))}\n"
        f"Processors: {sum([count for _, count in start.slot_allocations])}\n"
        f"Nodes: {_escape_value(nodes)}\n"
        f"Working directory: {_escape_value(directory)}\n"
        f"Output file: {_escape_value(trace.output_path)}\n"
        f"Start: {_format_utc_time(int(trace.started_at)) if trace.started_at else ''}\n"
        f"Work time: {work_time}\n"
        f"Exit code: {result.exit_status if has_run else ''}\n"
        f"Signal: {result.signal_number}\n"
        f"Core: {'core dumped' if result.has_core_dump else ''}\n"
        f"Note: {_escape_value(result.end_message)}\n"
        f"CPU time: {cpu_time}\n"
        f"Peak memory: {peak_memory}\n"
        f"Attempt: {start.attempt_number}\n"
    )


@functools.lru_cache(maxsize=1)
def _format_utc_time(unix_seconds: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(unix_seconds))


def _escape_value(value: str) -> str:
    """Escape control characters, so that `value` cannot add a line or control a terminal."""
    if value.isprintable():
        return value
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match.group())[1:-1], value)

"""Shows a job's progress while a command waits for the job."""

import sys
import time
lazy import shutil

from gridtui.cli.output import print_message
from gridtui.client.api import EngineClient
from gridtui.core.events import ANNOUNCED_EVENT_KINDS, EventKind
from gridtui.core.reporting.summary import format_blockage
from gridtui.core.reporting.views import JobView, NodeView
from gridtui.core.states import (
    TERMINAL_STATES,
    ConnectionState,
    format_state_counts,
)
from gridtui.formats.durations import format_time_left
from gridtui.formats.text import escape_to_single_line
from gridtui.protocol.responses import WatchUpdate

_BAR_WIDTH = 24
_PAUSE_AFTER_OUTPUT_SECONDS = 2
_PLAIN_LINE_INTERVAL_SECONDS = 10


class ProgressReporter:
    """Reports a job's progress, messages and node outages on standard error.

    Progress is a bar on a terminal, and a periodic plain line elsewhere.
    """

    def __init__(self, client: EngineClient, job_id: int, *, show_counts: bool) -> None:
        """Create a reporter. Without `show_counts`, progress appears only during file transfers."""
        self._client = client
        self._job_id = job_id
        self._show_counts = show_counts
        self._is_bar_visible = False
        self._paused_until = 0.0
        self._last_line_at = time.monotonic()
        self._reported_outages: dict[str, str] = {}
        self._has_reported_exclusion = False
        self._reported_remedy = ""
        self._engine_error = ""

    @property
    def has_reported_delay(self) -> bool:
        """Whether a blockage, or the outage of a needed node, was reported and still lasts."""
        return bool(self._reported_outages or self._reported_remedy)

    def handle_update(self, update: WatchUpdate) -> None:
        """Print the new messages and node changes in `update`, and redraw the progress."""
        for event in update.events:
            if event.kind in ANNOUNCED_EVENT_KINDS:
                self.print_message(f"{event.subject}: {event.text}")
            elif event.kind is EventKind.NODE and event.job_id and not self._has_reported_exclusion:
                # A missing program excludes every node, so only the first exclusion is printed.
                self._has_reported_exclusion = True
                self.print_message(f"{event.subject} {event.text}")
        if update.engine_error and update.engine_error != self._engine_error:
            self.print_message(update.engine_error)
        self._engine_error = update.engine_error
        self.report_blockage(update)
        self._report_node_changes(update.nodes)
        if update.jobs and update.jobs[-1].ended_at is None:
            if self._show_counts or update.jobs[-1].transfer_progress:
                self._draw_progress(update.jobs[-1])
            else:
                self.clear_bar()

    def report_blockage(self, update: WatchUpdate) -> None:
        """Print that the job has become blocked, needs another remedy, or is blocked no longer."""
        if not update.jobs or (job := update.jobs[-1]).remedy == self._reported_remedy:
            return
        self._reported_remedy = job.remedy
        if job.is_blocked:
            self.print_message(f"Job {job.id} is blocked:\n{format_blockage(job)}")
        elif job.ended_at is None:
            self.print_message(f"Job {job.id} is no longer blocked.")

    def print_message(self, text: str) -> None:
        """Clear the bar, and print `text` to standard error."""
        self.clear_bar()
        print_message(text)

    def pause_for_output(self) -> None:
        """Hide the bar briefly, so that it does not overwrite a program's unfinished line."""
        self.clear_bar()
        self._paused_until = time.monotonic() + _PAUSE_AFTER_OUTPUT_SECONDS

    def clear_bar(self) -> None:
        if self._is_bar_visible:
            self._is_bar_visible = False
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _report_node_changes(self, nodes: list[NodeView]) -> None:
        """Print each new outage of a node that the job needs, and each recovery from one."""
        reported = self._reported_outages
        changed = [node for node in nodes if _get_outage_key(node) != reported.get(node.name)]
        needed_names = self._client.get_job(str(self._job_id)).node_names if changed else []
        for node in changed:
            if (outage_key := _get_outage_key(node)) and node.name in needed_names:
                reported[node.name] = outage_key
                if not self._reported_remedy:
                    self.print_message(_describe_outage(node))
            elif node.connection_state is ConnectionState.UP and node.name in reported:
                del reported[node.name]
                self.print_message(f"{node.name} is available again.")

    def _draw_progress(self, job: JobView) -> None:
        """Redraw the progress bar on a terminal. Otherwise print a line at a fixed interval."""
        if time.monotonic() < self._paused_until:
            return
        ended_count = sum(job.state_counts.get(state, 0) for state in TERMINAL_STATES)
        text = f"{ended_count:,}/{job.subjob_count:,}"
        if job.remaining_seconds:
            text += f", {format_time_left(job.remaining_seconds)} left"
        text += f": {format_state_counts(job.state_counts, job.suspended_count)}"
        if job.transfer_progress:
            text += f"; {escape_to_single_line(job.transfer_progress)}"
        if sys.stderr.isatty():
            bar = "#" * (_BAR_WIDTH * ended_count // max(1, job.subjob_count))
            line = f"[{bar:.<{_BAR_WIDTH}}] {text}"[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_bar_visible = True
        elif time.monotonic() - self._last_line_at >= _PLAIN_LINE_INTERVAL_SECONDS:
            self._last_line_at = time.monotonic()
            print_message(f"Job {job.id}: {text}")


def _get_outage_key(node: NodeView) -> str | None:
    """Return a key that is constant during one outage whatever its cause, or None if available."""
    return "down" if node.connection_state is ConnectionState.DOWN else node.drain_reason or None


def _describe_outage(node: NodeView) -> str:
    """Return why a drained or unreachable node is unavailable, and a next step."""
    if node.connection_state is not ConnectionState.DOWN:
        if node.is_drain_automatic:
            return f"{node.name}: {node.drain_reason}\n  It resumes by itself once that is fixed."
        hint = f'"gridtui nodes resume {node.name}" lets it start subjobs again.'
        return f"{node.name} is drained: {node.drain_reason}\n  {hint}"
    hint = f'The engine keeps reconnecting. "gridtui nodes check {node.name}" gives details.'
    if node.used_slot_count:
        hint = (
            "Its subjobs may still be running, and are collected when it reconnects. "
            f'If it will not, run "gridtui give-up --node {node.name}".'
        )
    return f"{node.name} is unreachable: {node.reason}\n  {hint}"

"""Attempts that are adopted from a journal alone, because no process has their template.

That is so after all of the runner's processes were killed, or the node restarted. Their processes
keep their slots and their limits, and can be cancelled, but no more hooks are run.
"""

import time
from typing import TYPE_CHECKING, Iterator, List, Optional

from ..journal_records import COMMAND_PROCESS_NAME, JournalEntry, PendingResultsRecord
from ..process.clock import round_to_microseconds
from ..process.exits import UNKNOWN_EXIT, ProcessExit, format_process_exit
from ..shared.filesystem import remove_file_if_empty, remove_small_paths
from ..shared.node_info import is_boot_id_known
from ..shared.protocol import (
    AttemptPhase,
    AttemptResult,
    AttemptTrace,
    EndReason,
    UserMessageKind,
    build_result_without_status,
)
from .base_attempt import NO_DEADLINE, AttemptCoroutine, BaseAttempt, NotStartedError
from .context import RunnerContext
from .memory_watch import MemoryWatch
from .outputs import OutputValues, collect_output_values, get_output_values_path
from .signalling import end_suspension, update_suspension
from .workspace import StreamFiles

if TYPE_CHECKING:
    from .streams import AttemptStreams

UNKNOWN_STATUS_MESSAGE = (
    "It ran to its end, but its exit status is unknown, because gridtui's processes on the node "
    "were killed"
)


class RecoveredAttempt(BaseAttempt):
    """An attempt that another worker started. It is followed to its end, and cleaned up.

    With `skips_files`, it accesses no path, because its previous workers were blocked on one.
    """

    def __init__(
        self, context: RunnerContext, attempt_id: int, entry: JournalEntry, skips_files: bool
    ) -> None:
        assert entry.start_record
        record = entry.start_record
        super().__init__(context, attempt_id, record.slot_count, record.cancel_wait_seconds)
        self._start_record = record
        self._entry = entry
        self._skips_files = skips_files
        self._command = entry.processes.get(COMMAND_PROCESS_NAME)
        files = StreamFiles()
        files.restore_paths(record)
        self._streams: "Optional[AttemptStreams]" = None
        if files.stream_spec:
            from .streams import AttemptStreams

            self._streams = AttemptStreams(self, files)

    def build_trace(self) -> AttemptTrace:
        pid = self._command.pid if self._command else None
        return self._start_record.trace._replace(
            pid=pid or 0,
            timeline=self.timeline[:],
            streams=self._streams.build_trace() if self._streams else None,
        )

    def run_lifecycle(self) -> AttemptCoroutine:
        paths = self._start_record.created_paths
        pending = self._entry.pending_results
        if pending and pending.result and not self._skips_files:
            return (yield from self._resume_upload(pending, paths))
        if self.adopted_processes:
            yield from self._follow_processes()
        else:
            # After a reboot, a path that the user chose may be in use for something else.
            markers = (self.context.journal.id[:12], self.context.node.runner_directory + "/")
            paths = [path for path in paths if any(marker in path for marker in markers)]
            self.set_end_reason(EndReason.LOST, self._explain_other_boot())
        if self._streams and not self._skips_files:
            yield from self._streams.close_streams()
        self.set_phase(AttemptPhase.FINISHING)
        result = self._build_result()
        if self._skips_files:
            text = (
                "A path did not respond, so its remaining hooks, report and cleanup were skipped."
            )
            self.send_user_message(UserMessageKind.FILE, text)
            return result
        values_path = get_output_values_path(self.context.node, self.attempt_id)
        values: OutputValues = dict(self.checkpoint.get("output_values", {}))
        if not values:
            yield from collect_output_values(values_path, values)
        if values:
            self.save_checkpoint(output_values=values)
            result = result._replace(outputs=values)
        remove_small_paths([values_path])
        if result.trace.report_path and remove_file_if_empty(result.trace.report_path):
            result = result._replace(trace=result.trace._replace(report_path=""))
        if pending:
            return (yield from self._resume_upload(pending._replace(result=result), paths))
        yield from self.remove_paths(paths)
        return result

    def _explain_other_boot(self) -> str:
        if is_boot_id_known(self.context.node.boot_id):
            return "The node restarted during this attempt, so its result is unknown"
        return (
            "gridtui's processes on the node were killed, or the node restarted. Without /proc, "
            "this attempt's processes cannot be identified, so they may still be running"
        )

    def _follow_processes(self) -> Iterator[float]:
        """Wait for the launched processes to end, and then terminate any others."""
        record = self._start_record
        exits = self.process_tree.exits_by_pid
        if not self.has_launched_process() and not (self.cancel_request or self._skips_files):
            trace = record.trace
            error_path = self._streams.build_trace().error_path if self._streams else ""
            remove_small_paths([trace.output_path, error_path, trace.report_path])
            yield from self.remove_paths(record.created_paths)
            raise NotStartedError
        self.set_phase(AttemptPhase.RUNNING)
        if self._streams and self._command:
            self._streams.open_stdin_pipe()
        memory = MemoryWatch(record.memory_limit_bytes, self.get_root_pids)
        while None in exits.values() and not self.end_reason and not self.cancel_request:
            deadline = NO_DEADLINE
            if self._command:
                deadline = self._command.get_deadline(record.time_limit_seconds, self.suspension)
            feed_at = self._streams.feed_stdin_pipe() if self._streams else NO_DEADLINE
            memory_error = memory.check_limit(time.monotonic())
            if self._get_command_exit() is None and time.monotonic() >= deadline:
                self.set_end_reason(EndReason.TIMED_OUT, "Time limit exceeded")
            elif self._get_command_exit() is None and memory_error:
                self.set_end_reason(EndReason.MEMORY_LIMIT_EXCEEDED, memory_error)
            else:
                yield min(
                    feed_at,
                    update_suspension(self),
                    memory.sample_at,
                    deadline if time.monotonic() < deadline else NO_DEADLINE,
                )
        end_suspension(self)
        if self.cancel_request and (self._skips_files or self._get_command_exit() is None):
            self.set_end_reason(EndReason.CANCELLED, self.cancel_request.end_message)
        if self.end_reason or self.cancel_request or not record.keep_background:
            yield from self.terminate_process_tree(AttemptPhase.TERMINATING)
        for pid in list(exits):
            yield from self.wait_for_process(pid, lambda: NO_DEADLINE)

    def has_launched_process(self) -> bool:
        """Return whether the attempt has, or may have, launched its command or a hook."""
        is_version_1 = self._start_record.monotonic_started_at is None
        return is_version_1 or any(record.pid != 0 for record in self._entry.processes.values())

    def _get_command_exit(self) -> Optional[ProcessExit]:
        pid = self._command.pid if self._command else None
        return self.process_tree.exits_by_pid.get(pid or 0)

    def _build_result(self) -> AttemptResult:
        process_exit = self._get_command_exit()
        if process_exit == UNKNOWN_EXIT:
            process_exit = None
            self.set_end_reason(EndReason.LOST, UNKNOWN_STATUS_MESSAGE)
        elif process_exit and self._start_record.needs_template:
            message = (
                f"It ran to its end ({format_process_exit(process_exit)}), but its hooks or "
                "outputs were not processed, because gridtui's processes on the node were killed"
            )
            self.set_end_reason(EndReason.LOST, message)
        elif process_exit:
            self.set_end_reason(EndReason.EXITED, "")
        elif self._start_record.monotonic_started_at is None and self._entry.processes:
            self.set_end_reason(EndReason.LOST, UNKNOWN_STATUS_MESSAGE)
        else:
            when = "while its command was being launched" if self._command else "before its command"
            self.set_end_reason(
                EndReason.LOST, f"gridtui's processes on the node were killed {when}"
            )
        assert self.end_reason
        result = build_result_without_status(
            self.attempt_id, self.end_reason, self.end_message, self.build_trace()
        )
        elapsed_seconds = round_to_microseconds(time.monotonic() - self.monotonic_started_at)
        result = result._replace(elapsed_seconds=elapsed_seconds)
        return result._replace(**process_exit._asdict()) if process_exit else result

    def _resume_upload(self, pending: PendingResultsRecord, paths: List[str]) -> AttemptCoroutine:
        from .result_delivery import upload_results

        self.set_phase(AttemptPhase.FINISHING)
        return upload_results(self, pending, paths, is_first_offer=False)

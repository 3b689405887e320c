"""The lifecycle of an attempt on its node: the start sequence, the command and the end sequence."""

import os
import time
from typing import Generator, Iterator, List, Optional

from ..journal_records import COMMAND_PROCESS_NAME, NEVER_SUSPENDED, ProcessRecord
from ..process.clock import round_to_microseconds
from ..process.exits import UNKNOWN_EXIT, ProcessExit, format_process_exit
from ..process.usage import MemoryMonitor
from ..shared import report, variables
from ..shared.filesystem import encode_utf8, format_error_cause, overwrite_file
from ..shared.protocol import (
    AttemptPhase,
    AttemptResult,
    EndReason,
    StartRequest,
    UserMessageKind,
)
from .base_attempt import NO_DEADLINE, AttemptCoroutine
from .context import RunnerContext
from .memory_watch import MemoryWatch
from .outputs import OutputValues, StdoutMonitor, collect_output_values
from .preparation import WorkspaceAttempt
from .recovery import UNKNOWN_STATUS_MESSAGE
from .signalling import end_suspension, update_suspension
from .template import PreparedTemplate
from .workspace import LaunchError

_STDOUT_POLL_SECONDS = 0.05
_END_HOOK_NAMES = frozenset(("kill_script", "post_exec"))
# With these end reasons, all processes are terminated even if `keep_background` is set.
_FORCED_END_REASONS = (
    EndReason.SEND_FAILED,
    EndReason.CANCELLED,
    EndReason.TIMED_OUT,
    EndReason.OUTPUT_LIMIT_EXCEEDED,
    EndReason.MEMORY_LIMIT_EXCEEDED,
)


class CommandAttempt(WorkspaceAttempt):
    """An attempt that creates its files, runs its command and hooks, and then cleans up."""

    def __init__(
        self, context: RunnerContext, prepared_template: PreparedTemplate, start: StartRequest
    ) -> None:
        super().__init__(context, prepared_template, start)
        self._memory_monitor: Optional[MemoryMonitor] = None
        self.process_exit: Optional[ProcessExit] = None
        self.work_seconds = 0.0
        self._last_line = ""
        self.output_values: OutputValues = {}

    def get_peak_memory_bytes(self) -> int:
        return self._memory_monitor.peak_bytes if self._memory_monitor else 0

    def run_lifecycle(self) -> AttemptCoroutine:
        yield from self._prepare_attempt()
        yield from self._run_command_and_hooks()
        cleanup_paths = self.workspace.collect_cleanup_paths()
        if cleanup_paths:
            yield from self.remove_paths(cleanup_paths)
        return self._build_result()

    def _run_command_and_hooks(self) -> Iterator[float]:
        """Run pre_exec, the command and the end sequence. An early end skips to the last."""
        is_adopted = COMMAND_PROCESS_NAME in self.recorded_processes
        if self._streams and not self.end_reason and not is_adopted:
            yield from self._streams.receive_stdin_file()
        if not self.end_reason and "pre_exec" in self.template.hooks and not is_adopted:
            yield from self._run_pre_exec()
        elif self.end_reason and self.recorded_processes and not is_adopted:
            yield from self._terminate_remaining_processes()
        if self._streams and (not self.end_reason or is_adopted):
            self._streams.open_stdin_pipe()
        if not self.end_reason or is_adopted:
            yield from self._run_command()
        if self._streams:
            yield from self._streams.close_streams()
        self._report_deleted_outputs()
        if (
            self.end_reason == EndReason.EXITED
            and self.process_exit
            and self.process_exit.exit_status
        ):
            self._read_last_line()
        self.set_phase(AttemptPhase.FINISHING)
        if self.template.hooks:
            yield from self._run_end_sequence()
        else:
            self.workspace.remove_empty_output()
            self._write_report()
        yield from self._collect_output_values()
        self.context.slot_table.release_index(self.attempt_id)

    def _read_last_line(self) -> None:
        """Read the command's last line, preferring standard error, before end hooks add theirs."""
        from ..attempt_sampling import list_output_files, read_last_line

        self._last_line = read_last_line(list_output_files(self.build_trace()))

    def _report_deleted_outputs(self) -> None:
        if _END_HOOK_NAMES.isdisjoint(self.recorded_processes):
            for path in self.workspace.list_deleted_outputs():
                text = f"The output file {path} was deleted while the subjob ran."
                self.send_user_message(UserMessageKind.FILE, text)

    def _run_pre_exec(self) -> Iterator[float]:
        failure = yield from self._run_named_hook("pre_exec")
        if self.cancel_request:
            self.set_end_reason(EndReason.CANCELLED, self.cancel_request.end_message)
        elif failure:
            self.set_end_reason(EndReason.PRE_EXEC_FAILED, f"pre_exec failed: {failure}")
        if self.end_reason:
            yield from self._terminate_remaining_processes()

    def _run_command(self) -> Iterator[float]:
        """Launch the command, wait for it and its processes, and read its standard output."""
        workspace = self.workspace
        try:
            record = yield from self.start_process(
                COMMAND_PROCESS_NAME, self._launch_command, lambda: self.cancelled_at
            )
        except LaunchError as error:
            if self.cancel_request:
                self.set_end_reason(EndReason.CANCELLED, self.cancel_request.end_message)
            self.set_end_reason(EndReason.LAUNCH_FAILED, str(error))
            yield from self._terminate_remaining_processes()
            return
        self.pid = record.pid or 0
        launched_at = record.launched_at
        self.add_timeline_event("command", "started", launched_at)
        self.set_phase(AttemptPhase.RUNNING)
        self._send_configured_message("exec_write")
        monitor = None
        if workspace.stdout_path:
            capture = self.start_request.capture
            monitor = StdoutMonitor(workspace.stdout_path, capture, workspace.output_path)
        has_just_exec = "just_exec" in self.template.hooks
        just_exec = self._run_just_exec(launched_at) if has_just_exec else iter(())
        yield from self._wait_for_command(record, monitor, just_exec)
        if self.end_reason:
            yield from self._terminate_remaining_processes()
            yield from self.wait_for_process(self.pid, lambda: NO_DEADLINE)
        self.work_seconds = round_to_microseconds(time.monotonic() - launched_at)
        self.process_exit = self.process_tree.exits_by_pid[self.pid]
        self.add_timeline_event("ended", format_process_exit(self.process_exit))
        if not self.end_reason:
            yield from just_exec  # if the hook is running, it may finish within its time limit
            yield from self._terminate_remaining_processes()
        if self.process_exit == UNKNOWN_EXIT:
            self.process_exit = None
            self.set_end_reason(EndReason.LOST, UNKNOWN_STATUS_MESSAGE)
        if monitor and "output_values" not in self.checkpoint:
            yield from self._drain_stdout(monitor)
            self.save_checkpoint(output_values=self.output_values)
        self.set_end_reason(EndReason.EXITED, "")

    def _launch_command(self) -> int:
        workspace = self.workspace
        argv = self._build_command()
        return self.launch_process(argv, workspace.stdin_path, workspace.get_command_stdout_path())

    def _collect_output_values(self) -> Iterator[float]:
        """Add GRIDTUI_OUTPUT to `output_values`, and record them, as the file is then removed."""
        self.output_values = self.checkpoint.get("output_values", self.output_values)
        path = self.workspace.output_values_path
        if not os.access(encode_utf8(path), os.F_OK):
            return
        values: OutputValues = {}
        yield from collect_output_values(path, values)
        self.output_values = {**self.output_values, **values}
        self.save_checkpoint(output_values=self.output_values)
        if path not in self.workspace.created_paths:
            self.workspace.created_paths.append(path)

    def _wait_for_command(
        self, record: ProcessRecord, monitor: Optional[StdoutMonitor], just_exec: Iterator[float]
    ) -> Iterator[float]:
        """Advance `monitor` and `just_exec` until the command exits or must be terminated."""
        memory = MemoryWatch(self._grant.memory_limit_bytes, self.get_root_pids)
        self._memory_monitor = memory.monitor
        while self.process_tree.exits_by_pid[self.pid] is None and not self.end_reason:
            now = time.monotonic()
            deadline = record.get_deadline(self._time_limit_seconds, self.suspension)
            memory_error = memory.check_limit(now)
            resume_at = min(deadline, memory.sample_at)
            if self.is_suspend_requested or self.suspension is not NEVER_SUSPENDED:
                resume_at = min(resume_at, update_suspension(self))
            if monitor:
                has_more_output = monitor.read_chunk()
                resume_at = min(resume_at, now if has_more_output else now + _STDOUT_POLL_SECONDS)
            if self._streams and not self.cancel_request:
                resume_at = min(resume_at, self._streams.feed_stdin_pipe())
            if self.cancel_request:
                self.set_end_reason(EndReason.CANCELLED, self.cancel_request.end_message)
            elif now >= deadline:
                self.set_end_reason(EndReason.TIMED_OUT, "Time limit exceeded")
            elif memory_error:
                self.set_end_reason(EndReason.MEMORY_LIMIT_EXCEEDED, memory_error)
            elif monitor and monitor.overflow_message:
                self.set_end_reason(EndReason.OUTPUT_LIMIT_EXCEEDED, monitor.overflow_message)
            elif self.suspension.is_active:
                yield resume_at
            else:
                yield min(resume_at, next(just_exec, NO_DEADLINE))
        if self.suspension is not NEVER_SUSPENDED:
            end_suspension(self)

    def _build_command(self) -> List[str]:
        """Return the argv to launch, wrapped in a shell if the exec line needs one."""
        argv = self.template.command + self.start_request.args
        if not argv and not self.prepared_template.needs_shell:
            raise LaunchError("The command is empty. Specify a command to run.")
        if self.template.lookup_kind:
            from .order_lookup import resolve_order_command

            directory = self.prepared_template.working_directory
            argv = resolve_order_command(self.template.lookup_kind, argv, directory, self.env)
        if self.prepared_template.needs_shell:
            return self._build_shell_command(self.template.exec_line, argv)
        return argv

    def _run_just_exec(self, launched_at: float) -> Iterator[float]:
        """Run the just_exec hook after its delay, unless the command exits first."""
        due_at = launched_at + self.template.just_exec_delay_seconds
        yield from self.wait_for_process(self.pid, lambda: due_at)
        is_running = self.process_tree.exits_by_pid[self.pid] is None
        if is_running or "just_exec" in self.recorded_processes:
            yield from self._run_named_hook("just_exec")

    def _drain_stdout(self, monitor: StdoutMonitor) -> Iterator[float]:
        monitor.read_chunk()
        final_size_bytes = monitor.size_bytes  # a background process may write indefinitely
        while monitor.offset < final_size_bytes and monitor.read_chunk():
            yield 0.0
        if monitor.overflow_message:
            self.set_end_reason(EndReason.OUTPUT_LIMIT_EXCEEDED, monitor.overflow_message)
            monitor.truncate_overflow()
        if self.template.returns_stdout:
            self.output_values["_result"] = monitor.read_result_value()

    def _terminate_remaining_processes(self) -> Iterator[float]:
        if not _END_HOOK_NAMES.isdisjoint(self.recorded_processes):
            return  # a previous worker has done this, and its end hook must not be terminated
        if self.context.reaper.is_tree_empty(self.process_tree):
            return
        if not self.template.keep_background or self.end_reason in _FORCED_END_REASONS:
            is_immediate = self.end_reason is EndReason.OUTPUT_LIMIT_EXCEEDED
            yield from self.terminate_process_tree(AttemptPhase.TERMINATING, is_immediate)

    def _run_end_sequence(self) -> Iterator[float]:
        """Run `kill_script`, write the report, run `post_exec`, and clean up after them."""
        hooks = self.template.hooks
        if "kill_script" in hooks:
            yield from self._run_named_hook("kill_script")
        if "post_exec" not in hooks:
            self.workspace.remove_empty_output()
        self._write_report()
        if "post_exec" in hooks:
            yield from self._run_named_hook("post_exec")
        self._send_configured_message("post_exec_write")
        if not self.template.keep_background:
            yield from self.terminate_process_tree(AttemptPhase.FINISHING)
        if "post_exec" in hooks:
            self.workspace.remove_empty_output()

    def _write_report(self) -> None:
        path = self.workspace.report_path
        if not path:
            return
        try:
            result = self._build_result()
            overwrite_file(path, report.render_report(self.template, self.start_request, result))
        except (OSError, ValueError) as error:
            text = f"The report {path} was not written: {format_error_cause(error)}"
            self.send_user_message(UserMessageKind.FILE, text)

    def _run_named_hook(self, name: str) -> Generator[float, None, Optional[str]]:
        command = self.template.command + self.start_request.args
        return self.run_hook(name, self._build_shell_command(self.template.hooks[name], command))

    def _build_shell_command(self, script: str, command: List[str]) -> List[str]:
        from .shell import build_shell_command

        hosts = [host for host, _ in self.start_request.slot_allocations]
        return build_shell_command(script, self._build_variables(command), command[1:], hosts)

    def _send_configured_message(self, setting: str) -> None:
        if setting in self.template.hooks:
            text = variables.expand_template(self.template.hooks[setting], self._build_variables())
            self.send_user_message(UserMessageKind.MESSAGE, text)

    def _build_result(self) -> AttemptResult:
        assert self.end_reason
        process_exit = self.process_exit
        return AttemptResult(
            attempt_id=self.attempt_id,
            end_reason=self.end_reason,
            end_message=self.end_message,
            exit_status=process_exit.exit_status if process_exit else None,
            signal_number=process_exit.signal_number if process_exit else 0,
            has_core_dump=process_exit.has_core_dump if process_exit else False,
            elapsed_seconds=round_to_microseconds(time.monotonic() - self.monotonic_started_at),
            work_seconds=self.work_seconds,
            cpu_seconds=process_exit.cpu_seconds if process_exit else 0.0,
            peak_memory_bytes=max(
                self.get_peak_memory_bytes(), process_exit.peak_memory_bytes if process_exit else 0
            ),
            trace=self.build_trace(),
            outputs=self.output_values,
            last_line=self._last_line,
        )

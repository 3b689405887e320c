"""Launching the processes of an attempt, and running its hooks."""

import errno
import os
import time
from functools import partial
from typing import Callable, Dict, Generator, List, Optional, Set

from ..journal_records import COMMAND_PROCESS_NAME, ProcessRecord, RecordKind
from ..process.child_limits import spawn_with_limits
from ..process.clock import round_to_microseconds
from ..process.exits import format_process_exit
from ..process.inspection import get_session_id, get_uptime_seconds
from ..process.spawn import StandardStreams, format_shortage, is_shortage_error, spawn_process
from ..shared.filesystem import encode_path, open_for_append
from ..shared.protocol import AttemptPhase, UserMessageKind
from .base_attempt import NO_DEADLINE, BaseAttempt
from .context import RunnerContext
from .launch_errors import format_launch_error
from .template import PreparedTemplate
from .workspace import LaunchError, ShortageError, Workspace

SHORTAGE_RETRY_SECONDS = 0.25


class ProcessAttempt(BaseAttempt):
    """The base class of attempts that launch processes and run hooks."""

    def __init__(
        self,
        context: RunnerContext,
        attempt_id: int,
        slot_count: int,
        prepared_template: PreparedTemplate,
        workspace: Workspace,
    ) -> None:
        cancel_wait_seconds = prepared_template.template.cancel_wait_seconds
        super().__init__(context, attempt_id, slot_count, cancel_wait_seconds)
        self.prepared_template = prepared_template
        self.template = prepared_template.template
        self.workspace = workspace
        self.env: Dict[bytes, bytes] = {}

    def start_process(
        self, name: str, launch: Callable[[], int], get_deadline: Callable[[], float]
    ) -> Generator[float, None, ProcessRecord]:
        """Start the command or hook `name` with `launch`, unless a previous worker has.

        After a ShortageError it tries again, until `get_deadline()`. May raise LaunchError.
        """
        while name not in self.recorded_processes:
            try:
                return self._record_launch(name, launch)
            except ShortageError as error:
                self.set_wait_reason(str(error))
            yield time.monotonic() + SHORTAGE_RETRY_SECONDS
            if time.monotonic() >= get_deadline():
                wait_reason = self.wait_reason
                self.set_wait_reason("")
                raise ShortageError(wait_reason)
        return self.recorded_processes[name]

    def _record_launch(self, name: str, launch: Callable[[], int]) -> ProcessRecord:
        """Call `launch` between two journal records, so that no other worker repeats it."""
        journal = self.context.journal
        launched_at = round_to_microseconds(time.monotonic())
        uptime_seconds = get_uptime_seconds()
        record = ProcessRecord(
            name,
            launched_at,
            uptime_seconds,
            suspended_seconds=self.suspension.get_paused_seconds(),
        )
        journal.append_record(RecordKind.PROCESS, self.attempt_id, record)
        journal.flush()
        pid = 0
        try:
            if journal.unwritten_lines and name == COMMAND_PROCESS_NAME:
                raise ShortageError(f"waiting for free space for {journal.path}")
            pid = launch()
        finally:
            record = record._replace(max_uptime_seconds=get_uptime_seconds(), pid=pid)
            journal.append_record(RecordKind.PROCESS, self.attempt_id, record)
        self.set_wait_reason("")
        return record

    def launch_process(
        self, argv: List[str], stdin_path: Optional[str] = None, stdout_path: Optional[str] = None
    ) -> int:
        """Start `argv` in the attempt's directory and environment, and return its pid.

        Standard input defaults to /dev/null, and the other streams to the attempt's output file.
        Raises LaunchError if the process cannot be started.
        """
        self.workspace.enter_working_directory()
        output_fd = self.workspace.open_output_file()
        opened_fds = [output_fd]
        stdin_fd = self.context.devnull_fd
        stdout_fd = output_fd
        try:
            if stdin_path:
                stdin_fd = os.open(encode_path(stdin_path), os.O_RDONLY)
                opened_fds.append(stdin_fd)
            if stdout_path:
                stdout_fd = open_for_append(stdout_path)
                opened_fds.append(stdout_fd)
            pid = self._resolve_and_spawn(argv, (stdin_fd, stdout_fd, output_fd))
        except (OSError, ValueError) as error:
            if is_shortage_error(error):
                raise ShortageError(format_shortage(self.context.node.name, error)) from None
            node_name = self.context.node.name
            is_staged = self.template.staging is not None
            message = format_launch_error(argv[0], error, self.env, node_name, is_staged)
            raise LaunchError(message) from None
        finally:
            for fd in opened_fds:
                os.close(fd)
        self.context.reaper.register_child(self.process_tree, pid)
        return pid

    def _resolve_and_spawn(self, argv: List[str], streams: StandardStreams) -> int:
        for _ in range(2):  # retry once, because the cached path may be stale
            executable = self.prepared_template.resolve_executable(argv[0], self.env)
            if executable is None:
                break
            try:
                spawn = partial(spawn_process, executable, argv, self.env, streams)
                return spawn_with_limits(spawn, self.prepared_template.child_limits)
            except FileNotFoundError:
                self.prepared_template.clear_executable_cache()
        raise FileNotFoundError(errno.ENOENT, "No such program")

    def run_hook(self, name: str, argv: List[str]) -> Generator[float, None, Optional[str]]:
        """Run the hook `name` within its time limit, and return why it failed, or None."""
        timer = self.recorded_processes.get(name) or ProcessRecord(
            name, time.monotonic(), 0.0, suspended_seconds=self.suspension.get_paused_seconds()
        )
        launched_at = timer.launched_at
        limit_seconds = self.template.hook_time_limit_seconds
        # End hooks clean up after a cancel, so only a later cancel stops them, with a delay.
        is_end_hook = self.phase is AttemptPhase.FINISHING
        grace_seconds = self.template.cancel_wait_seconds if is_end_hook else 0.0

        def is_kill_requested() -> bool:
            return launched_at <= self.kill_requested_at < NO_DEADLINE

        def get_deadline() -> float:
            cancelled_at = self.cancelled_at if self.cancelled_at >= launched_at else NO_DEADLINE
            timeout_at = timer.get_deadline(limit_seconds, self.suspension)
            return 0.0 if is_kill_requested() else min(timeout_at, cancelled_at + grace_seconds)

        hook_exit = None
        try:
            record = yield from self.start_process(
                name, lambda: self.launch_process(argv), get_deadline
            )
        except LaunchError as error:
            outcome = str(error)
        else:
            pid = record.pid or 0
            yield from self.wait_for_process(pid, get_deadline)
            hook_exit = self.process_tree.exits_by_pid[pid]
            outcome = format_process_exit(hook_exit)
            if hook_exit is None:
                is_timed_out = time.monotonic() >= timer.get_deadline(
                    limit_seconds, self.suspension
                )
                outcome = (
                    f"over its {limit_seconds:g} s time limit" if is_timed_out else "cancelled"
                )
                if name == "pre_exec" and not is_timed_out:
                    self.add_timeline_event(name, outcome, launched_at)
                    return outcome  # the caller terminates all of the attempt's processes
                yield from self.terminate_processes(
                    lambda: self._get_session_child_pids(pid), is_kill_requested
                )
        self.add_timeline_event(name, outcome, launched_at)
        if hook_exit and hook_exit.exit_status == 0:
            return None
        self.send_user_message(UserMessageKind.HOOK, f"{name} failed: {outcome}")
        return outcome

    def _get_session_child_pids(self, session_id: int) -> Set[int]:
        """Return the attempt's child processes in one session, such as a hook and its orphans."""
        root_pids = self.context.reaper.get_root_pids(self.process_tree)
        return {pid for pid in root_pids if get_session_id(pid) == session_id}

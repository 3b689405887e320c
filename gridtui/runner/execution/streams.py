"""The streams of an attempt that has a `StreamSpec`: its input, and its separate standard error.

This module is loaded only for such attempts.
"""

import contextlib
import os
from typing import Iterator, Optional

from ..shared import filesystem
from ..shared.filesystem import encode_path, format_error_cause, format_path_error
from ..shared.protocol import EndReason, StreamSpec, StreamTrace, UserMessageKind
from .base_attempt import NO_DEADLINE, BaseAttempt
from .stderr_merge import append_stderr
from .stdin_receivers import StdinFileReceiver, StdinPipeReceiver
from .workspace import StreamFiles

_EMPTY_INPUT_MESSAGE = (
    "Its standard input was empty, because the gridtui command that would pass it on has exited."
)


class AttemptStreams:
    """The steps that an attempt adds to its lifecycle for a `StreamSpec`.

    A worker that takes over repeats each step, and continues from the attempt's checkpoint.
    """

    def __init__(self, attempt: BaseAttempt, files: StreamFiles) -> None:
        assert files.stream_spec
        self._attempt = attempt
        self._files = files
        self._spec = StreamSpec(*files.stream_spec)
        self._pipe: Optional[StdinPipeReceiver] = None
        self._is_accepting_input = False
        self._consumed_bytes = 0
        self._stdout_size_bytes: Optional[int] = None

    def build_trace(self) -> StreamTrace:
        files = self._files
        return StreamTrace(
            is_stderr_separate=bool(files.error_path or files.stdout_size_path),
            is_stderr_appended=bool(files.stdout_size_path),
            error_path="" if files.error_path == os.devnull else files.error_path,
            error_inode=files.error_inode,
            stdout_size_path=files.stdout_size_path,
            stdout_size_bytes=self._stdout_size_bytes,
            stdin_directory=files.stdin_directory if self._is_accepting_input else "",
            stdin_consumed_bytes=self._consumed_bytes,
        )

    def receive_stdin_file(self) -> Iterator[float]:
        """Find the input file on this node or wait for the engine to send it, if there is one."""
        attempt = self._attempt
        if not self._spec.has_stdin_file:
            return
        if self._is_stdin_file_here():
            self._files.stdin_path = self._spec.stdin_path
            return
        try:
            receiver = StdinFileReceiver(self._files.stdin_directory)
        except OSError as error:
            self._fail_to_create_spool(error)
            return
        self._announce_spool()
        resume_at = receiver.forward_chunks()
        while not (receiver.is_complete or receiver.error_message or attempt.cancel_request):
            yield resume_at
            resume_at = receiver.forward_chunks()
        receiver.close()
        self._is_accepting_input = False
        self._files.stdin_path = receiver.path
        if attempt.cancel_request:
            attempt.set_end_reason(EndReason.CANCELLED, attempt.cancel_request.end_message)
        elif receiver.error_message:
            attempt.set_end_reason(EndReason.SEND_FAILED, receiver.error_message)

    def _is_stdin_file_here(self) -> bool:
        try:
            fd, status = filesystem.open_regular_file(self._spec.stdin_path)
        except (OSError, ValueError):
            return False
        os.close(fd)
        signature = self._spec.stdin_signature
        return not signature or tuple(signature) == (status.st_size, status.st_mtime_ns)

    def open_stdin_pipe(self) -> None:
        """Create the pipe for forwarded input, if there is any, or set the end reason."""
        attempt = self._attempt
        self._consumed_bytes = attempt.checkpoint.get("stdin_consumed_bytes", 0)
        if not self._spec.has_stdin_pipe or "stdin_consumed_bytes" in attempt.checkpoint:
            return
        try:
            pipe = StdinPipeReceiver(self._files.stdin_directory, attempt.context.reaper)
        except OSError as error:
            self._fail_to_create_spool(error)
            return
        self._pipe = pipe
        self._files.stdin_path = f"/dev/fd/{pipe.read_fd}"
        if pipe.error_message:
            attempt.set_end_reason(EndReason.SEND_FAILED, pipe.error_message)
        else:
            self._announce_spool()

    def feed_stdin_pipe(self) -> float:
        """Pass on the input that has arrived, and return the monotonic time to call this again."""
        attempt, pipe = self._attempt, self._pipe
        if pipe is None:
            return NO_DEADLINE
        was_complete = pipe.is_complete
        resume_at = pipe.forward_chunks()
        if pipe.status.consumed_bytes and not self._consumed_bytes:
            attempt.set_phase(attempt.phase)  # reports it, so that the engine does not retry
        self._consumed_bytes = pipe.status.consumed_bytes
        if pipe.error_message:
            attempt.set_end_reason(EndReason.SEND_FAILED, pipe.error_message)
            return 0.0
        if pipe.is_empty_for_lack_of_sender and not was_complete:
            attempt.send_user_message(UserMessageKind.FILE, _EMPTY_INPUT_MESSAGE)
        is_drained = pipe.is_complete and self._consumed_bytes == pipe.status.written_bytes
        return NO_DEADLINE if is_drained else resume_at

    def _announce_spool(self) -> None:
        self._is_accepting_input = True
        self._attempt.context.outbox.queue_message(self._attempt.build_progress())

    def _fail_to_create_spool(self, error: OSError) -> None:
        cause = format_path_error(self._files.stdin_directory, error)
        message = f"Its standard input cannot be received on {self._attempt.context.node.name}"
        self._attempt.set_end_reason(EndReason.SEND_FAILED, f"{message}: {cause}")

    def close_streams(self) -> Iterator[float]:
        """Close the input and append standard error, once the command has ended."""
        if self._pipe:
            self._pipe.close()
            self._is_accepting_input = False
            self._consumed_bytes = self._pipe.status.consumed_bytes
            self._attempt.save_checkpoint(stdin_consumed_bytes=self._consumed_bytes)
        if self._files.stdout_size_path:
            yield from self._append_stderr()

    def _append_stderr(self) -> Iterator[float]:
        """Move standard error to the end of the output file. If that fails, it keeps its own."""
        attempt = self._attempt
        files = self._files
        size_bytes = attempt.checkpoint.get("stdout_size_bytes")
        try:
            if size_bytes is None:
                size_bytes = yield from append_stderr(
                    files.output_path, files.error_path, files.stdout_size_path
                )
                attempt.save_checkpoint(stdout_size_bytes=size_bytes)
        except FileNotFoundError:
            return  # the attempt reports the files that were deleted
        except OSError as error:
            problem = f"{files.error_path} was not appended to the output file"
            text = f"{problem}: {format_error_cause(error)}"
            attempt.send_user_message(UserMessageKind.FILE, text)
            return
        self._stdout_size_bytes = size_bytes
        with contextlib.suppress(OSError):
            os.unlink(encode_path(files.error_path))
        files.error_path = ""

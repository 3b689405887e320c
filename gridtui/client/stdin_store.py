"""Prepares the standard input of a job's steps at its submit."""

import contextlib
import fcntl
import os
import stat
import sys
from pathlib import Path
from typing import BinaryIO, Self

from msgspec import structs

from gridtui.config.settings import STDIN_LITERAL
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobPlan, StdinPlan, StdinSource, StepPlan
from gridtui.errors import InvalidInputError
from gridtui.runner.shared.pipes import enlarge_pipe
from gridtui.state_directory import StateDirectory

_MAX_COPIED_FILE_BYTES = 64 * 2**20
_COPY_BUFFER_BYTES = 2**20
_WRITEBACK_BYTES = 16 * 2**20
# Only this process can read these, as with the shell's <(command).
_TRANSIENT_PATH_PREFIXES = (STDIN_LITERAL, "/dev/", "/proc/")


class StdinStore:
    """Creates files in the state directory's `stdin`, for use in a `with` block.

    Each file is locked until the block ends. It is then deleted, unless the engine has linked it
    into a job's directory, and so keeps it until that job is forgotten.
    """

    def __init__(self, state_directory: StateDirectory, *, can_read_stdin: bool = False) -> None:
        """Create a store. Without `can_read_stdin`, the path "-" is an error."""
        self._can_read_stdin = can_read_stdin
        self._state_directory = state_directory
        self._files: dict[Path, BinaryIO] = {}
        self._plans_by_path: dict[str, StdinPlan] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for path, file in self._files.items():
            with contextlib.suppress(OSError), file:
                if os.fstat(file.fileno()).st_nlink == 1:
                    path.unlink()

    def store_job_inputs(self, plan: JobPlan) -> JobPlan:
        """Return `plan` with its steps' input files replaced by copies, or by their signatures."""
        if not any(step.stdin for step in plan.steps):
            return plan
        return structs.replace(plan, steps=tuple(map(self._store_step_input, plan.steps)))

    def store_rerun_input(self, request: OperationRequest) -> OperationRequest:
        """Return `request` with a `stdin`, if it changes the setting of that name."""
        path = request.settings.get("stdin")
        if request.stdin or not isinstance(path, str):
            return request
        return structs.replace(request, stdin=self._store_input(path))

    def _store_step_input(self, step: StepPlan) -> StepPlan:
        stdin = step.stdin
        if not stdin or stdin.source is not StdinSource.FILE or stdin.signature:
            return step
        # An earlier step may write the file.
        if step.has_dependencies and not stdin.path.startswith(_TRANSIENT_PATH_PREFIXES):
            return step
        stdin = self._store_input(stdin.path)
        if step.split and step.split.block_bytes:
            step = step.replace_split(step.split.count_parts(os.path.getsize(stdin.path)))
        return structs.replace(step, stdin=stdin)

    def _store_input(self, path: str) -> StdinPlan:
        """Copy the file at `path`, or standard input for "-". A large file is used in place.

        Raises:
            InvalidInputError: The input cannot be read or stored.
        """
        if path not in self._plans_by_path:
            name = "Standard input" if path == STDIN_LITERAL else path
            try:
                source = self._open_input(path)
            except OSError as error:
                raise InvalidInputError(f"{name} cannot be read: {error.strerror}.") from None
            with source:
                self._plans_by_path[path] = self._store_open_file(path, name, source)
        return self._plans_by_path[path]

    def _open_input(self, path: str) -> BinaryIO:
        if path != STDIN_LITERAL:
            return open(path, "rb")
        if not self._can_read_stdin:
            raise InvalidInputError('stdin can be "-" only on the command line. Name a file.')
        if sys.stdin is None:
            raise InvalidInputError("Standard input cannot be read: it is closed.")
        return open(sys.stdin.fileno(), "rb", closefd=False)

    def _store_open_file(self, path: str, name: str, source: BinaryIO) -> StdinPlan:
        status = os.fstat(source.fileno())
        is_named_file = stat.S_ISREG(status.st_mode) and not path.startswith(
            _TRANSIENT_PATH_PREFIXES
        )
        if is_named_file and status.st_size > _MAX_COPIED_FILE_BYTES:
            return StdinPlan(
                StdinSource.FILE, os.path.abspath(path), (status.st_size, status.st_mtime_ns)
            )
        try:
            copy_path, copy = self._create_locked_file()
            _copy_durably(source, copy)
        except OSError as error:
            raise InvalidInputError(
                f"{name} cannot be stored in {self._state_directory.stdin_path}: {error.strerror}."
            ) from None
        return StdinPlan(StdinSource.COPY, str(copy_path))

    def create_forwarding_plan(self, *, is_terminal: bool) -> StdinPlan:
        """Return the plan of input that this process forwards. Its lock shows that it is alive."""
        path, _ = self._create_locked_file()
        return StdinPlan(StdinSource.TERMINAL if is_terminal else StdinSource.PIPE, str(path))

    def _create_locked_file(self) -> tuple[Path, BinaryIO]:
        self._state_directory.create_private_directory()
        self._state_directory.stdin_path.mkdir(exist_ok=True)
        path = self._state_directory.stdin_path / os.urandom(12).hex()
        file = self._files[path] = path.open("xb")
        fcntl.flock(file, fcntl.LOCK_EX)
        return path, file


def _copy_durably(source: BinaryIO, destination: BinaryIO) -> None:
    """Copy `source` to the disk. Writeback overlaps the copy, so that the final fsync is short."""
    enlarge_pipe(source.fileno())
    offset = 0
    buffer = bytearray(_COPY_BUFFER_BYTES)
    while size_bytes := os.readinto(source.fileno(), buffer):
        destination.write(memoryview(buffer)[:size_bytes])
        if destination.tell() - offset >= _WRITEBACK_BYTES:
            # For dirty pages, this only starts their writeback, and they stay in the cache.
            os.posix_fadvise(destination.fileno(), offset, 0, os.POSIX_FADV_DONTNEED)
            offset = destination.tell()
    destination.flush()
    os.fsync(destination.fileno())

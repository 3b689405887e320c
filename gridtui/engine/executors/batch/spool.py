"""The files of pools and submissions on the shared file system. Every function here may block.

ROOT/POOL has the version, environment, runner, template, queue and claim log of a pool.
ROOT/POOL/SUBMISSION has a script and its options, and the .in, .out and .log of each batch job.
"""

import contextlib
import functools
import importlib.util
import io
import json
import os
import zipfile
from pathlib import Path
from typing import NamedTuple

from gridtui.batch.script import ENVIRONMENT_FILE_NAME, RUNNER_ARCHIVE_FILE_NAME, SCRIPT_FILE_NAME
from gridtui.engine.executors.batch.claim_watcher import ClaimWatcher
from gridtui.engine.message_validation import IncomingMessage, parse_runner_message
from gridtui.runner.bootstrap.payload import (
    LOCAL_BASE_DIRECTORY_NAME,
    load_runner_bytecode,
    read_runner_sources,
)
from gridtui.runner.shared import claims
from gridtui.runner.shared.control_messages import SignalRequest, SuspendRequest
from gridtui.runner.shared.filesystem import read_file_range
from gridtui.runner.shared.framing import FrameDecoder, FrameError, encode_frames
from gridtui.runner.shared.protocol import (
    PROTOCOL_MARKER,
    AttemptProgress,
    AttemptResult,
    AttemptsEvicted,
    AttemptsReturned,
    AttemptUsageRequest,
    CancelRequest,
    PrefetchLimit,
    RevokeRequest,
    StepTemplate,
    UserMessage,
)
from gridtui.transports.failures import summarize_stderr

type ControlMessage = (
    AttemptUsageRequest | CancelRequest | RevokeRequest | SignalRequest | SuspendRequest
)
"""The messages that can be sent to a batch job after its start requests."""

SPOOL_VERSION = "2"
PREASSIGNED_SPOOL_VERSION = "1"
"""A version 1 spool has one submission, whose .in files hold each batch job's own attempts."""
_READ_BYTES = 1024 * 1024
_VERSION_FILE_NAME = "version"


class SpoolRoot:
    """The directory that holds the pools of one or more queues."""

    def __init__(self, state_directory_path: Path) -> None:
        self._runners_directory = state_directory_path / LOCAL_BASE_DIRECTORY_NAME
        self.claim_watcher = ClaimWatcher()
        self._archive_paths: list[Path] = []

    def create_pool_directory(
        self, directory: Path, environment: str, template: StepTemplate
    ) -> None:
        """Create `directory` with the environment file, the runner and an empty queue."""
        directory.parent.mkdir(parents=True, exist_ok=True)
        directory.mkdir(0o700)
        (directory / _VERSION_FILE_NAME).write_text(f"{SPOOL_VERSION}\n")
        (directory / ENVIRONMENT_FILE_NAME).write_bytes(os.fsencode(environment))
        (directory / claims.TEMPLATE_FILE_NAME).write_bytes(encode_frames([template]))
        (directory / claims.QUEUE_FILE_NAME).touch()
        (directory / claims.REVOKED_FILE_NAME).touch()
        (directory / claims.CLAIMS_DIRECTORY_NAME).mkdir()
        self._add_runner_archive(directory / RUNNER_ARCHIVE_FILE_NAME)

    def _add_runner_archive(self, path: Path) -> None:
        """Link `path` to the archive of a pool that still exists, or else write a new copy."""
        while self._archive_paths:
            try:
                path.hardlink_to(self._archive_paths[-1])
                break
            except OSError:
                self._archive_paths.pop()
        else:
            path.write_bytes(_build_runner_archive(self._runners_directory))
        self._archive_paths.append(path)


def read_spool_version(directory: Path) -> str:
    """Return the format version of a pool's directory. Raise ValueError if it is unknown."""
    version = (directory / _VERSION_FILE_NAME).read_text(errors="replace").strip()
    if version not in (PREASSIGNED_SPOOL_VERSION, SPOOL_VERSION):
        raise ValueError(
            f"{directory} has format version {version[:20]!r}, and this gridtui reads versions up "
            f"to {SPOOL_VERSION}, so it is left untouched. Use the gridtui that submitted it, or "
            "give it up."
        )
    return version


def create_submission_directory(
    directory: Path, script: str, options: claims.BatchJobOptions, limit: PrefetchLimit
) -> None:
    """Create `directory` with the batch script, and the .in and .out file of each batch job."""
    directory.mkdir()
    (directory / SCRIPT_FILE_NAME).write_bytes(os.fsencode(script))
    write_options(directory, options)
    frames = encode_frames([limit])
    for index in range(options.batch_job_count):
        (directory / f"{index}.out").touch()
        (directory / f"{index}.in").write_bytes(frames)


def write_options(directory: Path, options: claims.BatchJobOptions) -> None:
    """Atomically replace the options file in a submission's `directory`."""
    temp_path = directory / f"{claims.OPTIONS_FILE_NAME}.new"
    temp_path.write_text(json.dumps(options))
    temp_path.replace(directory / claims.OPTIONS_FILE_NAME)


def read_submission_directory(directory: Path) -> tuple[claims.BatchJobOptions, list[int]]:
    """Return a submission's options, and the indexes of the batch jobs that may start or have."""
    fields = json.loads((directory / claims.OPTIONS_FILE_NAME).read_text())
    indexes = sorted(int(path.stem) for path in directory.glob("*.out"))
    return claims.BatchJobOptions(*fields), indexes


@functools.cache
def _build_runner_archive(runners_directory: Path) -> bytes:
    """Return the runner as a zip application, with bytecode for the engine's Python version."""
    # The header of a hash-based .pyc file that is not checked against its source (PEP 552).
    header = importlib.util.MAGIC_NUMBER + (1).to_bytes(4, "little") + bytes(8)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("__main__.py", "from gridtui_runner import batch\nbatch.main()\n")
        for path, source in read_runner_sources().items():
            archive.writestr(f"gridtui_runner/{path}.py", source)
        for name, bytecode in load_runner_bytecode(runners_directory).items():
            archive.writestr(name.replace(".", "/") + ".pyc", header + bytecode)
    return buffer.getvalue()


class ExchangeResult(NamedTuple):
    """The result of writing to and then reading from a SpoolChannel."""

    messages: list[IncomingMessage]
    is_sent: bool = True
    is_runner_unstarted: bool = False
    """Whether the runner had not sent Hello, after the outgoing messages were written."""
    has_more: bool = False
    error_message: str = ""
    has_read_failed: bool = False

    def list_attempt_ids(self) -> list[int]:
        """Return the ids of the attempts that the messages mention."""
        attempt_ids = []
        for message in self.messages:
            match message:
                case AttemptResult() | AttemptProgress() | UserMessage():
                    attempt_ids.append(message.attempt_id)
                case AttemptsEvicted() | AttemptsReturned():
                    attempt_ids += message.attempt_ids
        return attempt_ids


class SpoolChannel:
    """The engine's end of one batch job's .in and .out files. `runner.batch` has the other end."""

    def __init__(self, directory: Path, array_index: int) -> None:
        self._path = f"{directory}/{array_index}"
        self._write_offset: int | None = None
        self._read_offset = len(PROTOCOL_MARKER)
        self._decoder = FrameDecoder()

    def exchange_messages(self, messages: list[ControlMessage]) -> ExchangeResult:
        """Append `messages` for the runner, and then read its new messages."""
        try:
            if messages:
                self._append_frames(encode_frames(messages))
        except OSError as error:
            result = self._read_messages()
            error_message = result.error_message or f"{self._path}.in: {error.strerror}"
            return result._replace(
                is_sent=False, is_runner_unstarted=False, error_message=error_message
            )
        return self._read_messages()

    def prevent_start(self) -> bool:
        """Make the runner exit at once if it starts later. Return False if it may have started.

        A runner works only if it can create the job's directory, so this creates it first.
        """
        try:
            os.mkdir(self._path)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        with contextlib.suppress(OSError):
            os.unlink(f"{self._path}.out")
        return True

    def _append_frames(self, data: bytes) -> None:
        """Append `data`. A retry after an error writes at the same offset, over a partial frame."""
        with open(f"{self._path}.in", "r+b") as file:
            if self._write_offset is None:
                self._write_offset = file.seek(0, os.SEEK_END)
            file.seek(self._write_offset)
            file.write(data)
        self._write_offset += len(data)

    def _read_messages(self) -> ExchangeResult:
        """Read and decode the new data in the .out file. An error is part of the result."""
        path, offset = f"{self._path}.out", self._read_offset
        try:
            with open(path, "rb", 0) as file:
                size = os.fstat(file.fileno()).st_size
                data = os.pread(file.fileno(), _READ_BYTES, offset) if size > offset else b""
            messages = [parse_runner_message(*decoded) for decoded in self._decoder.feed(data)]
        except FileNotFoundError:
            return ExchangeResult([])
        except OSError as error:
            return ExchangeResult(
                [], error_message=f"{path}: {error.strerror}", has_read_failed=True
            )
        except FrameError as error:
            # NFS may show a hole before its data arrives. Reading messages again is harmless.
            self._read_offset = len(PROTOCOL_MARKER)
            self._decoder = FrameDecoder()
            return ExchangeResult(
                [], error_message=f"{path} is malformed: {error}", has_read_failed=True
            )
        self._read_offset += len(data)
        return ExchangeResult(
            messages, is_runner_unstarted=not size, has_more=self._read_offset < size
        )

    def was_rerun(self) -> bool:
        """Return whether the scheduler has started the batch job a second time."""
        return os.path.exists(f"{self._path}{claims.RERUN_MARKER_SUFFIX}")

    def read_log_tail(self) -> str | None:
        """Return the last lines that the batch script printed, or None if it never started."""
        with contextlib.suppress(OSError):
            data = read_file_range(f"{self._path}.log", -1000, 1000).data
            return summarize_stderr(data.decode(errors="replace"))
        return None

"""Takes one sample of an attempt: its processes' usage and the end of its output. It may block."""

import contextlib
import os
import re
import time
from typing import List, Optional, Tuple

from .process.usage import estimate_memory_bytes, sample_process_tree
from .shared.filesystem import open_regular_file
from .shared.protocol import MAX_LAST_LINE_LENGTH, AttemptSample, AttemptTrace

_TAIL_BYTES = 4096
_ESCAPE_SEQUENCE_PATTERN = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")

OutputFile = Tuple[str, int]
"""A path, and the inode of the file that the attempt created there."""


def list_output_files(trace: AttemptTrace) -> List[OutputFile]:
    """Return the files of standard error and standard output, in that order, if they exist."""
    files = [(trace.streams.error_path, trace.streams.error_inode)] if trace.streams else []
    if trace.output_identity:
        files.append((trace.output_path, trace.output_identity[0]))
    return files


def sample_attempt(
    attempt_id: int, root_pids: List[int], peak_memory_bytes: int, output_files: List[OutputFile]
) -> AttemptSample:
    """Measure the process trees of `root_pids`, and read the newest of `output_files`."""
    usage = sample_process_tree(root_pids)
    memory_bytes = estimate_memory_bytes(usage)
    tails = filter(None, map(_read_tail, output_files))
    modified_at, data = max(tails, default=(None, b""))
    return AttemptSample(
        attempt_id=attempt_id,
        cpu_seconds=usage.cpu_seconds,
        memory_bytes=memory_bytes,
        peak_memory_bytes=max(peak_memory_bytes, memory_bytes),
        last_line=find_last_line(data),
        silent_seconds=None if modified_at is None else max(0.0, time.time() - modified_at),
    )


def read_last_line(output_files: List[OutputFile]) -> str:
    """Return the last line of the first of `output_files` that has one, or ""."""
    lines = (find_last_line(data) for _, data in filter(None, map(_read_tail, output_files)))
    return next(filter(None, lines), "")


def find_last_line(data: bytes) -> str:
    """Return the last line of `data` that is not blank. A carriage return also ends a line."""
    text = _ESCAPE_SEQUENCE_PATTERN.sub("", data.decode("utf-8", "replace")).rstrip()
    line = re.split(r"[\r\n]", text)[-1]
    return line.replace("\t", " ").strip()[:MAX_LAST_LINE_LENGTH]


def _read_tail(output_file: OutputFile) -> Optional[Tuple[float, bytes]]:
    """Return a file's modification time and last bytes, or None if it is empty or unreadable."""
    path, inode = output_file
    with contextlib.suppress(OSError, ValueError):
        fd, status = open_regular_file(path, follows_symlink=False)
        try:
            data = os.pread(fd, _TAIL_BYTES, max(0, status.st_size - _TAIL_BYTES))
        finally:
            os.close(fd)
        # Other users of a shared engine see the line, so another file at `path` is ignored.
        if data and status.st_ino == inode:
            return status.st_mtime, data
    return None

"""The runner's on-disk logs of attempts, which prevent duplicate execution and lost results.

Each worker has a journal of its attempts' steps. The supervisor's journal lists the workers, and
has the results that they have passed to it.

The first line is `gridtui-journal VERSION GENERATION`. The generation is the journal's id and a
suffix that changes when corruption is detected. Each other line is a JSON list of a record kind,
an attempt id and a value. Writes are not synced: only a reboot can lose them, and the engine then
sees a new boot id.

A space follows the last line, and the next record overwrites it. A journal without this end marker
has been truncated.
"""

import contextlib
import json
import os
from typing import Any, BinaryIO, Dict, Iterable, List, Optional

from .journal_records import JournalEntry, RecordKind, StartRecord, decode_record_value
from .shared.filesystem import encode_utf8, format_error_cause, is_same_file, write_at_offset
from .shared.framing import encode_json

JOURNAL_VERSION = 2
_READABLE_VERSIONS = (b"1", b"2")  # version 2 only adds kinds of records
_MAGIC = b"gridtui-journal"
_END_MARKER = b" "
_MIN_COMPACTION_BYTES = 1024 * 1024
_ID_LENGTH = 20
_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW


class JournalFormatError(Exception):
    """The journal file has an unsupported version, or is not a journal."""


class JournalContent:
    """The state of every unacknowledged attempt in `entries`, as a journal's records give it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.generation = ""
        self.entries: Dict[int, JournalEntry] = {}
        self.worker_pids: Dict[int, int] = {}  # by worker id
        self.damage_message = ""  # why records may be missing
        self._size_bytes = 0  # of the header and the valid records

    def read_file(self, file: BinaryIO) -> None:
        """Apply the valid records of `file`. Raise JournalFormatError if it has another format."""
        header = file.readline(200)
        if not header.endswith(b"\n") and _MAGIC.startswith(header.rstrip(b"\0")[: len(_MAGIC)]):
            self.damage_message = f"The journal {self.path} has lost its content"
            return
        fields = header.split()
        if len(fields) != 3 or fields[0] != _MAGIC or fields[1] not in _READABLE_VERSIONS:
            raise JournalFormatError(
                f"{self.path} is not a journal of version {JOURNAL_VERSION}, so it is left "
                "untouched. Use the gridtui that wrote it, or move it away to discard its results."
            )
        self.generation = fields[2].decode("ascii", "replace")
        self._size_bytes = len(header)
        trailer = self._replay_lines(file)
        if trailer != _END_MARKER:
            damage = "corrupt" if trailer.endswith(b"\n") or b"\0" in trailer else "truncated"
            self.damage_message = f"The journal {self.path} is {damage} at byte {self._size_bytes}"

    def _replay_lines(self, lines: Iterable[bytes]) -> bytes:
        """Apply the records in `lines`, and return the first line that is not a valid record."""
        for line in lines:
            if not line.endswith(b"\n"):
                return line
            try:
                text = line.decode("ascii")
                kind_value, attempt_id, value = json.loads(text)
                kind = RecordKind(kind_value)
                self.apply_record(kind, attempt_id, decode_record_value(kind, value), text)
            except (ValueError, TypeError, LookupError, RecursionError):
                return line
            self._size_bytes += len(line)
        return b""

    def apply_record(self, kind: RecordKind, attempt_id: int, value: Any, line: str = "") -> str:
        """Update `entries` with one record, and return its encoded form, if that is not `line`."""
        line = line or _encode_record(kind, attempt_id, value)
        if kind is RecordKind.DROP:
            for dropped_id in value:
                self.entries.pop(dropped_id, None)
        elif kind is RecordKind.WORKER:
            worker_id, pid = value
            self.worker_pids[worker_id] = pid
            if pid is None:
                del self.worker_pids[worker_id]
        else:
            entry = self.entries.get(attempt_id)
            if entry is None:
                entry = self.entries[attempt_id] = JournalEntry()
            entry.apply_record(kind, value, line)
        return line


def read_journal(path: str) -> JournalContent:
    """Return the content of another process's journal. Any error is reported as damage."""
    content = JournalContent(path)
    try:
        with open(encode_utf8(path), "rb") as file:
            content.read_file(file)
    except OSError as error:
        content.damage_message = f"The journal {path} cannot be read: {format_error_cause(error)}"
    except JournalFormatError:
        content.damage_message = f"The journal {path} is corrupt at byte 0"
    return content


class Journal(JournalContent):
    """A journal file that this process writes."""

    def __init__(self, path: str, generation: str = "") -> None:
        """Open the journal at `path`, or with `generation`, replace it by an empty one.

        May raise JournalFormatError or OSError.
        """
        super().__init__(path)
        self.unwritten_lines: List[str] = []
        self._compaction_threshold_bytes = _MIN_COMPACTION_BYTES
        self.fd = os.open(encode_utf8(path), _OPEN_FLAGS, 0o600)
        try:
            if not generation and os.fstat(self.fd).st_size:
                with open(self.fd, "rb", closefd=False) as file:
                    self.read_file(file)
            self.generation = self.generation or generation or os.urandom(16).hex()
            self.id = self.generation[:_ID_LENGTH]
            if self.damage_message:
                self.record_damage(self.damage_message)
            self._size_bytes = self._size_bytes or len(self._encode_header())
            write_at_offset(self.fd, self._encode_header(), 0)
            self._truncate_file(self._size_bytes)
        except OSError:
            os.close(self.fd)
            raise

    def _encode_header(self) -> bytes:
        return b"%s %d %s\n" % (_MAGIC, JOURNAL_VERSION, self.generation.encode("ascii", "replace"))

    def record_damage(self, message: str) -> None:
        """Start a new generation, so that the engine does not infer that an attempt never ran."""
        self.damage_message = message
        self.generation = self.id + os.urandom(16).hex()[_ID_LENGTH : len(self.generation)]
        write_at_offset(self.fd, self._encode_header(), 0)

    def build_token(self, attempt_id: int) -> bytes:
        """Return the value of GRIDTUI_TOKEN that identifies the processes of an attempt."""
        return f"{self.id}.{attempt_id}".encode()

    def build_temp_name(self, attempt_id: int) -> str:
        """Return the name of an attempt's default temporary directory."""
        return f"gridtui-{self.id[:12]}-{attempt_id}"

    def append_record(self, kind: RecordKind, attempt_id: int, value: object) -> None:
        """Apply a record to `entries` now, and buffer it for the next `flush`."""
        self.unwritten_lines.append(self.apply_record(kind, attempt_id, value))

    def write_start_record(self, attempt_id: int, record: StartRecord) -> None:
        """Write `record` immediately. After an OSError, the attempt is not in the journal."""
        self.append_record(RecordKind.START, attempt_id, record)
        try:
            self.write_buffered_records()
        except OSError:
            self.unwritten_lines.pop()
            del self.entries[attempt_id]
            raise

    def import_entries(self, entries: Dict[int, JournalEntry]) -> None:
        """Write the records of `entries`, which come from another journal. May raise OSError."""
        self.entries.update(entries)
        self.unwritten_lines += [line for entry in entries.values() for line in entry.encoded_lines]
        self.write_buffered_records()

    def set_worker_pid(self, worker_id: int, pid: Optional[int]) -> None:
        """Record that a worker and its journal exist, or if `pid` is None, that they do not."""
        self.append_record(RecordKind.WORKER, 0, (worker_id, pid))

    def drop_attempts(self, attempt_ids: List[int]) -> None:
        """Remove the attempts in `attempt_ids`."""
        if attempt_ids:
            self.append_record(RecordKind.DROP, 0, attempt_ids)

    def drop_ended_attempts(self, attempt_ids: List[int]) -> None:
        """Remove each attempt in `attempt_ids` that has a result."""
        entries = self.entries
        self.drop_attempts([key for key in attempt_ids if key in entries and entries[key].result])

    def flush(self) -> None:
        """Write the buffered records, and compact the file if it is large or the write fails.

        Records that cannot be written stay in `unwritten_lines` for the next call.
        """
        try:
            self.write_buffered_records()
            if self._size_bytes < self._compaction_threshold_bytes:
                return
        except OSError:
            pass
        with contextlib.suppress(OSError):
            self._compact_file()
        live_bytes = self._size_bytes if self.entries else 0
        self._compaction_threshold_bytes = 2 * live_bytes + _MIN_COMPACTION_BYTES

    def write_buffered_records(self) -> None:
        """Write `unwritten_lines`, or raise OSError."""
        if not self.unwritten_lines:
            return
        data = "".join(self.unwritten_lines).encode("ascii")
        try:
            write_at_offset(self.fd, data + _END_MARKER, self._size_bytes)
        except OSError:
            self._truncate_file(self._size_bytes)
            raise
        self._size_bytes += len(data)
        self.unwritten_lines = []

    def restore_deleted_file(self) -> None:
        """If the file has been deleted, write it again from memory. May raise OSError."""
        if not is_same_file(self.fd, encode_utf8(self.path)):
            self._replace_file(self._encode_state())

    def _truncate_file(self, size_bytes: int) -> None:
        os.ftruncate(self.fd, size_bytes + len(_END_MARKER))
        with contextlib.suppress(OSError):  # on a full disk, this only causes a new generation
            write_at_offset(self.fd, _END_MARKER, size_bytes)

    def _encode_state(self) -> bytes:
        """Return the header, and only the records that are still needed."""
        lines = [_encode_record(RecordKind.WORKER, 0, item) for item in self.worker_pids.items()]
        lines += [line for entry in self.entries.values() for line in entry.encoded_lines]
        return self._encode_header() + "".join(lines).encode("ascii")

    def _compact_file(self) -> None:
        if self.entries or self.worker_pids:
            self._replace_file(self._encode_state())
        else:  # this needs no free space
            self._size_bytes = len(self._encode_header())
            self._truncate_file(self._size_bytes)
            self.unwritten_lines = []

    def _replace_file(self, data: bytes) -> None:
        temp_path = encode_utf8(self.path + ".new")
        fd = os.open(temp_path, _OPEN_FLAGS | os.O_TRUNC, 0o600)
        try:
            write_at_offset(fd, data + _END_MARKER, 0)
            os.rename(temp_path, encode_utf8(self.path))
            fd, self.fd = self.fd, fd
        except OSError:
            os.unlink(temp_path)
            raise
        finally:
            os.close(fd)
        self._size_bytes = len(data)
        self.unwritten_lines = []


def _encode_record(kind: RecordKind, attempt_id: int, value: object) -> str:
    return encode_json((kind, attempt_id, value)) + "\n"

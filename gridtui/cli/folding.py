"""Prints equal outputs once, under the folded names of their subjobs."""

import difflib
import hashlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import NamedTuple, Self, TextIO

import click

from gridtui.cli.output import write_subjob_output
from gridtui.formats import nodesets
from gridtui.formats.text import escape_to_single_line
from gridtui.runner.shared.filesystem import decode_utf8, encode_utf8

_RULE = "-" * 15
_NAME_MASK = b"{node}"
_MAX_MEMORY_BYTES = 16 * 2**20
_MAX_DIFF_BYTES = 2**20
_CHUNK_BYTES = 2**20


class FoldOptions(NamedTuple):
    """How outputs are compared and shown."""

    shows_diff: bool = False
    masks_names: bool = False


def add_fold_options[F: Callable[..., object]](handler: F) -> F:
    """Add --diff and --mask-names, which `handler` receives as the fields of FoldOptions."""
    diff_help = "Show how the other outputs differ from the most common one."
    mask_help = "Replace each node's own name in its output with {node}."
    handler = click.option("--mask-names", "masks_names", is_flag=True, help=mask_help)(handler)
    return click.option("--diff", "shows_diff", is_flag=True, help=diff_help)(handler)


@dataclass(slots=True)
class _Group:
    """The subjobs that share an output, and that output's range in the spool file."""

    names: list[str]
    offset: int
    size_bytes: int

    def format_label(self) -> str:
        label = format_name_set(self.names)
        return f"{label} ({len(self.names)})" if len(self.names) > 1 else label


class OutputGroups:
    """Groups outputs by content. Each distinct one is kept once, on disk if they are large."""

    def __init__(self, options: FoldOptions) -> None:
        self._options = options
        self._spool = SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115
        self._size_bytes = 0
        self._groups_by_digest: dict[bytes, _Group] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._spool.close()

    def add_output(self, name: str, node_name: str | None, chunks: Iterable[bytes]) -> None:
        """Add the nonempty `chunks` of subjob `name`. If reading them raises, nothing is added."""
        if self._options.masks_names and node_name:
            chunks = _mask_node_name(chunks, node_name)
        digest = hashlib.sha256()
        self._spool.seek(self._size_bytes)
        for chunk in _terminate_last_line(chunks):
            digest.update(chunk)
            self._spool.write(chunk)
        if (group := self._groups_by_digest.get(digest.digest())) is None:
            group = _Group([], self._size_bytes, self._spool.tell() - self._size_bytes)
            self._groups_by_digest[digest.digest()] = group
            self._size_bytes += group.size_bytes
        group.names.append(name)

    def print_groups(self, stream: TextIO | None) -> None:
        """Print the groups, the largest first. An empty output appears only in a diff."""
        groups = sorted(self._groups_by_digest.values(), key=lambda group: -len(group.names))
        shows_diff = self._options.shows_diff and stream is not sys.stderr
        for group in groups[1:] if shows_diff else groups:
            if shows_diff:
                write_subjob_output([self._format_diff(groups[0], group)], stream)
            elif group.size_bytes:
                heading = f"{_RULE}\n{group.format_label()}\n{_RULE}\n"
                write_subjob_output([encode_utf8(heading)], stream)
                write_subjob_output(self._read_output(group), stream)

    def _read_output(self, group: _Group) -> Iterator[bytes]:
        self._spool.seek(group.offset)
        for offset in range(0, group.size_bytes, _CHUNK_BYTES):
            yield self._spool.read(min(_CHUNK_BYTES, group.size_bytes - offset))

    def _read_lines(self, group: _Group) -> list[str]:
        return decode_utf8(b"".join(self._read_output(group))).split("\n")[:-1]

    def _format_diff(self, reference: _Group, group: _Group) -> bytes:
        labels = reference.format_label(), group.format_label()
        if max(reference.size_bytes, group.size_bytes) > _MAX_DIFF_BYTES:
            note = f"The outputs differ, and one has over {_MAX_DIFF_BYTES // 2**20} MiB."
            lines = [f"--- {labels[0]}", f"+++ {labels[1]}", note]
        else:
            old_lines, new_lines = self._read_lines(reference), self._read_lines(group)
            lines = list(difflib.unified_diff(old_lines, new_lines, *labels, lineterm=""))
        return encode_utf8("\n".join([*lines, ""]))


def format_name_set(names: list[str]) -> str:
    """Return `names` as ranges, or with spaces between them if they contain commas."""
    has_commas = any("," in name for name in names)
    return escape_to_single_line(" ".join(names) if has_commas else nodesets.fold_node_names(names))


def iter_line_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the data of `chunks` in nonempty blocks, of which only the last may end in a line."""
    partial_line = bytearray()
    for chunk in chunks:
        if end := chunk.rfind(b"\n") + 1:
            yield bytes(partial_line) + chunk[:end]
            partial_line.clear()
        partial_line += chunk[end:]
    if partial_line:
        yield bytes(partial_line)


def _terminate_last_line(chunks: Iterable[bytes]) -> Iterator[bytes]:
    chunk = b"\n"
    for chunk in chunks:
        yield chunk
    if not chunk.endswith(b"\n"):
        yield b"\n"


def _mask_node_name(chunks: Iterable[bytes], node_name: str) -> Iterator[bytes]:
    """Replace `node_name` or its host name without the domain, but not inside a longer word."""
    host_name = node_name.rpartition("@")[2]
    short_name = host_name.partition(".")[0]
    names = (node_name, host_name, host_name if short_name.isdigit() else short_name)
    alternatives = b"|".join(re.escape(encode_utf8(name)) for name in names)
    pattern = re.compile(rb"(?<![A-Za-z0-9])(?:%b)(?![A-Za-z0-9])" % alternatives)
    return (pattern.sub(_NAME_MASK, block) for block in iter_line_blocks(chunks))

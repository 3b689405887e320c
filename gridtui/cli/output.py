"""Prints results to standard output and messages to standard error.

Control characters in users' text are escaped, so that the terminal does not interpret them.
"""

import codecs
import errno
import io
import json
import locale
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TextIO

import click

from gridtui.client.descriptors import write_all
from gridtui.errors import shorten_message
from gridtui.formats.text import escape_to_single_line, escape_unprintable, get_display_width
from gridtui.runner.shared.pipes import DEFAULT_PIPE_BYTES, enlarge_pipe

_STATE_COLOURS = {
    **dict.fromkeys(["succeeded", "up", "ok"], "green"),
    **dict.fromkeys(["failed", "timed_out", "lost", "blocked", "down", "FAILED"], "red"),
    **dict.fromkeys(["warning", "held", "cancelling", "unknown", "drained"], "yellow"),
    **dict.fromkeys(["preparing", "running", "finishing", "connecting"], "cyan"),
}
# The controls in a subjob's output that reach a terminal: colours, erase line, CR, tab, backspace.
_SAFE_CONTROL_PATTERN = re.compile(r"(\x1b\[[0-9;:]*[mK]|[\r\t\x08])")
_PARTIAL_ESCAPE_PATTERN = re.compile(r"\x1b(\[[0-9;:]{0,40})?\Z")

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
attempt_option = click.option(
    "--attempt", type=click.IntRange(1), metavar="N", help="An attempt. Default: the latest."
)


def configure_output_streams() -> None:
    """Encode the standard streams as the locale does, since Python's UTF-8 mode ignores it."""
    encoding = codecs.lookup(locale.getencoding()).name
    # ASCII is the C locale's, which does not indicate the terminal's encoding.
    is_default_kept = encoding == "ascii" or os.environ.get("PYTHONIOENCODING")
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            new_encoding = None if is_default_kept else encoding
            stream.reconfigure(encoding=new_encoding, errors="backslashreplace")


def print_result(text: str) -> None:
    """Print `text` to standard output, with control characters escaped."""
    click.echo(escape_unprintable(text))


def ask_login_prompt(text: str, is_secret: bool) -> str:
    """Show a node's login prompt on standard error, and return the user's answer."""
    text = escape_unprintable(text.rstrip())
    answer: str = click.prompt(
        text, "", hide_input=is_secret, prompt_suffix=" ", show_default=False, err=True
    )
    return answer


def print_message(text: str) -> None:
    """Print `text` to standard error, with control characters escaped."""
    click.echo(escape_unprintable(shorten_message(text)), err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` in aligned columns, with "-" for None. Colour the STATE column on a tty."""
    columns = [_format_cells(column) for column in zip(headings, *rows, strict=True)]
    padded = [_pad_cells(column) for column in columns]
    if "STATE" in headings and sys.stdout.isatty() and not os.environ.get("NO_COLOR"):
        index = headings.index("STATE")
        states = zip(padded[index], columns[index], strict=True)
        padded[index] = [click.style(cell, fg=_STATE_COLOURS.get(state)) for cell, state in states]
    click.echo("\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True)))


def _format_cells(column: Iterable[object]) -> list[str]:
    texts = ["-" if value is None else str(value) for value in column]
    return texts if all(map(str.isprintable, texts)) else list(map(escape_to_single_line, texts))


def _pad_cells(texts: list[str]) -> list[str]:
    widths = list(map(len if all(map(str.isascii, texts)) else get_display_width, texts))
    max_width = max(widths)
    return [text + " " * (max_width - width) for text, width in zip(texts, widths, strict=True)]


def format_timestamp(timestamp: float | None) -> str | None:
    """Format a Unix `timestamp` as local time to the second, or return None for None."""
    return None if timestamp is None else _format_integer_timestamp(int(timestamp))


@lru_cache(maxsize=64)
def _format_integer_timestamp(timestamp: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def write_subjob_output(chunks: Iterable[bytes], stream: TextIO | None) -> None:
    """Write a subjob's output to `stream` unchanged, but escape unsafe controls on a terminal."""
    if stream is None:  # the descriptor was closed when this process started
        if any(chunks):
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return
    decoder = codecs.getincrementaldecoder(stream.encoding)("surrogateescape")
    partial_escape = ""
    for chunk in chunks:
        if stream.isatty():
            text = partial_escape + decoder.decode(chunk)
            end = match.start() if (match := _PARTIAL_ESCAPE_PATTERN.search(text)) else len(text)
            partial_escape = text[end:]
            parts = _SAFE_CONTROL_PATTERN.split(text[:end])
            parts[::2] = map(escape_unprintable, parts[::2])
            chunk = "".join(parts).encode(stream.encoding, "backslashreplace")
        elif len(chunk) > DEFAULT_PIPE_BYTES:
            enlarge_pipe(stream.fileno())
        # Bypass the stream's buffer, which would keep unwritable data and fail again at exit.
        write_all(stream.fileno(), chunk)

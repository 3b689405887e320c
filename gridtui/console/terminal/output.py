"""Writing to the terminal: ASCII fallbacks, non-blocking writes and redraw throttling."""

import asyncio
import os
import re
import select
import time
from collections.abc import Callable

from rich.cells import cell_len
from textual.dom import DOMNode

_DRAIN_TIMEOUT_SECONDS = 5
_REDRAW_BYTES_PER_SECOND = 14_000
_MAX_REDRAW_DELAY_SECONDS = 3
_MAX_BURST_SECONDS = 1.5
"""The unused output budget that may accumulate, so that one full repaint delays nothing."""
_GRACE_PERIOD_SECONDS = 1
_ASCII_FALLBACKS = {
    glyph: fallback
    for fallback, glyphs in {
        "-": "─–▔▃",
        "_": "▁",
        ",": "▂",
        ":": "░",
        " ": "▀",
        "=": "━═▄",
        "|": "│┊▏▕▎▊‖",
        "#": "┃█▇■▌▐▦",
        "+": "╭╮╰╯┌┐└┘├┤┬┴┼✔▅",
        "x": "✘×",
        "*": "●◔◕◐◆▆",
        "o": "○",
        "/": "⊘",
        "t": "◷",
        ".": "·…",
        "^": "▲↑▴",
        "v": "▼↓▾",
        ">": "▶▸→›",
        "<": "←‹",
    }.items()
    for glyph in glyphs
}
"""The bars ▁▂▃▄▅▆▇ become _,-=+*#, so that each level of a graph is distinct."""


def encode_with_fallbacks(text: str, encoding: str) -> bytes:
    """Encode `text` for a terminal that uses `encoding`.

    Unless `encoding` is UTF-8, borders and glyphs are replaced with ASCII, and any other character
    that it lacks with one "?" for each cell.
    """

    def get_fallback(match: re.Match[str]) -> str:
        glyph = match[0]
        if glyph in _ASCII_FALLBACKS:
            return _ASCII_FALLBACKS[glyph]
        return glyph if glyph.encode(encoding, "ignore") else "?" * cell_len(glyph)

    if encoding != "utf-8":
        text = re.sub(r"[^\x00-\x7f]", get_fallback, text)
    return text.encode(encoding, "replace")


class NonblockingWriter:
    """A buffered writer that does not block the event loop when the terminal stops reading.

    Data that `descriptor` cannot accept yet stays in `backlog`. `on_drained` is called when a
    backlog has been written completely.
    """

    def __init__(self, descriptor: int, on_drained: Callable[[], object]) -> None:
        self._descriptor = descriptor
        self._on_drained = on_drained
        self._was_blocking = os.get_blocking(descriptor)
        self._loop = asyncio.get_running_loop()
        self.backlog = b""

    def write(self, data: bytes) -> None:
        had_backlog = bool(self.backlog)
        self.backlog += data
        if not had_backlog and not self._write_backlog():
            self._loop.add_writer(self._descriptor, self._handle_writable)

    def drain(self) -> None:
        """Block until the backlog is written, or the terminal has read nothing for 5 seconds."""
        while not self._write_backlog():
            if not select.select([], [self._descriptor], [], _DRAIN_TIMEOUT_SECONDS)[1]:
                break

    def _handle_writable(self) -> None:
        if self._write_backlog():
            self._loop.remove_writer(self._descriptor)
            self._on_drained()

    def _write_backlog(self) -> bool:
        """Write as much as possible without blocking, and return whether the backlog is empty."""
        # The parent shell shares the O_NONBLOCK flag, so it is set only during the write.
        os.set_blocking(self._descriptor, False)
        try:
            while self.backlog:
                self.backlog = self.backlog[os.write(self._descriptor, self.backlog) :]
        except BlockingIOError:
            pass
        except OSError:
            self.backlog = b""  # The terminal has hung up.
        finally:
            os.set_blocking(self._descriptor, self._was_blocking)
        return not self.backlog


class RedrawThrottle:
    """A rate limiter for background redraws, so that a busy job cannot saturate a slow connection.

    `get_sent_bytes` returns the total number of bytes written to the terminal so far.
    """

    def __init__(self, get_sent_bytes: Callable[[], int]) -> None:
        self._get_sent_bytes = get_sent_bytes
        self._accounted_bytes = 0
        self._next_redraw_at = 0.0
        self._flush_timer: asyncio.TimerHandle | None = None
        self._grace_timer: asyncio.TimerHandle | None = None
        self._pending_redraws: dict[Callable[[], object], DOMNode] = {}

    @property
    def is_in_grace_period(self) -> bool:
        """Whether there has been user input in the last second."""
        return self._grace_timer is not None

    def schedule_redraw(self, owner: DOMNode, redraw: Callable[[], object]) -> None:
        """Queue `redraw` on `owner` once the output budget allows it. Duplicates are merged."""
        was_idle = not self._pending_redraws
        self._pending_redraws[redraw] = owner
        if was_idle:
            self._flush_redraws()

    def start_grace_period(self) -> None:
        """Suspend throttling for one second, so that the response to user input is not delayed."""
        if self._grace_timer:
            self._grace_timer.cancel()
        loop = asyncio.get_running_loop()
        self._grace_timer = loop.call_later(_GRACE_PERIOD_SECONDS, self._end_grace_period)
        self._flush_redraws()

    def _end_grace_period(self) -> None:
        self._grace_timer = None
        self._accounted_bytes = self._get_sent_bytes()
        self._next_redraw_at = 0

    def _flush_redraws(self) -> None:
        """Run the pending redraws, or defer them until the output rate limit allows."""
        if self._flush_timer:
            self._flush_timer.cancel()
        if not self._pending_redraws:
            return
        now = time.monotonic()
        sent_bytes = self._get_sent_bytes()
        cost_seconds = (sent_bytes - self._accounted_bytes) / _REDRAW_BYTES_PER_SECOND
        self._accounted_bytes = sent_bytes
        earliest_at = max(self._next_redraw_at, now - _MAX_BURST_SECONDS) + cost_seconds
        self._next_redraw_at = min(earliest_at, now + _MAX_REDRAW_DELAY_SECONDS)
        if self._next_redraw_at > now and not self._grace_timer:
            loop = asyncio.get_running_loop()
            self._flush_timer = loop.call_later(self._next_redraw_at - now, self._flush_redraws)
            return
        redraws, self._pending_redraws = self._pending_redraws, {}
        for redraw, owner in redraws.items():
            owner.call_later(redraw)

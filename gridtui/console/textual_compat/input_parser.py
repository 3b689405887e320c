"""Parses the terminal's bytes into key, mouse and paste events."""

import asyncio
import codecs
import re
from collections.abc import Callable, Iterable

from textual import constants
from textual._xterm_parser import BRACKETED_PASTE_END, BRACKETED_PASTE_START, XTermParser
from textual.events import Key, Paste
from textual.message import Message

_AFTER_ESCAPE = re.compile(r"(?<=\x1b)")
# After escape, these start a sequence, or form shift+tab on the Linux console, or alt+backspace.
_SEQUENCE_CONTINUATIONS = "[O\t\x7f"
PASTE_TIMEOUT_SECONDS = 2.0
_PASTE_SECONDS_PER_BYTE = 0.005
"""Each byte extends a paste's deadline by this. A serial line keeps up, and typing does not."""
_MAX_KEYSTROKE_BYTES = 16
_MOUSE_REPORTS = re.compile(rb"(?:\x1b\[<[\d;]+[Mm])+")


class _LegacyKeyParser(XTermParser):
    """Textual's parser without the kitty keyboard protocol, which the driver never enables."""

    def _parse_extended_key(self, sequence: str) -> None:  # type: ignore[override]
        return None


class InputParser:
    """An input parser that keeps escape apart from the next key, and pasted text apart from keys.

    A slow connection delivers escape together with the next key, which is also how alt is sent.
    Textual would drop the escape, so that escape and then enter would confirm a dialog. It would
    also parse the text that follows an escape in a paste as keys.

    A paste with no end marker ends after PASTE_TIMEOUT_SECONDS. If the connection had only stalled,
    the next input is a burst, which continues the paste so that its text runs no action.
    """

    def __init__(
        self,
        encoding: str,
        on_message: Callable[[Message], None],
        is_alt_sequence: Callable[[str], bool],
    ) -> None:
        """Create a parser.

        Args:
            encoding: The terminal's encoding. Invalid bytes are ignored.
            on_message: Called with each event.
            is_alt_sequence: Returns whether escape followed by the given character is one alt key.
        """
        self._decode = codecs.getincrementaldecoder(encoding)("ignore").decode
        self._on_message = on_message
        self._is_alt_sequence = is_alt_sequence
        self._parser = _LegacyKeyParser()
        self._is_after_escape = False
        self._paste_parts: list[str] | None = None
        self._partial_marker = ""
        """Trailing input that may be the beginning of a paste's start or end marker."""
        self._paste_deadline = 0.0
        self._timed_out_paste_tail: str | None = None
        """The partial end marker of a paste that timed out, or None once more input has arrived."""
        self._timer: asyncio.TimerHandle | None = None

    def feed(self, data: bytes) -> None:
        """Parse `data`, and call `on_message` with each complete event."""
        loop = asyncio.get_running_loop()
        text = self._resume_stalled_paste(data) + self._partial_marker + self._decode(data)
        self._partial_marker = ""
        while text:
            marker = BRACKETED_PASTE_START if self._paste_parts is None else BRACKETED_PASTE_END
            before_marker, found_marker, text = text.partition(marker)
            if not found_marker:
                before_marker, self._partial_marker = _split_partial_marker(marker, before_marker)
            if self._paste_parts is None:
                self._parse_keys(before_marker)
            else:
                self._paste_parts.append(before_marker)
            if found_marker:
                self._handle_paste_marker()
        if self._timer:
            self._timer.cancel()
        if self._paste_parts is None:
            self._timer = loop.call_later(constants.ESCAPE_DELAY, self._handle_escape_timeout)
        else:
            self._paste_deadline = min(
                self._paste_deadline + len(data) * _PASTE_SECONDS_PER_BYTE,
                loop.time() + PASTE_TIMEOUT_SECONDS,
            )
            self._timer = loop.call_at(self._paste_deadline, self._handle_paste_timeout)

    def _resume_stalled_paste(self, data: bytes) -> str:
        """Reopen a paste that timed out if `data` continues it, and return its partial marker."""
        tail, self._timed_out_paste_tail = self._timed_out_paste_tail, None
        if tail is None or data.startswith(BRACKETED_PASTE_START.encode()):
            return ""
        has_end_marker = BRACKETED_PASTE_END.encode() in tail.encode() + data
        is_user_input = len(data) <= _MAX_KEYSTROKE_BYTES or _MOUSE_REPORTS.fullmatch(data)
        if is_user_input and not has_end_marker:
            return ""
        self._handle_paste_marker()
        return tail

    def _handle_paste_marker(self) -> None:
        if self._paste_parts is None:
            self._end_sequence()
            self._paste_parts = []
            self._paste_deadline = asyncio.get_running_loop().time() + PASTE_TIMEOUT_SECONDS
        else:
            if text := "".join(self._paste_parts).replace("\0", ""):
                self._on_message(Paste(text))
            self._paste_parts = None

    def _handle_paste_timeout(self) -> None:
        self._handle_paste_marker()
        self._timed_out_paste_tail, self._partial_marker = self._partial_marker, ""

    def _parse_keys(self, keys: str) -> None:
        # Textual's parser treats empty text as the end of input.
        for text in filter(None, _AFTER_ESCAPE.split(keys)):
            if self._is_after_escape and text[0] not in _SEQUENCE_CONTINUATIONS:
                # Textual would wait for more, and turn the key into text if an escape follows.
                if self._is_alt_sequence(text[0]):
                    self._emit_messages(self._parser.feed(text[0]))
                    text = text[1:]
                self._end_sequence()
            if text:
                self._emit_messages(self._parser.feed(text))
            self._is_after_escape = text.endswith("\x1b")

    def _handle_escape_timeout(self) -> None:
        self._parse_keys(self._partial_marker)
        self._partial_marker = ""
        self._end_sequence()

    def _end_sequence(self) -> None:
        self._is_after_escape = False
        if self._parser._timeout_time is not None:
            self._parser._timeout_time = 0
            self._emit_messages(self._parser.tick())

    def _emit_messages(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if isinstance(message, Key) and message.key.startswith("alt+"):
                message.character = None  # otherwise a text widget would insert it
            self._on_message(message)


def _split_partial_marker(marker: str, text: str) -> tuple[str, str]:
    """Split `text` before the suffix that is a prefix of `marker`, if it has one."""
    index = text.rfind(marker[0], -len(marker))
    if index >= 0 and marker.startswith(text[index:]):
        return text[:index], text[index:]
    return text, ""

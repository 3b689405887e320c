"""A Textual driver that tolerates invalid input bytes, other encodings and a stalled terminal."""

import codecs
import locale
import os
import re
import signal
from typing import Any, Protocol, cast

from rich.color import ColorSystem
from rich.console import COLOR_SYSTEMS, Console
from textual._compositor import ChopsUpdate, CompositorUpdate, LayoutUpdate
from textual.drivers.linux_driver import LinuxDriver
from textual.message import Message
from textual.strip import Strip

from gridtui.console.terminal.frame_buffer import FrameBuffer
from gridtui.console.terminal.output import NonblockingWriter, encode_with_fallbacks
from gridtui.console.textual_compat.input_parser import InputParser

_STDERR_FD = 2
_READ_SIZE_BYTES = 4096
# Terminals that know this mode show a frame only when it is complete. The others ignore it.
BEGIN_FRAME = "\x1b[?2026h"
END_FRAME = "\x1b[?2026l"
_ENABLE_KITTY_KEYBOARD = re.compile(r"\x1b\[>\d+u")


class _AltKeyResolver(Protocol):
    def is_alt_sequence(self, character: str) -> bool: ...


class FrameUpdate(CompositorUpdate):
    """A Textual screen update that renders as its difference from the terminal's contents."""

    def __init__(
        self,
        update: LayoutUpdate | ChopsUpdate,
        frame_buffer: FrameBuffer,
        is_deferred: bool = False,
    ) -> None:
        """Wrap `update`. If `is_deferred`, its changes are sent with the next undeferred update."""
        self._update = update
        self._frame_buffer = frame_buffer
        self._is_deferred = is_deferred

    def render_segments(self, console: Console) -> str:
        """Apply the update to the frame buffer, and return the escape sequences to send."""
        update, buffer = self._update, self._frame_buffer
        if isinstance(update, LayoutUpdate):
            buffer.resize(*update.region.size)
            for y, strips in enumerate(update.strips):
                buffer.write_segments(0, y, Strip.join(strips))
        else:
            buffer.resize(update.chop_ends[0][-1], len(update.chops))
            for y, left, right in update.spans:
                chops = update.chops[y].items()
                for (x, strip), end in zip(chops, update.chop_ends[y], strict=True):
                    if strip and x < right and end > left:
                        buffer.write_segments(x, y, strip)
        changes = "" if self._is_deferred else buffer.flush()
        return changes and BEGIN_FRAME + changes + END_FRAME


class TerminalDriver(LinuxDriver):
    """A driver that reads and writes the terminal on the event loop, without blocking.

    Textual's driver has a reader thread and a writer thread, so on a busy host each key would wait
    for a processor three times.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._frame_buffer = FrameBuffer(
            COLOR_SYSTEMS.get(self._app.console.color_system or "", ColorSystem.TRUECOLOR)
        )
        self.sent_bytes = 0
        self.is_released = False
        """Whether a child process has the terminal, so that nothing may be written to it."""
        self._encoding = codecs.lookup(locale.getencoding()).name
        is_alt_sequence = cast(_AltKeyResolver, self._app).is_alt_sequence
        self._input_parser = InputParser(self._encoding, self.process_message, is_alt_sequence)
        self._writer = NonblockingWriter(_STDERR_FD, self._app.refresh)
        for signal_number in (signal.SIGHUP, signal.SIGTERM):
            self._loop.add_signal_handler(signal_number, self._app.exit)
        self._loop.add_signal_handler(signal.SIGINT, self._handle_interrupt)
        # Textual installs these with signal.signal, so they could run in the middle of a write.
        self._loop.add_signal_handler(signal.SIGTSTP, self._sigtstp_application)
        self._loop.add_signal_handler(signal.SIGCONT, self._sigcont_application)

    def _handle_interrupt(self) -> None:
        """Exit, unless the ctrl+c was meant for the child process that has the terminal."""
        if not self.is_released:
            self._app.exit()

    def wrap_update(self, update: LayoutUpdate | ChopsUpdate) -> FrameUpdate:
        """Return `update` as a FrameUpdate, which is deferred while the terminal has a backlog."""
        return FrameUpdate(update, self._frame_buffer, is_deferred=bool(self._writer.backlog))

    def write(self, data: str) -> None:
        """Encode `data` for the terminal and send it without blocking."""
        # The kitty keyboard protocol garbles text that an input method commits at once. The
        # environment variable that disables it would reach submitted jobs.
        if not (self.is_released or _ENABLE_KITTY_KEYBOARD.fullmatch(data)):
            encoded = encode_with_fallbacks(data, self._encoding)
            self.sent_bytes += len(encoded)
            self._writer.write(encoded)

    def repaint_screen(self) -> None:
        """Send every cell with the next update."""
        self._frame_buffer.invalidate()
        self._app.refresh()

    def start_application_mode(self) -> None:
        """Put the terminal into raw mode and start reading from it."""
        # After SIGSTOP and SIGCONT, the attributes that Textual saves may be its own raw mode.
        original_attributes = self.attrs_before
        super().start_application_mode()  # type: ignore[no-untyped-call]
        self.attrs_before = original_attributes or self.attrs_before
        self._loop.add_reader(self.fileno, self._read_input)

    def close(self) -> None:
        """Send the remaining output, then close the driver."""
        self._writer.drain()
        super().close()

    def disable_input(self) -> None:
        """Stop reading from the terminal."""
        self._loop.remove_reader(self.fileno)
        super().disable_input()

    def _request_terminal_sync_mode_support(self) -> None:
        """Do nothing, as FrameUpdate delimits every frame, including those before a response."""

    def run_input_thread(self) -> None:
        """Do nothing, as the event loop reads the input."""

    def send_message(self, message: Message) -> None:
        """Post `message` to the app directly, as there is no thread to cross."""
        self._app.post_message(message)

    def _read_input(self) -> None:
        """Feed the terminal's available bytes to the parser. Exit the app at end of file."""
        try:
            data = os.read(self.fileno, _READ_SIZE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._input_parser.feed(data)
        else:
            self._loop.remove_reader(self.fileno)
            self._app.exit()

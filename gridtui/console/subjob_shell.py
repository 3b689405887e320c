"""Runs `gridtui shell` on the console's terminal, and restores the console when that exits."""

import asyncio
import contextlib
import os
import sys

from gridtui.client.api import EngineClient
from gridtui.console.state.workers import show_notification
from gridtui.console.textual_compat.app import CompatApp
from gridtui.formats.text import escape_to_single_line

# The session has its own process, as it replaces signal handlers and leaves a thread reading input.
_SHELL_COMMAND = (sys.executable, "-P", "-m", "gridtui", "shell")
_TERMINAL_FD = 2


async def run_subjob_shell(
    app: CompatApp, client: EngineClient, subjob_id: str, attempt_number: int | None
) -> None:
    """Run a shell beside a subjob. If gridtui reports an error, show it in the console too."""
    options = [f"--attempt={attempt_number}"] if attempt_number else []
    env = dict(os.environ)
    if not client.shared_socket_path:
        env |= client.state_directory.to_environ()
    with app.release_terminal():
        subject = escape_to_single_line(subjob_id)
        _write_to_terminal(f"Shell beside subjob {subject}. Exit it to return.\n".encode())
        try:
            process = await asyncio.create_subprocess_exec(
                *_SHELL_COMMAND,
                *options,
                subjob_id,
                stdout=_TERMINAL_FD,
                stderr=asyncio.subprocess.PIPE,
                env=env,
            )
        except OSError as error:
            error_message = f"The shell cannot be started: {error.strerror}."
        else:
            error_message = await _copy_messages(process)
    if error_message:
        show_notification(app, error_message, is_error=True)


async def _copy_messages(process: asyncio.subprocess.Process) -> str:
    """Copy gridtui's prompts and errors to the terminal. Return the last if `process` fails."""
    assert process.stderr
    last_message = b""
    while data := await process.stderr.read(65536):
        _write_to_terminal(data)
        last_message = data
    return last_message.decode(errors="replace").strip() if await process.wait() else ""


def _write_to_terminal(data: bytes) -> None:
    with contextlib.suppress(OSError):
        os.write(_TERMINAL_FD, data)

"""The commands that act on a subjob's processes: `signal`, `suspend`, `resume` and `shell`."""

import click

from gridtui.cli.operations import (
    JobOrSubjobIds,
    ids_argument,
    note_option,
    run_and_print_operation,
)
from gridtui.cli.output import ask_login_prompt, attempt_option
from gridtui.client.api import EngineClient
from gridtui.core.operations.request import OperationRequest
lazy from gridtui.client.shell_session import ShellSession


@click.command("signal")
@note_option
@click.argument("signal_name", metavar="NAME")
@ids_argument
def signal_command(note: str, signal_name: str, ids: JobOrSubjobIds) -> None:
    """Send a signal to all processes of running subjobs. NAME is USR1, SIGUSR1 or a number.

    \b
    Example:
      gridtui signal USR1 7.DATA0003
    """
    run_and_print_operation(OperationRequest("signal", ids, note=note, signal_name=signal_name))


@click.command("suspend")
@note_option
@ids_argument
def suspend_command(note: str, ids: JobOrSubjobIds) -> None:
    """Stop running subjobs with SIGSTOP, and hold the others.

    A suspended subjob keeps its slot, and its time limit pauses.

    \b
    Example:
      gridtui suspend -m "database backup" 7
    """
    run_and_print_operation(OperationRequest("suspend", ids, note=note))


@click.command("resume")
@note_option
@ids_argument
def resume_command(note: str, ids: JobOrSubjobIds) -> None:
    """Continue suspended subjobs.

    The subjobs that `suspend` held are released.

    \b
    Example:
      gridtui resume 7
    """
    run_and_print_operation(OperationRequest("resume", ids, note=note))


@click.command("shell")
@attempt_option
@click.argument("target_id", metavar="ID")
@click.argument("command", nargs=-1, metavar="[-- COMMAND [ARG]...]")
def shell_command(attempt: int | None, target_id: str, command: tuple[str, ...]) -> int:
    """Open a shell beside a subjob, on its node.

    It has the directory and environment of the subjob, which may have ended. The exit status is
    that of the shell, or of COMMAND.

    \b
    Examples:
      gridtui shell 7.DATA0003
      gridtui shell 7.DATA0003 -- nvidia-smi
    """
    return ShellSession(EngineClient(), ask_login_prompt).run_until_exit(
        target_id, attempt, command
    )

"""The commands that change jobs and subjobs, such as `cancel`, `hold` and `rerun`."""

import click

from gridtui.cli.job_options import dir_option, env_option, parse_env_options
from gridtui.cli.output import print_message, print_result
from gridtui.cli.setting_options import add_setting_options
from gridtui.client.api import EngineClient
from gridtui.client.paths import make_absolute
from gridtui.client.stdin_store import StdinStore
from gridtui.config.settings import SettingOverrides
from gridtui.core.operations.request import OperationRequest
from gridtui.errors import ExitCode
from gridtui.protocol.requests import DrainRequest
lazy from gridtui.cli.wait import rerun_and_wait

type JobOrSubjobIds = tuple[str, ...]

note_option = click.option(
    "-m", "--note", default="", metavar="TEXT", help="A note to show in the events."
)
ids_argument = click.argument("ids", nargs=-1, required=True, metavar="ID...")
_force_option = click.option("--force", is_flag=True, help="Ignore a reuse of the job's name.")


def run_and_print_operation(request: OperationRequest | DrainRequest) -> None:
    """Send `request` to the engine, and print the response and its warnings."""
    response = EngineClient().run_operation(request)
    print_result(response.text)
    for warning in response.warnings:
        print_message(warning)


@click.command("cancel")
@click.option("--now", is_flag=True, help="Send SIGKILL without waiting.")
@note_option
@ids_argument
def cancel_command(now: bool, note: str, ids: JobOrSubjobIds) -> None:
    """Cancel jobs or subjobs. They get SIGTERM, then SIGKILL after cancel_wait_time.

    \b
    Example:
      gridtui cancel -m "wrong input" 7 8.DATA0003
    """
    run_and_print_operation(OperationRequest("cancel", ids, note=note, is_immediate=now))


@click.command("hold")
@note_option
@ids_argument
def hold_command(note: str, ids: JobOrSubjobIds) -> None:
    """Prevent subjobs from starting. Running subjobs continue.

    \b
    Example:
      gridtui hold -m "database is down" 7
    """
    run_and_print_operation(OperationRequest("hold", ids, note=note))


@click.command("release")
@click.option("--force", is_flag=True, help="Also ignore --at, dependencies and awaited files.")
@note_option
@ids_argument
def release_command(force: bool, note: str, ids: JobOrSubjobIds) -> None:
    """Let held subjobs start.

    \b
    Example:
      gridtui release 7
    """
    run_and_print_operation(OperationRequest("release", ids, note=note, force=force))


@click.command("priority")
@note_option
@click.argument("priority", type=int, metavar="N")
@ids_argument
def priority_command(note: str, priority: int, ids: JobOrSubjobIds) -> None:
    """Set the priority of jobs, from 0 to 256. Higher values start first.

    \b
    Example:
      gridtui priority 50 7
    """
    run_and_print_operation(OperationRequest("priority", ids, note=note, priority=priority))


@click.command("rerun")
@click.option("--node", metavar="NODE", help="Run the subjobs on this node.")
@click.option("--reload", is_flag=True, help="Read the placement, job file or flow again.")
@dir_option
@env_option
@click.option("--detach", is_flag=True, help="Do not wait.")
@_force_option
@note_option
@ids_argument
@add_setting_options
def rerun_command(
    node: str | None,
    reload: bool,
    dir: str | None,
    env: tuple[str, ...],
    detach: bool,
    force: bool,
    note: str,
    ids: JobOrSubjobIds,
    settings: SettingOverrides,
) -> int:
    """Rerun the unsuccessful or the named subjobs. Their skipped dependents run afterwards.

    \b
    Examples:
      gridtui rerun --time-limit 2h 7
      gridtui rerun --reload close
    """
    if dir == "":
        raise click.UsageError("--dir must not be empty. Is a variable unset?")
    request = OperationRequest(
        "rerun",
        ids,
        note=note,
        node_name=node,
        settings=settings,
        env=parse_env_options(env),
        directory=dir and make_absolute(dir),
        reload=reload,
        force=force,
    )
    client = EngineClient()
    with StdinStore(client.state_directory, can_read_stdin=True) as stdin_store:
        request = stdin_store.store_rerun_input(request)
        if detach:
            run_and_print_operation(request)
            return ExitCode.OK
        return rerun_and_wait(client, request)


@click.command("move")
@click.option("--from", "source", metavar="NODE", help="Select the subjobs that wait for NODE.")
@click.option("--to", "destination", metavar="NODE", help="[default: each one's next usable node]")
@note_option
@ids_argument
def move_command(
    source: str | None, destination: str | None, note: str, ids: JobOrSubjobIds
) -> None:
    """Move subjobs that have not started to another node.

    \b
    Example:
      gridtui move --from Node2 7
    """
    if "" in (source, destination):
        raise click.UsageError("--from and --to must not be empty. Is a variable unset?")
    run_and_print_operation(
        OperationRequest("move", ids, note=note, node_name=destination, source_node_name=source)
    )


@click.command("note")
@click.argument("target_id", metavar="ID")
@click.argument("words", nargs=-1, required=True, metavar="TEXT")
def note_command(target_id: str, words: tuple[str, ...]) -> None:
    """Leave a note for the next shift, which `why` and `events` show.

    \b
    Example:
      gridtui note 7 "the vendor sends the file again at 07:00"
    """
    run_and_print_operation(OperationRequest("note", (target_id,), note=" ".join(words)))


@click.command("accept")
@_force_option
@note_option
@ids_argument
def accept_command(force: bool, note: str, ids: JobOrSubjobIds) -> None:
    """Mark ended subjobs as warnings. Use it for work that was fixed manually.

    \b
    Example:
      gridtui accept -m "loaded manually" 7.DATA0003
    """
    run_and_print_operation(OperationRequest("accept", ids, note=note, force=force))


@click.command("give-up")
@click.option("--node", metavar="NODE", help="Select all subjobs on this node.")
@note_option
@click.argument("ids", nargs=-1, metavar="[ID]...")
def give_up_command(node: str | None, note: str, ids: JobOrSubjobIds) -> None:
    """Mark unreachable subjobs as lost. This releases their slots, resources and names.

    \b
    Example:
      gridtui give-up -m "power supply" --node Node2
    """
    if not (ids or node):
        raise click.UsageError("Give an ID, or --node NODE.")
    run_and_print_operation(OperationRequest("give-up", ids, note=note, node_name=node))


@click.command("forget")
@note_option
@ids_argument
def forget_command(note: str, ids: JobOrSubjobIds) -> None:
    """Remove ended jobs from the history. Their output files are kept.

    \b
    Example:
      gridtui forget 7
    """
    run_and_print_operation(OperationRequest("forget", ids, note=note))

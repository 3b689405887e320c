"""The `nodes` commands, which list, check, log in to, drain and resume nodes."""

import threading

import click

from gridtui.cli.json_output import serialize_node, serialize_node_check
from gridtui.cli.nodes_run import nodes_run_command
from gridtui.cli.operations import note_option, run_and_print_operation
from gridtui.cli.output import ask_login_prompt, json_option, print_json, print_message, print_table
from gridtui.client.api import EngineClient
from gridtui.client.node_checks import build_check_request
from gridtui.errors import ExitCode, GridtuiError
from gridtui.formats import nodesets
from gridtui.protocol.requests import CheckNodesRequest, DrainRequest, WatchRequest
from gridtui.protocol.responses import NodeCheckResult

type NodeNames = tuple[str, ...]


def _expand_names(_context: click.Context, _param: object, patterns: NodeNames) -> NodeNames:
    try:
        return nodesets.expand_node_patterns(patterns)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_names_argument = click.argument(
    "names", nargs=-1, required=True, metavar="NODE...", callback=_expand_names
)


@click.group("nodes", invoke_without_command=True)
@json_option
@click.pass_context
def nodes_command(context: click.Context, as_json: bool) -> None:
    """List and manage the nodes, or run a command on each.

    \b
    Examples:
      gridtui nodes
      gridtui nodes check 'node[01-16]'
    """
    context.obj = as_json
    if context.invoked_subcommand:
        return
    nodes = EngineClient().list_nodes()
    if as_json:
        print_json(list(map(serialize_node, nodes)))
        return
    rows = (
        (
            node.name,
            "drained" if node.drain_reason and not node.reason else node.connection_state,
            node.used_slot_count,
            node.slot_count,
            node.load_average,
            node.format_memory_usage(),
            node.format_gpu_usage(),
            ",".join(node.queue_names) or None,
            " ".join(filter(None, [node.reason, node.drain_reason, node.gpu_error])),
        )
        for node in nodes
    )
    print_table(
        ["NODE", "STATE", "USED", "SLOTS", "LOAD", "MEMORY", "GPUS", "QUEUES", "REASON"], rows
    )


nodes_command.add_command(nodes_run_command)


@nodes_command.command("check")
@json_option
@click.option("--dir", "directory", metavar="PATH", help="The working directory, if not this one.")
@click.argument("names", nargs=-1, metavar="[NODE]...", callback=_expand_names)
@click.pass_context
def check_command(
    context: click.Context, as_json: bool, directory: str | None, names: NodeNames
) -> int:
    """Test nodes, and report each problem and its fix.

    The checks cover the connection, login, Python, directories, the clock, and whether a logout
    would kill the runner.

    \b
    Example:
      gridtui nodes check Node1 Node2
    """
    client = EngineClient()
    results = list(
        client.check_nodes(build_check_request(client.state_directory, names, directory))
    )
    return _report_check_results(results, as_json=as_json or context.obj)


def _report_check_results(results: list[NodeCheckResult], *, as_json: bool = False) -> int:
    """Print `results`, with a row for each set of nodes that agree, and return the exit code."""
    if as_json:
        print_json(list(map(serialize_node_check, results)))
    else:
        node_names: dict[tuple[str, bool, str], list[str]] = {}
        for result in results:
            key = result.check_name, result.is_ok, result.text
            node_names.setdefault(key, []).append(result.node_name)
        check_names = list(dict.fromkeys(result.check_name for result in results))
        rows = [
            (nodesets.fold_node_names(names), check_name, "ok" if is_ok else "FAILED", text)
            for (check_name, is_ok, text), names in node_names.items()
        ]
        rows.sort(key=lambda row: (row[2] != "ok", check_names.index(row[1])))
        print_table(["NODE", "CHECK", "STATE", "FOUND"], rows)
    return ExitCode.OK if all(result.is_ok for result in results) else ExitCode.FAILED


@nodes_command.command("login")
@_names_argument
def login_command(names: NodeNames) -> int:
    """Log in to nodes interactively.

    The command prompts for a new host key, a passphrase, a password or a code. The engine keeps
    the connection, and never stores the answers.

    \b
    Example:
      gridtui nodes login Node3
    """
    client = EngineClient()
    results: list[NodeCheckResult] = []
    watch_request = WatchRequest(history_limit=0, interval_seconds=0, can_answer_prompts=True)
    with client.watch_changes(watch_request) as stream:

        def connect_nodes() -> None:
            try:
                request = CheckNodesRequest(names, is_interactive_login=True)
                results.extend(client.check_nodes(request))
            except GridtuiError as error:
                results.clear()
                print_message(str(error))
            finally:
                stream.close()

        thread = threading.Thread(target=connect_nodes, daemon=True)
        answered_ids = set()
        for update in stream:
            # Logins may prompt only once the engine has registered this watch.
            if thread.ident is None:
                thread.start()
            if update.prompts and (prompt := update.prompts[0]).id not in answered_ids:
                answered_ids.add(prompt.id)
                text = f"{prompt.node_name}: {prompt.text}"
                client.answer_prompt(prompt.id, ask_login_prompt(text, prompt.is_secret))
    return _report_check_results(results) if results else ExitCode.ENGINE_UNAVAILABLE


@nodes_command.command("drain")
@note_option
@_names_argument
def drain_command(note: str, names: NodeNames) -> None:
    """Stop starting subjobs on nodes. Running subjobs continue.

    \b
    Example:
      gridtui nodes drain -m "disk swap" Node2
    """
    run_and_print_operation(DrainRequest(names, note=note))


@nodes_command.command("resume")
@note_option
@_names_argument
def resume_command(note: str, names: NodeNames) -> None:
    """Let drained nodes start subjobs again.

    \b
    Example:
      gridtui nodes resume Node2
    """
    run_and_print_operation(DrainRequest(names, resume=True, note=note))

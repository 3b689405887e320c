"""The `run`, `grid` and `submit` commands, and the submission step that all job kinds share."""

import click

from gridtui.cli.job_options import JobOptions, TrailingArgsCommand, add_job_options
from gridtui.cli.option_groups import GroupedHelpCommand, grouped_option
from gridtui.cli.output import print_message, print_result
from gridtui.client.api import EngineClient
from gridtui.client.job_files import load_job_file
from gridtui.client.planner import build_plan
from gridtui.client.stdin_store import StdinStore
from gridtui.core.plan import JobKind
from gridtui.errors import ExitCode
from gridtui.specs.base import JobSpec
lazy from gridtui.cli.folding import FoldOptions
lazy from gridtui.cli.wait import submit_and_fold, submit_and_wait
lazy from gridtui.client.dry_run import describe_plan
lazy from gridtui.config.loader import load_config
lazy from gridtui.specs.grid import GridSpec
lazy from gridtui.specs.task import TaskSpec

_supersede_option = click.option(
    "--supersede", is_flag=True, help="Cancel the grid job that holds the name, then submit."
)


def submit_spec(
    spec: JobSpec,
    options: JobOptions,
    *,
    supersede: bool = False,
    fold_options: FoldOptions | None = None,
) -> int:
    """Submit `spec`, wait unless `options` has `detach` or `dry_run`, and return the exit code.

    `supersede` first cancels the job that holds the lock on the same name. `fold_options` are for
    the outputs of a `nodes` job.
    """
    client = EngineClient()
    plan = build_plan(options.apply_to_spec(spec), client.state_directory, print_message)
    if options.dry_run:
        print_result(describe_plan(plan, load_config(client.state_directory)))
        return ExitCode.OK
    with StdinStore(client.state_directory, can_read_stdin=True) as stdin_store:
        plan = stdin_store.store_job_inputs(plan)
        if plan.kind is JobKind.NODES and not (options.detach or options.prints_output):
            return submit_and_fold(client, plan, fold_options or FoldOptions())
        if not options.detach:
            return submit_and_wait(
                client,
                plan,
                stdin_store,
                supersede=supersede,
                prints_output=options.prints_output or plan.kind is JobKind.SPLIT,
                tags_output=options.tags_output,
            )
        response = client.submit_job(plan, supersede=supersede)
    for warning in response.warnings:
        print_message(warning)
    print_result(str(response.job_ids[0]))
    return ExitCode.OK


@click.command("run", cls=TrailingArgsCommand)
@grouped_option(
    "--np",
    type=click.IntRange(1, 1_000_000),
    default=1,
    metavar="N",
    help="Reserve slots for N MPI ranks.",
)
@click.argument("arguments", nargs=-1, metavar="")
@add_job_options
def run_command(
    options: JobOptions, np: int, arguments: tuple[str, ...], command: tuple[str, ...]
) -> int:
    """Run one command.

    It gets this command's standard input, output and error.

    \b
    Example:
      gridtui run --nodes 'n[1-2]' --np 4 --time-limit 90m -- ./solve -v input.dat
    """
    if bool(arguments) == bool(command):
        raise click.UsageError("Give the whole command after --, as in: gridtui run -- ls -l")
    return submit_spec(TaskSpec(command=command or arguments, np=np), options)


@click.command("grid", cls=TrailingArgsCommand)
@click.option("--pre", metavar="COMMAND", help="A start program, which prints the placement.")
@click.option("--post", metavar="COMMAND", help="An end program, which merges the results.")
@_supersede_option
@click.argument("arguments", nargs=-1, metavar="[PLACEMENT]", type=click.Path(readable=False))
@add_job_options
def grid_command(
    options: JobOptions,
    pre: str | None,
    post: str | None,
    supersede: bool,
    arguments: tuple[str, ...],
    command: tuple[str, ...],
) -> int:
    """Run a subjob for each data id of a placement.

    Each subjob runs on a node that holds its data. PLACEMENT is a file, or - for standard input.

    \b
    Examples:
      gridtui grid sales.placement -- ./total.sh
      gridtui grid --name close --pre ./split.sh --post ./merge.sh -- ./load.sh --fast
    """
    if len(arguments) > 1 or not command:
        raise click.UsageError("Give the command after --, as in: gridtui grid FILE -- ./work.sh")
    spec = GridSpec(
        placement=arguments[0] if arguments else None, pre=pre, post=post, command=command
    )
    return submit_spec(spec, options, supersede=supersede)


@click.command("submit", cls=GroupedHelpCommand)
@_supersede_option
@click.argument("file", metavar="JOB.toml", type=click.Path(readable=False))
@add_job_options
def submit_command(options: JobOptions, supersede: bool, file: str) -> int:
    """Submit a job of any kind from a job file. Options override the file.

    \b
    Example:
      gridtui submit --detach close.toml
    """
    return submit_spec(load_job_file(file), options, supersede=supersede)

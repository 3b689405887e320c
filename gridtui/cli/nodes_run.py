"""The `nodes run` command, which submits a job with a subjob for each node."""

import click

from gridtui.cli.folding import FoldOptions, add_fold_options
from gridtui.cli.job_options import JobOptions, TrailingArgsCommand, add_job_options
from gridtui.cli.submit import submit_spec
from gridtui.specs.nodes import NodesSpec

_INAPPLICABLE_OPTION_NAMES = (
    *("cpus", "memory", "gpus", "scheduler", "partition", "walltime"),
    *("group_size", "max_jobs", "max_running_jobs"),
)
"""The options of other jobs that --help omits, because this one uses no slot and no scheduler."""


@click.command("run", cls=TrailingArgsCommand)
@add_fold_options
@click.argument("arguments", nargs=-1, metavar="")
@add_job_options
def nodes_run_command(
    options: JobOptions,
    shows_diff: bool,
    masks_names: bool,
    arguments: tuple[str, ...],
    command: tuple[str, ...],
) -> int:
    """Run a command once on each node, and print equal outputs once.

    It takes no slot, so it also runs on a full or drained node. The nodes that fail or are down
    are listed, and the exit code is then 1.

    \b
    Examples:
      gridtui nodes run --nodes 'node[01-16]' -- uname -r
      gridtui nodes run --queue night --diff --mask-names -- cat /etc/hosts
    """
    if bool(arguments) == bool(command):
        raise click.UsageError(
            "Give the whole command after --, as in: gridtui nodes run --nodes 'n[1-4]' -- uptime"
        )
    if (shows_diff or masks_names) and (options.detach or options.prints_output):
        raise click.UsageError(
            "--diff and --mask-names compare the outputs at the end, so remove --detach, --print "
            "and --tag."
        )
    spec = NodesSpec(command=command or arguments)
    return submit_spec(spec, options, fold_options=FoldOptions(shows_diff, masks_names))


for _option in nodes_run_command.params:
    if isinstance(_option, click.Option) and _option.name in _INAPPLICABLE_OPTION_NAMES:
        _option.hidden = True

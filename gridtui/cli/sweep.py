"""The `sweep` command, which submits a job with a subjob for each combination of values."""

import click

from gridtui.cli.job_options import JobOptions, TrailingArgsCommand, add_job_options
from gridtui.cli.submit import submit_spec
from gridtui.specs.sweep import SweepSpec, parse_parameter_options


@click.command("sweep", cls=TrailingArgsCommand)
@click.option(
    "--param",
    "parameter_options",
    multiple=True,
    metavar="NAME=VALUES",
    help="Values as a,b or 1..4 or 0..100..10, or @FILE with one on each line.",
)
@click.option("--csv", "csv_path", metavar="FILE", help="A header of names, and a row per subjob.")
@click.option(
    "--commands", "commands_path", metavar="FILE", help="Run each line through the shell."
)
@click.argument("arguments", nargs=-1, metavar="")
@add_job_options
def sweep_command(
    options: JobOptions,
    parameter_options: tuple[str, ...],
    csv_path: str | None,
    commands_path: str | None,
    arguments: tuple[str, ...],
    command: tuple[str, ...],
) -> int:
    """Run a subjob for each set of parameters, or each command.

    {NAME} in the command is a parameter's value, which is also in $GRIDTUI_PARAM_NAME. The last
    --param varies fastest. A FILE of - is standard input.

    \b
    Examples:
      gridtui sweep --param lr=0.1,0.01 --param seed=1..4 -- ./train.py --lr {lr} --seed {seed}
      gridtui sweep --csv runs.csv -- ./simulate {model} {steps}
      gridtui sweep --commands commands.txt
    """
    if arguments:
        raise click.UsageError(
            f'"{arguments[0]}" is unexpected. Separate values with commas, and give the command '
            "after --, as in: gridtui sweep --param n=1,2 -- ./work.sh {n}"
        )
    spec = SweepSpec(
        command=command,
        params=parse_parameter_options(parameter_options),
        csv_path=csv_path,
        commands_path=commands_path,
    )
    return submit_spec(spec, options)

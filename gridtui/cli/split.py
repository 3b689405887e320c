"""The `split` command, which submits a job with a subjob for each part of a file."""

import click

from gridtui.cli.job_options import JobOptions, TrailingArgsCommand, add_job_options
from gridtui.cli.option_groups import grouped_option
from gridtui.cli.submit import submit_spec
from gridtui.config.settings import STDIN_LITERAL
from gridtui.specs.split import SplitSpec

_COUNT = click.IntRange(1, 1_000_000)


@click.command("split", cls=TrailingArgsCommand)
@grouped_option("--parts", type=_COUNT, metavar="N", help="Cut into N parts of about equal size.")
@click.option("--block", metavar="SIZE", help="Cut into parts of about this size, such as 64M.")
@grouped_option(
    "--header",
    type=click.IntRange(0),
    default=0,
    metavar="N",
    help="Repeat the first N lines in each part.",
)
@click.option(
    "--placement", metavar="FILE", help="Only store the parts on the nodes, and list them in FILE."
)
@grouped_option(
    "--copies", type=_COUNT, default=1, metavar="N", help="With --placement, nodes for each part."
)
@click.argument("files", nargs=-1, metavar="[FILE]", type=click.Path(readable=False))
@add_job_options
def split_command(
    options: JobOptions,
    parts: int | None,
    block: str | None,
    header: int,
    placement: str | None,
    copies: int,
    files: tuple[str, ...],
    command: tuple[str, ...],
) -> int:
    """Run a subjob for each part of a file, and join their outputs.

    FILE, by default standard input, is cut at line ends. Each part is a subjob's standard input.

    \b
    Examples:
      gridtui split --nodes 'n[1-4]' --parts 16 --header 1 sales.csv -- ./convert > converted.csv
      gridtui split --nodes 'n[1-4]' --parts 16 --copies 2 --placement sales.placement sales.csv
    """
    if len(files) > 1:
        raise click.UsageError(
            "Give one file, and the command after --, as in: gridtui split --parts 4 a.csv -- wc -l"
        )
    spec = SplitSpec(
        command=command,
        input_path=files[0] if files else STDIN_LITERAL,
        parts=parts,
        block=block,
        header=header,
        placement=placement,
        copies=copies,
    )
    return submit_spec(spec, options)

"""The `each` command, which submits a job with a subjob for each file."""

import os

import click

from gridtui.cli.job_options import JobOptions, TrailingArgsCommand, add_job_options
from gridtui.cli.submit import submit_spec
from gridtui.specs.each import EachSpec


class _FileArgumentsCommand(TrailingArgsCommand):
    """A command that accepts file names beginning with a dash, which a shell glob may produce."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {name for p in self.get_params(ctx) for name in (*p.opts, *p.secondary_opts)}
        for index, argument in enumerate(args[: args.index("--") if "--" in args else None]):
            if (
                argument[:1] == "-"
                and argument not in (*options, "-")
                and os.path.lexists(argument)
            ):
                args[index] = f"./{argument}"
        return super().parse_args(ctx, args)


@click.command("each", cls=_FileArgumentsCommand)
@click.option(
    "--from",
    "list_path",
    metavar="LIST",
    help="Read the paths from this file, or - for standard input: one per line, or NUL-terminated.",
)
@click.argument("files", nargs=-1, metavar="FILE...", type=click.Path(readable=False))
@add_job_options
def each_command(
    options: JobOptions, list_path: str | None, files: tuple[str, ...], command: tuple[str, ...]
) -> int:
    """Run a subjob for each file.

    {} in the command is the file's path. Without it, the path is the last argument. With --send or
    --fetch the file is copied to its node. Otherwise the nodes must share this directory.

    \b
    Examples:
      gridtui each logs/*.log -- gzip
      gridtui each --nodes s1,s2 --send process.sh --fetch '*.json' csv/*.csv -- ./process.sh {}
    """
    if not command or bool(files) == bool(list_path):
        raise click.UsageError(
            "Give either files or --from, and the command after --, as in: "
            "gridtui each *.csv -- ./work.sh {}"
        )
    return submit_spec(EachSpec(command=command, files=files, file_list_path=list_path), options)

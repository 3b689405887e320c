"""The `flow` command, which runs a flow or prints its tree."""

import sys

import click

from gridtui.cli.job_options import JobOptions, add_job_options
from gridtui.cli.option_groups import GroupedHelpCommand
from gridtui.cli.output import print_message, print_result
from gridtui.cli.submit import submit_spec
from gridtui.client.flow_files import FlowReadResult, read_flow
from gridtui.client.job_files import load_job_file
from gridtui.errors import ExitCode, InvalidInputError
from gridtui.formats.diagnostics import Severity
from gridtui.specs.flow import FlowSpec
lazy from gridtui.formats.flow.tree import build_tree_lines, format_tree

_REDIRECTION_HINT = "If you wrote a > after it, it was a redirection: put the notation in quotes."
_ASCII_TRANSLATION = str.maketrans("─═│┬├└→←", "-=|++`><")


@click.command("flow", cls=GroupedHelpCommand)
@click.option("--orders", metavar="FILE|JSON", help="The orders, unless they follow the notation.")
@click.option("--tree", is_flag=True, help="Print the flow without running it. Needs no orders.")
@click.argument("arguments", nargs=-1, metavar="(FILE | NOTATION)", type=click.Path(readable=False))
@add_job_options
def flow_command(
    options: JobOptions, orders: str | None, tree: bool, arguments: tuple[str, ...]
) -> int:
    """Run orders in the sequence that a notation defines.

    \b
      A>B       B starts when A has succeeded
      B,C,D     B, C and D run in parallel
      E<J>I     I also waits for J
      +D>G      a branch that starts after D
      D(A:a:c)  c of D is set to a of A
      !Z        Z runs last, whatever the result

    \b
    Examples:
      gridtui flow --tree 'A>B,C>D!Z'
      gridtui flow 'A>B' --orders '{"A": {"class": "a.sh"}, "B": {"class": "b.sh"}}'
      gridtui flow --deadline 2h nightly.flow
    """
    if len(arguments) != 1:
        raise click.UsageError("Give one file, or one notation in quotes: gridtui flow 'A > B'")
    spec, is_valid, diagnostics = _read_flow_argument(arguments[0], orders, tree_only=tree)
    graph = spec.graph
    if tree:
        if graph.orders and all(item.severity is Severity.WARNING for item in graph.diagnostics):
            _print_tree(spec)
        if diagnostics:
            print_message(diagnostics)
        return ExitCode.OK if is_valid else ExitCode.USAGE
    if not is_valid:
        # The shell turns an unquoted A>B into the notation "A" and a redirection to the file B.
        is_redirected = list(graph.orders) == [arguments[0]] and not sys.stdout.isatty()
        raise InvalidInputError(diagnostics, _REDIRECTION_HINT if is_redirected else "")
    if options.dry_run:
        _print_tree(spec)
    return submit_spec(spec, options)


def _read_flow_argument(argument: str, orders: str | None, *, tree_only: bool) -> FlowReadResult:
    """Read a notation, a flow file or a TOML job file. `tree_only` allows undefined orders."""
    if orders is not None or not argument.lower().endswith(".toml"):
        return read_flow(argument, orders, allow_missing_orders=tree_only)
    spec = load_job_file(argument)
    if not isinstance(spec, FlowSpec):
        raise InvalidInputError(
            f'{argument} contains a {spec.kind} job, not a flow. "gridtui submit" runs it.'
        )
    return FlowReadResult(spec, is_valid=True, diagnostics_text="")


def _print_tree(spec: FlowSpec) -> None:
    text = format_tree(build_tree_lines(spec.graph))
    is_utf8 = sys.stdout.encoding.lower() == "utf-8"
    print_result(text if is_utf8 else text.translate(_ASCII_TRANSLATION))

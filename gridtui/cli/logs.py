"""The `logs` command, which prints, follows, searches or folds the output of subjobs."""

from collections import Counter

import click

from gridtui.cli.folding import FoldOptions, add_fold_options
from gridtui.cli.log_printer import LogOptions, LogPrinter
from gridtui.cli.output import attempt_option, print_message
from gridtui.client.api import EngineClient
from gridtui.client.output_scan import check_pattern
from gridtui.core.selection_syntax import parse_states
from gridtui.core.states import SubjobState, format_state_counts
from gridtui.errors import ExitCode, InvalidInputError
from gridtui.formats.text import format_count
from gridtui.protocol.requests import MAX_TAIL_LINES, OutputFilter, OutputStream
from gridtui.protocol.responses import SubjobListEntry

# As for grep, so that a script can distinguish no match from an incomplete search.
_NO_MATCH_EXIT_CODE = 1
_INCOMPLETE_SEARCH_EXIT_CODE = 2


@click.command("logs")
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the subjob ends.")
@click.option("--stdout", "only_stdout", is_flag=True, help="Print only standard output.")
@click.option("--stderr", "only_stderr", is_flag=True, help="Print only standard error.")
@attempt_option
@click.option("--state", metavar="S,...", default="", help="Only the subjobs in these states.")
@click.option(
    "--tail", type=click.IntRange(0, MAX_TAIL_LINES), metavar="N", help="Only the last N lines."
)
@click.option("--grep", "pattern", metavar="REGEX", help="Only the lines that match.")
@click.option("--tag", "has_tags", is_flag=True, help="Put the subjob's name before each line.")
@click.option("--fold", is_flag=True, help="Print equal outputs once.")
@add_fold_options
@click.argument("target_id", metavar="ID")
def logs_command(
    *,
    follow: bool,
    only_stdout: bool,
    only_stderr: bool,
    attempt: int | None,
    state: str,
    tail: int | None,
    pattern: str | None,
    has_tags: bool,
    fold: bool,
    shows_diff: bool,
    masks_names: bool,
    target_id: str,
) -> int:
    """Show or search subjobs' output, read from their nodes.

    A subjob's err file is printed to standard error, unless --stdout or --stderr is given. With
    --grep, the exit code is 1 if no line matches, and 2 if any output could not be searched.

    \b
    Examples:
      gridtui logs -f 7.DATA0001
      gridtui logs --grep 'ERROR|WARN' 7
      gridtui logs --state failed --tail 5 --fold 7
    """
    fold = fold or shows_diff or masks_names
    if fold and (follow or has_tags):
        raise click.UsageError("Folding compares whole outputs, so remove --follow and --tag.")
    if pattern is not None:
        check_pattern(pattern)
    states = parse_states(state, list(SubjobState))
    stream = None
    if only_stdout != only_stderr:
        stream = OutputStream.STDOUT if only_stdout else OutputStream.STDERR
    client = EngineClient()
    selected_entries = list(client.list_subjobs(target_id, states))
    is_single = len(selected_entries) == 1 and not states
    options = LogOptions(
        attempt_number=attempt,
        stream=stream,
        filter=OutputFilter(pattern, tail),
        follows=follow,
        has_tags=has_tags or (pattern is not None and not is_single),
    )
    printer = LogPrinter(client, options)
    entries = list(filter(printer.may_have_output, selected_entries))
    if is_single and (attempt or 0) > (subjob := selected_entries[0].subjob).attempt_count:
        attempts = format_count(subjob.attempt_count, "attempt")
        raise InvalidInputError(f"{subjob.id} has had {attempts}.")
    has_headings = not (is_single or fold or options.has_tags)
    if states and not selected_entries:
        print_message(f"No subjob of {target_id} is {' or '.join(states)}.")
    elif not entries:
        _explain_missing_output(client, target_id, selected_entries, attempt)
    elif fold:
        printer.print_folded_outputs(entries, FoldOptions(shows_diff, masks_names))
    elif is_single and pattern is None:
        printer.print_single_output(entries[0])
    else:
        printer.print_outputs(entries, has_headings=has_headings)
    if entries and (fold or pattern is not None) and not attempt:
        _report_absent_outputs(printer, selected_entries)
    if printer.report_errors(len(entries), lists_causes=not has_headings):
        return ExitCode.FAILED if pattern is None else _INCOMPLETE_SEARCH_EXIT_CODE
    return ExitCode.OK if pattern is None or printer.has_output else _NO_MATCH_EXIT_CODE


def _report_absent_outputs(printer: LogPrinter, entries: list[SubjobListEntry]) -> None:
    """Print how many `entries` have no output, as a fold or a search seems to cover them all."""
    counts = Counter(entry.subjob.state for entry in entries if not printer.may_have_output(entry))
    if counts:
        print_message(
            f"No output file for {counts.total():,} of {len(entries):,} subjobs: "
            f"{format_state_counts(counts)}."
        )


def _explain_missing_output(
    client: EngineClient, target_id: str, entries: list[SubjobListEntry], attempt: int | None
) -> None:
    """Print why none of `entries` has an output, or raise InvalidInputError for `attempt`."""
    if attempt:
        attempts = format_count(attempt, "attempt")
        raise InvalidInputError(f"No subjob of {target_id} has had {attempts}.")
    if len(entries) == 1:
        subjob_id = entries[0].subjob.id
        print_message(f"{subjob_id} has no output file. {client.explain_state(subjob_id)}")
    else:
        explanation = client.explain_state(target_id)
        print_message(f"No subjob of {target_id} has an output file. {explanation}")

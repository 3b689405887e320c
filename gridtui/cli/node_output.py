"""Prints the result of a `nodes` job: its folded outputs, and the nodes that did not succeed."""

from gridtui.cli.folding import FoldOptions
from gridtui.cli.log_printer import LogOptions, LogPrinter, print_grouped_messages
from gridtui.cli.printing import get_subjob_label
from gridtui.client.api import EngineClient
from gridtui.core.states import SUCCESSFUL_STATES, TERMINAL_STATES, SubjobState


def print_node_results(client: EngineClient, job_id: int, options: FoldOptions) -> bool:
    """Print what the nodes of a job wrote, and return whether all outputs could be read."""
    entries = list(client.list_subjobs(str(job_id)))
    printer = LogPrinter(client, LogOptions(separates_streams=True))
    readable_entries = [
        entry
        for entry in entries
        if entry.subjob.state in TERMINAL_STATES - {SubjobState.LOST}
        and printer.may_have_output(entry)
    ]
    printer.print_folded_outputs(readable_entries, options)
    subjobs = (entry.subjob for entry in entries if entry.subjob.state not in SUCCESSFUL_STATES)
    print_grouped_messages(
        {get_subjob_label(subjob): subjob.reason or subjob.state for subjob in subjobs}
    )
    return not printer.report_errors(len(readable_entries), lists_causes=True)

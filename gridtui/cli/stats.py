"""The `stats` command, which shows where a job's time went."""

from math import ceil

import click
import msgspec

from gridtui.cli.output import json_option, print_json, print_result, print_table
from gridtui.client.api import EngineClient
from gridtui.client.timing_reader import read_job_stats
from gridtui.core.states import format_job_state
from gridtui.core.timing import stats_report
from gridtui.core.timing.job_stats import JobStats
from gridtui.core.timing.stats_report import ReportTable

_HISTOGRAM_WIDTH = 40


@click.command("stats")
@json_option
@click.option(
    "--against", metavar="JOB", help="Compare with this job, not the previous one of its name."
)
@click.argument("target_id", metavar="JOB")
def stats_command(as_json: bool, against: str | None, target_id: str) -> None:
    """Show where a job's time, CPU and memory went.

    \b
    Examples:
      gridtui stats 7
      gridtui stats sales --against 3 --json
    """
    stats = read_job_stats(EngineClient(), target_id, against)
    if as_json:
        print_json(msgspec.to_builtins(stats))
        return
    state = format_job_state(stats.state, has_ended=stats.has_ended)
    heading = f"Job {stats.job_id} ({stats.name}) {state}."
    if earlier := stats.earlier:
        heading += f" It is compared with job {earlier.job_id} ({earlier.name}, {earlier.state})."
    print_result("\n".join([heading, *stats_report.list_findings(stats)]))
    _print_section(stats_report.build_wall_time_table(stats), *stats_report.list_wait_causes(stats))
    _print_section(stats_report.build_step_table(stats))
    _print_section(stats_report.build_node_table(stats))
    _print_section(_build_histogram_table(stats))
    _print_section(stats_report.build_slowest_table(stats))
    _print_section(stats_report.build_usage_table(stats), stats_report.describe_slot_usage(stats))


def _print_section(table: ReportTable, *notes: str) -> None:
    if table.rows:
        print_result("")
        print_table(*table)
        for note in filter(None, notes):
            print_result(note)


def _build_histogram_table(stats: JobStats) -> ReportTable:
    headings, rows = stats_report.build_histogram_table(stats)
    counts = [item.subjob_count for item in stats.histogram]
    bars = ["#" * ceil(_HISTOGRAM_WIDTH * count / max(counts)) for count in counts]
    return ReportTable([*headings, ""], [[*row, bar] for row, bar in zip(rows, bars, strict=True)])

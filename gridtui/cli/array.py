"""The `array` command, which is also installed as `qsubarray`."""

import os
from math import ceil
from typing import Any

import click
import msgspec

from gridtui.cli.job_options import JobOptions, add_job_options, batch_option
from gridtui.cli.legacy_options import LegacyOptionsCommand
from gridtui.cli.main import run_and_exit
from gridtui.cli.option_groups import grouped_option
from gridtui.cli.submit import submit_spec
from gridtui.client.paths import make_absolute
lazy from gridtui.config.loader import load_settings_resolver
lazy from gridtui.config.value_types import escape_template
lazy from gridtui.specs.array import ArraySpec
lazy from gridtui.state_directory import StateDirectory


@click.command(
    "array",
    cls=LegacyOptionsCommand,
    context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]},
)
@grouped_option("--count", type=click.IntRange(0), metavar="N", help="Run N tasks, with no probe.")
@click.option("--independent-rounds", is_flag=True, help="Start all rounds at once.")
@batch_option("--batch-memory", metavar="SIZE", help="Memory per batch job.  [--th:mem, in GB]")
@batch_option("--after", metavar="JOB", help="Start after this scheduler job ends.  [--th:a]")
@batch_option("--directives", multiple=True, metavar="TEXT", help="An option for the scheduler.")
@click.option(
    "--setup", multiple=True, metavar="COMMAND", help="Runs first, per node or batch job."
)
@click.option("--queue-or-partition", hidden=True)
@click.option("--gigabytes-per-cpu", type=click.FloatRange(0.001, 1e6), hidden=True)
@click.option("--log-dir", metavar="PATH", help="Output and report directory.  [--th:logdir]")
@click.argument("command", nargs=-1, required=True, metavar="COMMAND...")
@add_job_options
def array_command(
    options: JobOptions,
    log_dir: str | None,
    queue_or_partition: str | None,
    gigabytes_per_cpu: float | None,
    **fields: Any,
) -> int:
    """Run numbered tasks: as many as a program announces, or --count.

    The program prints TUTHPCLIB4D:submit:N and reads a number: its index, or -1 for no task.
    If no queue is selected, the tasks go to the scheduler detected on this machine, if any.
    --th:p is --cpus, --th:g --group-size, --th:m --max-jobs, --th:s --max-running-jobs,
    --th:q --partition, and --th:w --walltime in hours.

    \b
    Examples:
      gridtui array --count 100 sh -c './render.sh $GRIDTUI_INDEX'
      qsubarray --th:p=4 --th:g=5 --th:w=2 python3 sweep.py
    """

    def raise_usage_error(_key: object, _code: str, message: str) -> None:
        raise click.UsageError(f"--{message.replace('_', '-', 1)}.")

    table = {name: value for name, value in fields.items() if value is not None}
    if queue_or_partition:
        table = _resolve_legacy_queue(queue_or_partition, options) | table
    if gigabytes_per_cpu:
        table["memory"] = _format_task_memory(gigabytes_per_cpu, table, options)
    spec = ArraySpec.from_table(table, (), raise_usage_error)
    if log_dir:
        directory = escape_template(make_absolute(os.path.expanduser(log_dir)))
        settings: dict[str, object] = {kind: f"{directory}/$id.{kind}" for kind in ("out", "rep")}
        spec = msgspec.structs.replace(spec, settings=spec.settings | settings)
    return submit_spec(spec, options)


def _resolve_legacy_queue(name: str, options: JobOptions) -> dict[str, Any]:
    """Return the key that `--th:q` stands for. It is a queue only if no option chooses one."""
    has_location = "queue" in options.settings or options.spec_fields.keys() & {
        "scheduler",
        "nodes",
    }
    queues = load_settings_resolver(StateDirectory.from_environ()).config.queues
    return {"queue" if name in queues and not has_location else "partition": name}


def _format_task_memory(
    gigabytes_per_cpu: float, table: dict[str, Any], options: JobOptions
) -> str:
    """Return the `memory` that `--th:pmem` stands for, given the effective `cpus`."""
    overrides = ({"queue": table["queue"]} if "queue" in table else {}) | options.settings
    settings = load_settings_resolver(StateDirectory.from_environ()).resolve_settings(overrides)
    return f"{ceil(gigabytes_per_cpu * (settings.cpus or 1) * 1024)}M"


def main() -> None:
    """Run the `qsubarray` executable."""
    run_and_exit(array_command)

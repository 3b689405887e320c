"""The options and argument parsing that every submitting command shares."""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import Any, NamedTuple, get_args

import click

from gridtui.cli.main import describe_unknown_option
from gridtui.cli.option_groups import GroupedHelpCommand, grouped_option
from gridtui.cli.setting_options import CommandHandler, add_setting_options
from gridtui.client.override_paths import resolve_override_paths
from gridtui.config.schema import SchedulerName
from gridtui.config.settings import SettingGroup, SettingOverrides, format_option_name
from gridtui.specs.base import JobSpec
from gridtui.specs.start_options import START_CONDITION_FIELDS

_start_option = functools.partial(grouped_option, group=SettingGroup.START)
_ENV_VALUE_PATTERN = re.compile(rb"(\0--env[\0=][^\0=]+=)[^\0]+")
_ARG_START_INDEX = 45
"""The index of `arg_start` among the fields of /proc/self/stat that follow the program's name."""
_SPEC_FIELD_NAMES = (
    *("name", "dir", "nodes", "scheduler", "local", *START_CONDITION_FIELDS),
    *("partition", "walltime", "group_size", "max_jobs", "max_running_jobs"),
)

dir_option = click.option("--dir", metavar="PATH", help="The working directory on the nodes.")
env_option = click.option(
    "--env",
    multiple=True,
    metavar="NAME[=VALUE]",
    help="Set a variable. NAME alone passes its current value, which suits secrets.",
)
batch_option = functools.partial(grouped_option, group=SettingGroup.BATCH)
_count_option = functools.partial(batch_option, type=click.IntRange(1, 1_000_000), metavar="N")


def _redact_env_arguments() -> None:
    """Remove the values of `--env` from this process's command line, which any user can read.

    This has an effect only on Linux. `sys.argv` is a copy, and does not change.
    """
    with contextlib.suppress(OSError):
        command_line = Path("/proc/self/cmdline").read_bytes()
        stat_fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        redacted = _ENV_VALUE_PATTERN.sub(rb"\1*", command_line)
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            memory.seek(int(stat_fields[_ARG_START_INDEX]))
            memory.write(redacted.ljust(len(command_line), b"\0"))


class JobOptions(NamedTuple):
    """The parsed values of the options that `add_job_options` adds to a command."""

    spec_fields: dict[str, Any]
    """The `JobSpec` fields that were given as options."""
    settings: SettingOverrides
    env: dict[str, str]
    detach: bool
    dry_run: bool
    prints_output: bool
    tags_output: bool

    def apply_to_spec(self, spec: JobSpec) -> JobSpec:
        """Return a copy of `spec` in which these options override the spec's own values."""
        return spec.apply_overrides(**self.spec_fields, settings=self.settings, env=self.env)


class TrailingArgsCommand(GroupedHelpCommand):
    """A command that passes the arguments after the first `--`, unparsed, as `command`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        try:
            remaining_args = super().parse_args(ctx, args[:separator_index])
        except click.NoSuchOption as error:
            if separator_index < len(args):
                raise
            message = describe_unknown_option(error)
            ctx.fail(f"{message} If it is the command's own, put -- before that.")
        ctx.params["command"] = tuple(args[separator_index + 1 :])
        return remaining_args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*filter(None, super().collect_usage_pieces(ctx)), "-- COMMAND..."]


def add_job_options(handler: CommandHandler) -> CommandHandler:
    """Add the options of a submitting command. The handler receives them as `options`."""

    @click.option("--name", metavar="NAME", help="The job's name, which also serves as its ID.")
    @dir_option
    @env_option
    @click.option("--nodes", metavar="a,b,n[1-4]", help="Run on these SSH nodes.")
    @click.option(
        "--scheduler", type=click.Choice(get_args(SchedulerName)), help="Use this batch scheduler."
    )
    @click.option("--local", is_flag=True, help="Run everything on this machine.")
    @batch_option("--partition", metavar="NAME", help="The scheduler's own queue.")
    @batch_option("--walltime", metavar="TIME", help="The time limit of each batch job.")
    @_count_option("--group-size", help="Concurrent subjobs per batch job.  [default: 1]")
    @_count_option("--max-jobs", help="Maximum batch jobs of a step.  [default: 100]")
    @_count_option("--max-running-jobs", help="Maximum running batch jobs.")
    @click.option("--detach", is_flag=True, help="Print the job's number, and do not wait.")
    @click.option(
        "--print", "prints_output", is_flag=True, help="Print each successful output, in order."
    )
    @click.option(
        "--tag",
        "tags_output",
        is_flag=True,
        help="As --print, with the subjob's name on each line.",
    )
    @click.option("--dry-run", is_flag=True, help="Show what would run, and submit nothing.")
    @_start_option("--at", metavar="TIME", help="Start at 02:00, '2027-03-01 02:00' or +90m.")
    @_start_option(
        "--depends-on", multiple=True, metavar="JOB", help="Start once JOB has succeeded."
    )
    @_start_option(
        "--depends-on-end", multiple=True, metavar="JOB", help="Start once JOB has ended."
    )
    @_start_option(
        "--wait-for-file",
        multiple=True,
        metavar="PATH",
        help="Start once PATH exists and has stopped changing.",
    )
    @_start_option("--hold", is_flag=True, help="Start once the job is released.")
    @_start_option(
        "--due", metavar="TIME", help="Notify if the job misses 06:00, or takes over 4h."
    )
    @add_setting_options
    @functools.wraps(handler)
    def collect_options(
        *,
        settings: SettingOverrides,
        env: tuple[str, ...],
        detach: bool,
        dry_run: bool,
        prints_output: bool,
        tags_output: bool,
        **values: Any,
    ) -> int | None:
        if detach and (prints_output or tags_output):
            raise click.UsageError("--print and --tag wait for the job, so remove --detach.")
        variables = parse_env_options(env)
        given = {name: values.pop(name) for name in _SPEC_FIELD_NAMES}
        fields = {name: value for name, value in given.items() if value not in (None, False, ())}
        if empty_names := [
            name
            for name, value in fields.items()
            if value == "" or (isinstance(value, tuple) and "" in value)
        ]:
            option = format_option_name(empty_names[0])
            raise click.UsageError(f"{option} must not be empty. Is a variable unset?")
        options = JobOptions(
            resolve_override_paths(fields),
            settings,
            env=variables,
            detach=detach,
            dry_run=dry_run,
            prints_output=prints_output or tags_output,
            tags_output=tags_output,
        )
        return handler(options=options, **values)

    return collect_options


def parse_env_options(texts: tuple[str, ...]) -> dict[str, str]:
    """Return the variables of the `--env` options, and hide their values from other users."""
    if texts:
        _redact_env_arguments()
    return dict(map(_parse_env_option, texts))


def _parse_env_option(text: str) -> tuple[str, str]:
    """Split `NAME=VALUE`, or take the value of a bare `NAME` from the environment."""
    name, equals, value = text.partition("=")
    if not name:
        raise click.UsageError("--env needs a name: give NAME=VALUE, or NAME.")
    if not equals and name not in os.environ:
        raise click.UsageError(f"--env {name}: it is not set. Export it, or give NAME=VALUE.")
    return name, value if equals else os.environ[name]

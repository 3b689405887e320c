"""Translates the `--th:` options and TUTHPC_ variables of TUT-HPCLIB4D's `qsubarray`."""

import os
import re
from collections.abc import Mapping

import click

from gridtui.cli.option_groups import GroupedHelpCommand
from gridtui.cli.output import print_message
from gridtui.formats.text import format_suggestion

_PREFIX = "--th:"
_DRY_RUN_OPTION = "--dry-run"
_OPTIONS_BY_LEGACY_NAME = {
    **dict.fromkeys(["p", "ppn"], "--cpus"),
    **dict.fromkeys(["g", "taskGroupSize"], "--group-size"),
    **dict.fromkeys(["m", "maxArraySize"], "--max-jobs"),
    **dict.fromkeys(["s", "maxSlotSize"], "--max-running-jobs"),
    **dict.fromkeys(["w", "walltime"], "--walltime"),
    **dict.fromkeys(["a", "after"], "--after"),
    **dict.fromkeys(["q", "queue"], "--queue-or-partition"),
    **dict.fromkeys(["pm", "pmem"], "--gigabytes-per-cpu"),
    **dict.fromkeys(["show", "dryrun"], _DRY_RUN_OPTION),
    "name": "--name",
    "mem": "--batch-memory",
    "logdir": "--log-dir",
}
_DEFAULT_VALUES_BY_OPTION = {
    **dict.fromkeys(["--cpus", "--group-size", "--max-running-jobs"], ("0",)),
    **dict.fromkeys(["--walltime", "--batch-memory", "--gigabytes-per-cpu"], ("0", "-1")),
    _DRY_RUN_OPTION: ("false",),
}
"""The values that mean "automatic" or "no request", and so undo an earlier option."""


class LegacyOptionsCommand(GroupedHelpCommand):
    """A command that translates the `--th:` options before its first argument to standard ones."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Translate the legacy options that precede the program, and then parse `args`."""
        options = (p for p in self.params if isinstance(p, click.Option) and not p.is_flag)
        options_with_value = {name for option in options for name in option.opts}
        args = [*_read_default_arguments(os.environ), *args]
        translated: list[list[str]] = []
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] != "--":
            argument = args[index]
            end = index + (2 if argument in options_with_value else 1)
            if not argument.startswith(_PREFIX):
                translated.append(args[index:end])
            elif translation := _translate_option(argument):
                option, value = translation
                translated = [words for words in translated if words[0] != option]
                if value not in _DEFAULT_VALUES_BY_OPTION.get(option, ()):
                    translated.append([option] if option == _DRY_RUN_OPTION else [option, value])
            index = end
        return super().parse_args(ctx, [*(*words for words in translated), *args[index:]])


def _read_default_arguments(environ: Mapping[str, str]) -> list[str]:
    """Return the options that the TUTHPC_ variables of `environ` stand for."""
    text = environ.get("TUTHPC_DEFAULT_ARGS", "").strip(", ")
    arguments = re.split(r"[,\s]+(?=--)", text) if text else []
    if arguments and not arguments[0].startswith("--"):
        raise click.UsageError("TUTHPC_DEFAULT_ARGS must be options, as in --th:g=4,--th:m=100.")
    for directive in filter(None, map(str.strip, environ.get("TUTHPC_QSUB_ARGS", "").split("\n"))):
        if not directive.startswith("-"):
            raise click.UsageError(
                "TUTHPC_QSUB_ARGS must be the scheduler's options, as in -A lab."
            )
        arguments.append(f"--directives={directive}")
    if script := environ.get("TUTHPC_STARTUP_SCRIPT", "").strip():
        arguments.append(f"--setup={script}")
    return arguments


def _translate_option(argument: str) -> tuple[str, str] | None:
    """Return the standard option and value for `--th:NAME=VALUE`, or warn of an unknown name."""
    name, equals, value = argument.removeprefix(_PREFIX).partition("=")
    if not (option := _OPTIONS_BY_LEGACY_NAME.get(name)):
        print_message(
            f"{argument} has no effect.{format_suggestion(name, _OPTIONS_BY_LEGACY_NAME)}"
        )
        return None
    if option == _DRY_RUN_OPTION and not equals:
        return option, "true"
    if not value:
        raise click.UsageError(f"{argument} needs a value, as in {_PREFIX}{name}=VALUE.")
    if option == _DRY_RUN_OPTION:
        try:
            return option, str(click.BOOL(value)).lower()
        except click.BadParameter:
            raise click.UsageError(f"{argument} must be true or false.") from None
    is_hours = option == "--walltime" and value != "0" and value.replace(".", "", 1).isdigit()
    return option, f"{value}h" if is_hours else value

"""The `gridtui` command. Each subcommand's module is imported only when it is used."""

import gc
import importlib
import os
import signal
import sys

import click

from gridtui.cli.output import configure_output_streams
from gridtui.errors import ExitCode, GridtuiError, shorten_message
from gridtui.formats.text import escape_unprintable, format_suggestion
from gridtui.runner.shared.node_info import restore_locale_variable
from gridtui.version import __version__
lazy from gridtui.cli.console import console_command

# The sections of --help, and the module of each command. It defines the function `<name>_command`.
_COMMAND_SECTIONS = {
    "Console and files": {"console": "console", "demo": "console", "check": "check"},
    "Submit a job": {
        "run": "submit",
        "each": "each",
        "sweep": "sweep",
        "split": "split",
        "array": "array",
        "grid": "submit",
        "flow": "flow",
        "submit": "submit",
        "schedule": "schedule",
    },
    "Inspect jobs": {
        **dict.fromkeys(["status", "why", "report", "events"], "status"),
        "logs": "logs",
        "results": "results",
        "stats": "stats",
        "wait": "wait",
    },
    "Control jobs": {
        **dict.fromkeys(["cancel", "hold", "release", "priority"], "operations"),
        **dict.fromkeys(["signal", "suspend", "resume", "shell"], "control"),
    },
    "Repair jobs": dict.fromkeys(
        ["rerun", "accept", "move", "give-up", "note", "forget"], "operations"
    ),
    "Nodes, configuration and engine": {"nodes": "nodes", "config": "config", "engine": "engine"},
}
_COMMAND_MODULES = {
    name: module for section in _COMMAND_SECTIONS.values() for name, module in section.items()
}


class _LazyCommandGroup(click.Group):
    """A command group that imports each subcommand on demand, and opens a file in the console."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMAND_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_MODULES:
            return None
        module = importlib.import_module(f"gridtui.cli.{_COMMAND_MODULES[cmd_name]}")
        command: click.Command = getattr(module, cmd_name.replace("-", "_") + "_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, _COMMAND_MODULES))
        for title, names in _COMMAND_SECTIONS.items():
            rows = [
                (name.ljust(name_width), command.get_short_help_str(formatter.width))
                for name in names
                if (command := self.get_command(ctx, name))
            ]
            with formatter.section(title):
                formatter.write_dl(rows)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Resolve `help COMMAND` to `COMMAND --help`, and a file name to `console FILE`."""
        name = args[0]
        if name == "help" and not os.path.isfile(name):
            if not args[1:]:
                click.echo(ctx.get_help())
                ctx.exit()
            return self.resolve_command(ctx, [*args[1:], "--help"])
        if name not in _COMMAND_MODULES and not name.startswith("-") and not ctx.resilient_parsing:
            if not (os.path.isfile(name) or "." in name or "/" in name):
                suggestion = format_suggestion(name, _COMMAND_MODULES)
                ctx.fail(f'There is no command or file "{name}".{suggestion}')
            args = ["console", *args]
        return super().resolve_command(ctx, args)


@click.group(
    cls=_LazyCommandGroup,
    invoke_without_command=True,
    subcommand_metavar="[FILE | COMMAND [ARGS]...]",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="gridtui")
@click.pass_context
def gridtui_command(context: click.Context) -> None:
    """Run jobs on SSH nodes and batch schedulers, and watch them live.

    With no command it opens the console, on FILE if one is given. An ID is a job's number or name,
    "last", or a subjob such as 7.DATA0001. Each command has its own --help.

    \b
    Examples:
      gridtui demo
      gridtui each --nodes 'node[1-4]' logs/*.log -- gzip
      gridtui grid sales.placement -- ./total.sh
    """
    if context.invoked_subcommand is None:
        context.exit(context.invoke(console_command))


def run_and_exit(command: click.Command) -> None:
    """Run `command` and exit with its result. Report user and I/O errors without a traceback."""
    configure_output_streams()
    restore_locale_variable()
    # Most commands exit before a garbage collection could free anything.
    gc.set_threshold(100_000)
    try:
        sys.exit(command.main(standalone_mode=False) or 0)
    except GridtuiError as error:
        click.echo(escape_unprintable(str(error)), err=True)
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _reword_click_error(error).show()
        sys.exit(error.exit_code)
    except OSError as error:
        message = f"{error.filename or 'Writing failed'}: {error.strerror}."
        click.echo(escape_unprintable(message), err=True)
        # A normal exit would flush the stream again, and print a second error.
        os._exit(ExitCode.FAILED)
    except click.Abort:
        sys.exit(128 + signal.SIGINT)
    finally:
        gc.freeze()


def describe_unknown_option(error: click.NoSuchOption) -> str:
    params = error.ctx.command.get_params(error.ctx) if error.ctx else []
    names = (name for param in params for name in param.opts if name.startswith("--"))
    return error.message + format_suggestion(error.option_name, names)


def _reword_click_error(error: click.ClickException) -> click.ClickException:
    """Return `error` with gridtui's suggestion in place of click's, and of a readable length."""
    if isinstance(error, click.NoSuchOption):
        return click.UsageError(shorten_message(describe_unknown_option(error)), error.ctx)
    if isinstance(error, click.NoSuchCommand) and error.ctx:
        group = error.ctx.command
        names = group.list_commands(error.ctx) if isinstance(group, click.Group) else []
        message = error.message + format_suggestion(error.command_name, names)
        return click.UsageError(shorten_message(message), error.ctx)
    message = error.format_message()
    if isinstance(error, click.UsageError) and shorten_message(message) != message:
        return click.UsageError(shorten_message(message), error.ctx)
    return error


def main() -> None:
    """Run the `gridtui` executable."""
    run_and_exit(gridtui_command)

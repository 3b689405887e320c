"""The `config` commands, which show, create and edit the user's configuration."""

import click
lazy import tomli_w

from gridtui.cli.output import json_option, print_json, print_message, print_table
from gridtui.config.loader import load_settings_resolver
from gridtui.config.value_types import format_setting_value
from gridtui.errors import InvalidInputError
from gridtui.state_directory import StateDirectory
lazy from gridtui.cli.console import console_command

_CONFIG_HEADER = """\
# gridtui's configuration. "gridtui config show" lists every setting with its value.
# Saved changes take effect immediately. To run jobs on SSH nodes, write:
#
#   [queues.main]
#   nodes = ["node[01-04]"]
#
#   [nodes."node[01-04]"]
#   slots = 8
#
# and put queue = "main" under [defaults] below. Until then they run on this machine.

"""


@click.group("config")
def config_command() -> None:
    """Show, create or edit the configuration.

    \b
    Example:
      gridtui config show --queue main
    """


@config_command.command("show")
@json_option
@click.option("--queue", metavar="NAME", help="Show the values for a job on this queue.")
def show_command(as_json: bool, queue: str | None) -> None:
    """List each setting's value, and its source.

    \b
    Example:
      gridtui config show --json
    """
    resolver = load_settings_resolver(StateDirectory.from_environ())
    settings = resolver.explain_settings({"queue": queue} if queue else {})
    if as_json:
        print_json(
            {name: {"value": value, "source": source} for name, (value, source) in settings.items()}
        )
    else:
        rows = (
            (name, format_setting_value(value), source)
            for name, (value, source) in settings.items()
        )
        print_table(["SETTING", "VALUE", "SOURCE"], rows)


@config_command.command("init")
def init_command() -> None:
    """Write an initial configuration file.

    \b
    Example:
      gridtui config init
    """
    path = StateDirectory.from_environ().user_config_path
    # Values here would override the site's, so the tables start empty.
    tables = tomli_w.dumps({"defaults": {}, "resources": {}, "console": {}})
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x") as file:
            file.write(_CONFIG_HEADER + tables)
    except FileExistsError:
        raise InvalidInputError(f'{path} already exists. "gridtui config edit" opens it.') from None
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be written: {error.strerror}.") from None
    print_message(f'Wrote {path}. "gridtui config edit" opens it.')


@config_command.command("edit")
@click.pass_context
def edit_command(context: click.Context) -> None:
    """Open the configuration in the editor. It is validated as you type.

    \b
    Example:
      gridtui config edit
    """
    path = StateDirectory.from_environ().user_config_path
    if not path.exists():
        context.invoke(init_command)
    context.exit(context.invoke(console_command, file=str(path)))

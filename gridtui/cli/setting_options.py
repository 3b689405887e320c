"""Generates a command-line option for each job setting from the setting's definition."""

import functools
from collections.abc import Callable
from typing import Any

import click

from gridtui.cli.option_groups import grouped_option
from gridtui.client.override_paths import resolve_override_paths
from gridtui.config.settings import (
    DEFAULT_SETTINGS,
    SETTING_DEFINITIONS,
    format_option_name,
)
from gridtui.config.value_types import BOOLEAN_TYPE, format_setting_value

type CommandHandler = Callable[..., int | None]


def add_setting_options(handler: CommandHandler) -> CommandHandler:
    """Add an option for each setting. The handler receives the given values as `settings`."""

    @functools.wraps(handler)
    def collect_settings(**values: Any) -> int | None:
        settings = {
            name: _parse_setting(name, text)
            for name in SETTING_DEFINITIONS
            if (text := values.pop(name)) not in (None, ())
        }
        return handler(settings=settings, **values)

    for name in reversed(SETTING_DEFINITIONS):
        _build_option(name)(collect_settings)
    return collect_settings


def _build_option(name: str) -> Callable[[CommandHandler], CommandHandler]:
    """Return the decorator that adds the option for the setting `name`."""
    definition = SETTING_DEFINITIONS[name]
    value_type = definition.value_type
    default = getattr(DEFAULT_SETTINGS, name)
    notes = []
    if default or (default == 0 and value_type is not BOOLEAN_TYPE):
        notes.append(f"default: {default}")
    if definition.environment_variable:
        notes.append(f"${definition.environment_variable}")
    text = f"{definition.help_text}  [{'; '.join(notes)}]" if notes else definition.help_text
    option = format_option_name(name)
    if value_type is BOOLEAN_TYPE:
        flags = f"{option}/--no-{option.removeprefix('--')}"
        return grouped_option(flags, group=definition.group, default=None, help=text)
    if value_type.is_list:
        text += " May be repeated."
    return grouped_option(
        option,
        group=definition.group,
        metavar=value_type.metavar,
        multiple=value_type.is_list,
        help=text,
    )


def _parse_setting(name: str, text: object) -> object:
    """Parse an option's value, or raise UsageError. `send` paths are anchored at the cwd."""
    try:
        value = SETTING_DEFINITIONS[name].value_type.parse(text)
    except ValueError as error:
        raise click.UsageError(
            f"{format_option_name(name)} {format_setting_value(text)} {error}."
        ) from None
    return resolve_override_paths({name: value})[name]

"""Resolves each setting from the job, the environment, the configuration files or its default."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

from gridtui.config.schema import Config
from gridtui.config.settings import (
    DEFAULT_SETTINGS,
    SETTING_DEFINITIONS,
    SettingOverrides,
    Settings,
)
from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_suggestion

type PrecedenceLevel = tuple[str, SettingOverrides]
"""The description of a source of settings, and the values that it sets."""


class ResolvedSetting(NamedTuple):
    """A setting's effective value and its source. The fields are keys of `config show --json`."""

    value: object
    source: str


class SettingsResolver:
    """Combines a job's own settings with the environment and the configuration, by precedence.

    In each method, `overrides` are the values that the job or step sets. The methods raise
    InvalidInputError if the queue does not exist, or if an environment variable is invalid.
    """

    def __init__(self, config: Config, environ: Mapping[str, str], user_name: str) -> None:
        self.config = config
        self._environ = environ
        self._user_name = user_name

    def resolve_settings(self, overrides: SettingOverrides) -> Settings:
        """Return the effective value of every setting."""
        effective: dict[str, Any] = {}
        for _, values in reversed(self._get_levels(overrides)):
            effective |= values
        return Settings(**effective)

    def explain_settings(self, overrides: SettingOverrides) -> dict[str, ResolvedSetting]:
        """Return the effective value and the source of every setting, by name."""
        resolved = {
            name: ResolvedSetting(getattr(DEFAULT_SETTINGS, name), "default")
            for name in SETTING_DEFINITIONS
        }
        for source, values in reversed(self._get_levels(overrides)):
            resolved |= {name: ResolvedSetting(value, source) for name, value in values.items()}
        return resolved

    def has_explicit_queue(self, overrides: SettingOverrides) -> bool:
        """Return whether any source other than the built-in default sets `queue`."""
        return any("queue" in values for _, values in self._get_levels(overrides))

    def _get_levels(self, overrides: SettingOverrides) -> list[PrecedenceLevel]:
        """Return all levels, highest precedence first. The queue selects two, so it comes first."""
        upper_levels = [("command line", overrides), *self._environment_levels]
        levels = upper_levels + self._get_file_levels(queue="")
        queues = (str(values["queue"]) for _, values in levels if "queue" in values)
        queue = next(queues, DEFAULT_SETTINGS.queue)
        if queue not in self.config.queues:
            raise InvalidInputError(
                f'There is no queue "{queue}".{format_suggestion(queue, self.config.queues)} '
                f"Queues are defined in {self.config.user_file.path}."
            )
        return upper_levels + self._get_file_levels(queue)

    def _get_file_levels(self, queue: str) -> list[PrecedenceLevel]:
        """Return the configuration files' levels for `queue`, highest precedence first."""
        user = self.config.user_file
        site = self.config.site_file
        return [
            (f"user configuration [queues.{queue}]", user.queue_settings.get(queue, {})),
            (f"user configuration [users.{self._user_name}]", user.users.get(self._user_name, {})),
            ("user configuration [defaults]", user.defaults),
            (f"site configuration [users.{self._user_name}]", site.users.get(self._user_name, {})),
            (f"site configuration [queues.{queue}]", site.queue_settings.get(queue, {})),
            ("site configuration [defaults]", site.defaults),
        ]

    @cached_property
    def _environment_levels(self) -> list[PrecedenceLevel]:
        """A level for each setting that an environment variable sets."""
        levels = []
        for name, definition in SETTING_DEFINITIONS.items():
            variable = definition.environment_variable
            if text := self._environ.get(variable):
                try:
                    value = definition.value_type.parse(text)
                except ValueError as error:
                    message = f"{variable}={text} in the environment {error}."
                    raise InvalidInputError(message) from None
                levels.append((f"environment {variable}", {name: value}))
        return levels

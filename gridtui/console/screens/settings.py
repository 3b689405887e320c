"""The settings screen: each setting's value for a new job, and the source of that value."""

import time
from typing import ClassVar, NamedTuple

from textual.binding import BindingType

from gridtui.config.loader import load_settings_resolver
from gridtui.config.precedence import ResolvedSetting
from gridtui.config.settings import DEFAULT_SETTINGS, SETTING_DEFINITIONS, format_option_name
from gridtui.config.value_types import format_setting_value
from gridtui.console.navigation import EditFile
from gridtui.console.screens.base import TableScreen, build_screen_bindings
from gridtui.console.state.workers import BackgroundFetcher, show_notification
from gridtui.console.text.formatting import StyledLine, join_parts, make_line
from gridtui.console.widgets.table import Column, Table
from gridtui.errors import GridtuiError
from gridtui.state_directory import StateDirectory

_RELOAD_INTERVAL_SECONDS = 2


class _QueueSettings(NamedTuple):
    """The resolved settings of one queue, by name, and the names of all queues."""

    settings: dict[str, ResolvedSetting]
    queue_names: list[str]


def _load_queue_settings(state_directory: StateDirectory, queue_name: str | None) -> _QueueSettings:
    """Resolve the settings of `queue_name`, or of the default queue if it is not configured."""
    resolver = load_settings_resolver(state_directory)
    queue_names = list(resolver.config.queues)
    if queue_name not in queue_names:
        return _QueueSettings(resolver.explain_settings({}), queue_names)
    settings = resolver.explain_settings({"queue": queue_name})
    settings["queue"] = ResolvedSetting(queue_name, "selected here")
    return _QueueSettings(settings, queue_names)


class SettingsScreen(TableScreen[str]):
    """A table of the settings that a new job would get in a queue, keyed by setting name."""

    HELP = """
    The settings of a job that is submitted to this queue now. The first source that defines a value
    takes precedence: the job itself, the environment, your configuration, the site configuration,
    and then the default. A job's settings do not change after it is submitted.
    """
    DEFAULT_CSS = (
        "SettingsScreen.-short TextPanel#about, SettingsScreen.-tall TextPanel#about { height: 4; }"
    )
    BINDINGS: ClassVar[list[BindingType]] = build_screen_bindings(
        "filter next-queue configure theme sort back", "reverse"
    )
    FILTER_PLACEHOLDER = "time   configuration   !default"

    def __init__(self) -> None:
        columns: list[Column[str]] = [
            Column(
                "SETTING", lambda name: make_line(name, "" if self._is_default(name) else "bold")
            ),
            Column("VALUE", self._format_value, max_width=28),
            Column("SOURCE", self._format_source, min_width=26),
        ]
        super().__init__(Table("Settings", "settings", columns))
        self._settings: dict[str, ResolvedSetting] = {}
        self._queue_names: list[str] = []
        self._selected_queue: str | None = None
        self._error_message = ""
        self._settings_fetcher = BackgroundFetcher(self, self._handle_settings, self._handle_error)

    def on_mount(self) -> None:
        self.set_interval(_RELOAD_INTERVAL_SECONDS, self.schedule_sync)

    def update_panels(self) -> None:
        state_directory = self.engine_state.client.state_directory
        queue_name = self._selected_queue
        self._settings_fetcher.fetch_if_changed(
            (queue_name, int(time.monotonic())),
            lambda: _load_queue_settings(state_directory, queue_name),
        )
        self.show_rows(list(self._settings), self._error_message)

    def _handle_settings(self, result: _QueueSettings) -> None:
        self._settings, self._queue_names = result
        current_queue = self._settings["queue"].value
        self.table.header_note = join_parts(
            make_line(name, "primary bold" if name == current_queue else "muted")
            for name in self._queue_names
        )
        self.schedule_sync()

    def _handle_error(self, error: GridtuiError) -> None:
        self._settings = {}
        self._queue_names = []
        self._error_message = str(error)
        self.show_rows([], str(error))
        self.table.redraw()

    def _is_default(self, name: str) -> bool:
        return self._settings[name].source == "default"

    def _format_value(self, name: str) -> StyledLine:
        value = self._settings[name].value
        default_style = "muted" if value in (None, ()) else ""
        style_name = default_style if self._is_default(name) else "success bold"
        return make_line(format_setting_value(value), style_name)

    def _format_source(self, name: str) -> StyledLine:
        source = self._settings[name].source
        label = source if self.has_class("-wide") else source.replace(" configuration", "")
        return make_line(label, "muted" if self._is_default(name) else "secondary")

    def get_search_text(self, key: str) -> str:
        value, source = self._settings[key]
        return f"{key} {format_setting_value(value)} {source}"

    def describe_row(self, key: str, width: int) -> tuple[str, list[StyledLine]]:
        definition = SETTING_DEFINITIONS[key]
        default = format_setting_value(getattr(DEFAULT_SETTINGS, key))
        usage = [format_option_name(key), definition.environment_variable, f"default {default}"]
        usage_line = make_line("   ".join(filter(None, usage)), "muted")
        title = f"{key} = {format_setting_value(self._settings[key].value)}"
        return title, [make_line(definition.help_text), usage_line]

    def action_next_queue(self) -> None:
        """Show the settings of the next queue."""
        if queue_names := self._queue_names:
            index = queue_names.index(str(self._settings["queue"].value))
            self._selected_queue = queue_names[(index + 1) % len(queue_names)]
            self.sync_widgets()

    def action_theme(self) -> None:
        """Switch to the next theme, without saving the choice."""
        names = sorted(self.app.available_themes)
        self.app.theme = names[(names.index(self.app.theme) + 1) % len(names)]
        self.app.clear_notifications()
        show_notification(self, f'To keep this, set theme = "{self.app.theme}" under [console].')

    def action_configure(self) -> None:
        """Open the user's configuration file in the editor."""
        self.post_message(EditFile(str(self.engine_state.client.state_directory.user_config_path)))

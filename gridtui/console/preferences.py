"""Applies the `[console]` configuration and the theme files, at start-up and on each change."""

from pathlib import Path

from textual.app import App
from textual.theme import BUILTIN_THEMES

from gridtui.config.loader import load_config
from gridtui.config.schema import ConsoleConfig
from gridtui.config.watching import watch_files
from gridtui.console import themes
from gridtui.console.preference_validation import find_keymap_errors
from gridtui.console.state.engine_state import EngineStateCache
from gridtui.console.state.workers import show_notification
from gridtui.errors import GridtuiError
from gridtui.formats.text import format_suggestion

_DEFAULT_THEME_NAME = "dark"


class PreferencesManager:
    """Loads the user's theme, key map and refresh rate, and applies them to the app."""

    def __init__(
        self, app: App[None], engine_state: EngineStateCache, *, use_ansi_theme: bool
    ) -> None:
        """Create a manager. `use_ansi_theme` replaces any theme that needs over 16 colours."""
        self.config = ConsoleConfig()
        self._app = app
        self._engine_state = engine_state
        self._use_ansi_theme = use_ansi_theme
        self._state_directory = engine_state.client.state_directory
        self._theme_directory = self._state_directory.user_config_path.parent / "themes"
        self._applied_theme_name = ""

    def load_config(self) -> None:
        """Apply the files. An invalid file is reported, and its previous values stay in effect."""
        error_messages = []
        try:
            self.config = load_config(self._state_directory).console
        except GridtuiError as error:
            error_messages.append(str(error))
        error_messages += self._load_themes()
        error_messages += [message for _, message in find_keymap_errors(self.config.keys)]
        self._app.set_keymap(self.config.keys)
        self._engine_state.set_update_interval(1 / self.config.refresh_rate)
        for message in error_messages:
            self._app.call_later(show_notification, self._app, message, is_error=True)

    def _load_themes(self) -> list[str]:
        """Register the theme files, select the configured theme, and return any error messages."""
        app = self._app
        error_messages = []
        for name, path in themes.find_themes(self._theme_directory).items():
            try:
                app.register_theme(themes.read_theme(path))
            except GridtuiError as error:
                error_messages.append(str(error))
                is_fallback = name in (_DEFAULT_THEME_NAME, themes.ANSI_THEME_NAME)
                if is_fallback and name not in app.available_themes:
                    bundled_path = themes.BUNDLED_THEME_DIRECTORY / path.name
                    app.register_theme(themes.read_theme(bundled_path))
        known_names = app.available_themes.keys() - BUILTIN_THEMES
        theme_name = self.config.theme
        if theme_name not in known_names:
            suggestion = format_suggestion(theme_name, known_names)
            error_messages.append(f'There is no theme "{theme_name}".{suggestion}')
            theme_name = self._applied_theme_name or _DEFAULT_THEME_NAME
        if self._use_ansi_theme and not app.available_themes[theme_name].ansi:
            theme_name = themes.ANSI_THEME_NAME
        # A theme that was selected in the console stays until the configured name changes.
        if theme_name != self._applied_theme_name:
            self._applied_theme_name = app.theme = theme_name
        else:
            app.mutate_reactive(type(app).theme)
        for name in BUILTIN_THEMES:
            app.unregister_theme(name)
        return error_messages

    async def watch_config(self) -> None:
        """Reload the preferences whenever a configuration or theme file changes."""
        await watch_files(self._list_files, lambda: self._app.call_later(self.load_config))

    def _list_files(self) -> list[Path]:
        return [*self._state_directory.config_paths, *self._theme_directory.glob("*.toml")]

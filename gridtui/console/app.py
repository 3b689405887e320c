"""The console's app, which owns the shared context, routes input and switches screens."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, cast

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.theme import Theme

from gridtui.client.api import EngineClient
from gridtui.console import navigation
from gridtui.console.actions import build_bindings
from gridtui.console.context import ConsoleContext
from gridtui.console.login_prompts import LoginPromptController
from gridtui.console.preferences import PreferencesManager
from gridtui.console.screens.base import BaseScreen
from gridtui.console.state.engine_state import EngineStateCache
from gridtui.console.state.notifications import Notification
from gridtui.console.state.workers import show_notification
from gridtui.console.terminal.output import RedrawThrottle
from gridtui.console.textual_compat.app import CompatApp
from gridtui.console.textual_compat.input_sequencer import InputSequencer
from gridtui.console.themes import StyleTable, build_terminal_theme
from gridtui.console.widgets.notification_bar import NotificationBar
from gridtui.errors import GridtuiError, InvalidInputError

# Each screen is imported when it is first shown, which shortens the time to the first frame.
lazy from gridtui.console.dialogs.command_palette import CommandPaletteDialog
lazy from gridtui.console.dialogs.file_picker import FilePickerDialog
lazy from gridtui.console.dialogs.help import HelpScreen
lazy from gridtui.console.screens.editor.screen import EditorScreen
lazy from gridtui.console.screens.events import EventsScreen
lazy from gridtui.console.screens.flow.screen import FlowScreen
lazy from gridtui.console.screens.jobs.screen import JobsScreen
lazy from gridtui.console.screens.nodes import NodesScreen
lazy from gridtui.console.screens.pinned_output import PinnedOutputScreen
lazy from gridtui.console.screens.schedules import SchedulesScreen
lazy from gridtui.console.screens.settings import SettingsScreen
lazy from gridtui.console.screens.subjob import SubjobScreen
lazy from gridtui.console.screens.submit.screen import SubmitScreen
lazy from gridtui.console.screens.timing.stats_screen import StatsScreen
lazy from gridtui.console.screens.timing.timeline_screen import TimelineScreen
lazy from gridtui.console.subjob_shell import run_subjob_shell

_KEY_DISPLAY_NAMES = {"enter": "enter", "escape": "esc"}
_ALT_WORD_KEYS = "bdf"
"""The letters that form a shell's word-editing keys with alt."""
_USER_ACTION_EVENTS = (
    events.Key | events.MouseDown | events.MouseScrollUp | events.MouseScrollDown | events.Resize
)


class ConsoleApp(CompatApp):
    """The Textual app of `gridtui console`."""

    TITLE = "gridtui"
    MODES: ClassVar = {
        "queue": lambda: JobsScreen(),
        "panes": lambda: PinnedOutputScreen(),
        "nodes": lambda: NodesScreen(),
        "events": lambda: EventsScreen(),
        "schedules": lambda: SchedulesScreen(),
        "settings": lambda: SettingsScreen(),
    }
    BINDINGS: ClassVar[list[BindingType]] = build_bindings("", "help redraw", priority=False)

    def __init__(
        self,
        client: EngineClient,
        autostart_client: EngineClient,
        *,
        path: str | None = None,
        tip: str = "",
        tour: str = "",
        detect_colour_support: bool = False,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """Create the app.

        Args:
            client: A client that never starts the engine.
            autostart_client: A client that starts the engine if it is not running.
            path: A file to open in the editor at start-up.
            tip: A line of text to show below the top bar.
            tour: Text to show at the start of the help.
            detect_colour_support: Use the 16-colour theme if the terminal has under 256 colours.
            clock: Returns the current time, for timestamps and durations.
        """
        if not os.environ.get("NO_COLOR"):
            os.environ.pop("NO_COLOR", None)
        super().__init__(ansi_color="NO_COLOR" in os.environ or None)
        self.animation_level = "none"
        self.startup_error: GridtuiError | None = None
        """The error that closed the console before its first screen, if any."""
        self._tour = tour
        self._notified_screen: object = None
        """The screen, other than a dialog, on which the notifications are shown."""
        self._initial_path = path
        self._input_sequencer = InputSequencer(self)
        engine_state = EngineStateCache(self, client, autostart_client, clock)
        has_256_colours = self.console.color_system in ("256", "truecolor")
        use_ansi_theme = self.no_color or (detect_colour_support and not has_256_colours)
        preferences = PreferencesManager(self, engine_state, use_ansi_theme=use_ansi_theme)
        self.context = ConsoleContext(
            engine_state=engine_state,
            preferences=preferences,
            redraw_throttle=RedrawThrottle(self.get_sent_bytes),
            tip=tip,
        )
        preferences.load_config()
        self.stylesheet.set_variables(self.get_css_variables())
        self._initial_theme: Theme | None = self.current_theme

    def refresh_css(self, animate: bool = True) -> None:
        """Reapply the stylesheets, unless the theme is still the initial one."""
        # Setting the initial theme would parse every stylesheet five times before the first frame.
        if self.current_theme is not self._initial_theme:
            self._initial_theme = None
            super().refresh_css(animate)

    def delay_update(self, delay: float = 0.005) -> None:
        """Delay repaints after a screen change by 5 ms instead of Textual's 50 ms."""
        super().delay_update(delay)

    def on_resize(self) -> None:
        # The terminal may have truncated or moved its text, even if it is back at the same size.
        self.action_redraw()

    def watch_theme(self) -> None:
        self.context.style_table = StyleTable(self.current_theme)
        self.ansi_theme_dark = self.ansi_theme_light = build_terminal_theme(self.current_theme)

    async def on_mount(self) -> None:
        """Start watching the configuration, and open the initial file or the Jobs screen."""
        self.watch_theme()
        self.screen_change_signal.subscribe(self, self._handle_screen_change)
        self.mode_change_signal.subscribe(self, self._handle_screen_change)
        engine_state = self.context.engine_state
        login_prompts = LoginPromptController(self, engine_state)
        engine_state.changed_signal.subscribe(self, lambda _: login_prompts.update_dialog())
        self.run_worker(self.context.preferences.watch_config())
        if self._initial_path is None:
            engine_state.ensure_connected()
            await self.switch_mode("queue")
            return
        try:
            await self._open_editor(
                self._initial_path, lambda _: self.call_next(self.action_show_page, "queue")
            )
        except GridtuiError as error:
            self.startup_error = error
            self.exit()

    def notify(
        self,
        message: str,
        *,
        title: str = "",
        severity: str = "information",
        timeout: float | None = None,
        markup: bool = True,
    ) -> None:
        """Show `message` in the NotificationBar, from any thread. A toast would cover rows."""
        notification = Notification(f"{title}: {message}" if title else message, severity)
        timeout_seconds = timeout or self.NOTIFICATION_TIMEOUT
        if threading.current_thread() is threading.main_thread():
            self._add_notification(notification, timeout_seconds)
        else:
            self.call_later(self._add_notification, notification, timeout_seconds)

    def _add_notification(self, notification: Notification, timeout_seconds: float) -> None:
        self.context.notifications.add_item(notification)
        self._show_notifications()

        def remove_notification() -> None:
            self.context.notifications.remove_item(notification)
            self._show_notifications()

        self.set_timer(timeout_seconds, remove_notification)

    def clear_notifications(self) -> None:
        self.context.notifications.items.clear()
        self._show_notifications()

    def _handle_screen_change(self, _: object) -> None:
        """Remove the notifications that were seen on another screen. A dialog does not count."""
        if self.screen_stack and not self.screen.is_modal:
            if self.screen is not self._notified_screen:
                self._notified_screen = self.screen
                self.context.notifications.remove_seen_items()
            self._show_notifications()

    def _show_notifications(self) -> None:
        for screen in self.screen_stack:
            for bar in screen.query(NotificationBar):
                bar.update_height()
            if isinstance(screen, BaseScreen):
                screen.schedule_sync()

    def on_unmount(self) -> None:
        self.context.engine_state.close()

    async def on_event(self, event: events.Event) -> None:
        """Route terminal input in order, offering each event to the screen's `intercept_input`."""
        if isinstance(event, events.AppBlur):
            # Textual would unfocus the focused widget, and a paste would then be lost.
            return
        if isinstance(event, _USER_ACTION_EVENTS):
            self.context.redraw_throttle.start_grace_period()
        if isinstance(event, events.InputEvent | events.Paste) and not event.is_forwarded:
            if not await self._input_sequencer.admit_event(event):
                return
            if isinstance(event, events.Key | events.MouseDown):
                self.context.notifications.mark_all_seen()
            intercept_input = getattr(self.screen, "intercept_input", None)
            try:
                if intercept_input and await intercept_input(event):
                    return
            except InvalidInputError as error:
                show_notification(self, str(error), is_error=True)
                return
        await super().on_event(event)

    async def action_simulate_key(self, key: str) -> None:
        """Handle `key` now. Textual would queue it behind keys meant for the screen it opens."""
        await self.on_event(events.Key(key, None))

    def is_alt_sequence(self, character: str) -> bool:
        """Return whether alt with `character` is bound, or edits a word in the focused input."""
        if not self.screen_stack:
            return False
        screen, focused = self.screen, self.screen.focused
        is_typing = (isinstance(screen, BaseScreen) and screen.is_prompt_open) or bool(
            focused and not screen.is_modal and focused.check_consume_key(character, character)
        )
        is_word_key = is_typing and character in _ALT_WORD_KEYS
        return is_word_key or f"alt+{character}" in screen.active_bindings

    def get_key_display(self, binding: Binding) -> str:
        """Return the text that represents the key of `binding` in the key bar and the help."""
        return _KEY_DISPLAY_NAMES.get(binding.key) or super().get_key_display(binding)

    def post_message(self, message: Message) -> bool:
        """Queue `message`. A NavigationRequest goes ahead of the keys meant for its destination."""
        if isinstance(message, navigation.NavigationRequest):
            self.call_next(self._handle_navigation, message)
            return True
        return super().post_message(message)

    async def _handle_navigation(self, request: navigation.NavigationRequest) -> None:
        """Open the screen that `request` names."""
        match request:
            case navigation.ShowPage(name):
                await self.action_show_page(name)
            case navigation.ShowJob(job_id, open_flow_tree):
                await self._show_job(job_id)
                if open_flow_tree:
                    await self.action_flow(job_id)
            case navigation.ShowSubjob(subjob_id, attempt_number):
                await self.push_screen(SubjobScreen(subjob_id, attempt_number))
            case navigation.ShowTimings(job_id, screen_name, replaces_screen):
                screen = (
                    TimelineScreen(job_id) if screen_name == "timeline" else StatsScreen(job_id)
                )
                await (self.switch_screen(screen) if replaces_screen else self.push_screen(screen))
            case navigation.OpenShell(subjob_id, attempt_number):
                client = self.context.engine_state.client
                await run_subjob_shell(self, client, subjob_id, attempt_number)
            case navigation.ShowFlow(job_id):
                await self.action_flow(job_id)
            case navigation.ShowSubmitForm(path):
                await self.action_new_job(path)
            case navigation.EditFile(path):
                await self.edit_file(path)

    async def action_show_page(self, page: str) -> None:
        """Switch to `page`. If it is the current page, close the screens that are open on it."""
        self.action_redraw()
        if page == self.current_mode:
            await self._pop_all_screens()
        else:
            await self.switch_mode(page)

    async def _pop_all_screens(self) -> None:
        while len(self.screen_stack) > 1:
            await self.pop_screen()

    async def _show_job(self, job_id: int) -> None:
        await self._pop_all_screens()
        await self.switch_mode("queue")
        await self._pop_all_screens()
        cast(JobsScreen, self.screen).select_job(job_id)

    async def edit_file(self, path: str | None) -> None:
        """Open `path` in the editor, or show why it cannot be read. Do nothing if it is None."""
        try:
            if path:
                await self._open_editor(path, None)
        except GridtuiError as error:
            show_notification(self, str(error), is_error=True)

    async def _open_editor(self, path: str, on_close: Callable[[Any], Any] | None) -> None:
        encoding = self.context.preferences.config.encoding
        await self.push_screen(EditorScreen(Path(path), encoding=encoding), on_close)

    async def action_pick_file(self) -> None:
        await self.push_screen(FilePickerDialog(), self.edit_file)

    async def action_new_job(self, path: str = "") -> None:
        await self.push_screen(SubmitScreen(path))

    async def action_flow(self, job_id: int | None = None) -> None:
        await self.push_screen(FlowScreen(self.context.engine_state.autostart_client, job_id))

    def action_start_engine(self) -> None:
        self.context.engine_state.start_engine()

    async def action_command_palette(self) -> None:  # type: ignore[override]
        if not self.screen.is_modal:
            palette = CommandPaletteDialog(self.screen)
            await self.push_screen(palette, lambda run_command: run_command and run_command())

    async def action_help(self) -> None:
        if not self.screen.is_modal:
            await self.push_screen(HelpScreen(self.screen, self._tour))

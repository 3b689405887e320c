"""Shows the engine's SSH login prompts to the user, and sends the answers back."""

import asyncio
from functools import partial

from textual.app import App

from gridtui.console.state.engine_state import EngineStateCache
from gridtui.console.state.workers import run_blocking, show_notification
from gridtui.errors import GridtuiError
from gridtui.protocol.responses import LoginPrompt
lazy from gridtui.console.dialogs.login import LoginDialog


class LoginPromptController:
    """Opens a dialog for each pending login prompt, one at a time, above the current screen."""

    def __init__(self, app: App[None], engine_state: EngineStateCache) -> None:
        self._app = app
        self._engine_state = engine_state
        self._dialog: LoginDialog | None = None
        self._answered_ids: set[int] = set()
        self._send_lock = asyncio.Lock()
        """Makes answers reach the engine in order, as its waiters acquire it in order."""

    def update_dialog(self) -> None:
        """Open a dialog for the first unanswered prompt, or close one whose prompt has ended."""
        prompts = self._engine_state.login_prompts
        self._answered_ids &= {prompt.id for prompt in prompts}
        unanswered = [prompt for prompt in prompts if prompt.id not in self._answered_ids]
        # Navigating to a new job pops every screen, without an answer.
        if self._dialog not in self._app.screen_stack:
            self._dialog = None
        if self._dialog:
            # Another console has answered the prompt, or the login has timed out.
            if self._dialog.prompt not in unanswered and self._dialog.is_active:
                self._dialog.dismiss(None)
        elif unanswered:
            self._dialog = LoginDialog(unanswered[0])
            self._app.push_screen(self._dialog, partial(self._handle_answer, unanswered[0]))

    def _handle_answer(self, prompt: LoginPrompt, answer: str | None) -> None:
        if prompt in self._engine_state.login_prompts:
            self._answered_ids.add(prompt.id)
            self._app.run_worker(self._send_answer(prompt.id, answer))
        self._app.call_later(self.update_dialog)

    async def _send_answer(self, prompt_id: int, answer: str | None) -> None:
        client = self._engine_state.client
        try:
            async with self._send_lock:
                await run_blocking(lambda: client.answer_prompt(prompt_id, answer))
        except GridtuiError as error:
            show_notification(self._app, str(error), is_error=True)

"""Relays SSH login prompts to clients. Answers are passed to the login, and never kept."""

import asyncio
from collections.abc import Callable
from itertools import count

from gridtui.protocol.responses import LoginPrompt
from gridtui.transports.base import AuthenticationPrompt


class LoginPromptBroker:
    """Holds the pending login prompts until a client answers them or the last client leaves."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._prompt_ids = count(1)
        self._pending: dict[int, tuple[LoginPrompt, asyncio.Future[str | None]]] = {}
        self._client_count = 0

    @property
    def has_interactive_client(self) -> bool:
        return self._client_count > 0

    @property
    def pending_prompts(self) -> list[LoginPrompt]:
        return [prompt for prompt, _ in self._pending.values()]

    def register_client(self) -> None:
        self._client_count += 1

    def unregister_client(self) -> None:
        """Remove a client. If it was the last, decline all pending prompts."""
        self._client_count -= 1
        if not self.has_interactive_client:
            for prompt_id in list(self._pending):
                self.resolve_prompt(prompt_id, None)

    async def prompt_user(self, node_name: str, request: AuthenticationPrompt) -> str | None:
        """Return a user's answer to `request`, or None if it is declined or nobody can answer."""
        if not self.has_interactive_client:
            return None
        prompt = LoginPrompt(
            next(self._prompt_ids), node_name, request.text, is_secret=request.is_secret
        )
        answer: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._pending[prompt.id] = prompt, answer
        self._on_change()
        try:
            return await answer
        finally:
            del self._pending[prompt.id]
            self._on_change()

    def resolve_prompt(self, prompt_id: int, text: str | None) -> bool:
        """Answer a prompt with `text`. Return False if it is no longer pending."""
        if prompt_id not in self._pending or self._pending[prompt_id][1].done():
            return False
        self._pending[prompt_id][1].set_result(text)
        return True

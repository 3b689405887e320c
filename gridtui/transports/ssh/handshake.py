"""Concurrency limits, timeouts and retries for SSH logins."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from weakref import WeakKeyDictionary

from gridtui.transports import failures
from gridtui.transports.base import (
    AuthenticationPrompt,
    PromptHandler,
    TransportError,
    TransportErrorKind,
)
from gridtui.transports.ssh.login_gate import PendingLogin, get_login_gate
from gridtui.transports.ssh.settings import SshSettings

MAX_CONCURRENT_HANDSHAKES = 32
PERMIT_TIMEOUT_SECONDS = 3.0
"""A handshake that lasts this long is only waiting for its peer, and releases its permit."""
LOGIN_TIMEOUT_SECONDS = 15.0
"""The time allowed in addition to the connect timeout."""
APPROVAL_TIMEOUT_SECONDS = 90.0
"""The time allowed after a prompt, since the login may need approval on a phone."""
RETRY_TIMEOUT_SECONDS = 15.0
INITIAL_RETRY_DELAY_SECONDS = 0.1
MAX_RETRY_DELAY_SECONDS = 2.0


_permits_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = (
    WeakKeyDictionary()
)


@asynccontextmanager
async def acquire_handshake_permit() -> AsyncIterator[Callable[[], None]]:
    """Hold one of MAX_CONCURRENT_HANDSHAKES permits, for at most PERMIT_TIMEOUT_SECONDS.

    Yields a function that releases the permit early. Leaving the block also releases it.
    """
    loop = asyncio.get_running_loop()
    permits = _permits_by_loop.setdefault(loop, asyncio.Semaphore(MAX_CONCURRENT_HANDSHAKES))
    await permits.acquire()
    with ExitStack() as release:
        release.callback(permits.release)
        release.callback(loop.call_later(PERMIT_TIMEOUT_SECONDS, release.close).cancel)
        yield release.close


class Handshake:
    """One login to a host, with its timeout, its retries and its prompts to the user."""

    _timeout: asyncio.Timeout
    _release_permit: Callable[[], None]
    _login: PendingLogin
    _has_waited_for_user: bool

    def __init__(self, settings: SshSettings, prompt_handler: PromptHandler | None) -> None:
        self.settings = settings
        self.target = settings.target
        self.can_prompt = prompt_handler is not None
        self._prompt_handler = prompt_handler
        self._gate = get_login_gate(self.target.ssh_config_path, settings.first_hop)

    async def run_with_retries[T](self, try_login: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `try_login`. Retry transient errors for RETRY_TIMEOUT_SECONDS."""
        delay_seconds = INITIAL_RETRY_DELAY_SECONDS
        deadline = None
        while True:
            try:
                return await self._run_with_timeout(try_login)
            except TransportError as error:
                # Connections that wait at a prompt count against the server's MaxStartups.
                if deadline is None or self._gate.has_prompting_connection:
                    deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
                # sshd's LoginGraceTime may have expired during a prompt.
                is_transient = error.kind is TransportErrorKind.BUSY or (
                    error.kind is TransportErrorKind.UNREACHABLE and self._has_waited_for_user
                )
                if not is_transient or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(random.uniform(0.5, 1.5) * delay_seconds)
            delay_seconds = min(delay_seconds * 2, MAX_RETRY_DELAY_SECONDS)

    async def _run_with_timeout[T](self, try_login: Callable[[], Awaitable[T]]) -> T:
        """Run `try_login` once admitted, under a handshake permit and the login timeout."""
        timeout_seconds = self.settings.connect_timeout_seconds + LOGIN_TIMEOUT_SECONDS
        self._has_waited_for_user = False
        self._login = PendingLogin(self.settings, self.can_prompt)
        async with (
            self._gate.admit_connection(self._login),
            acquire_handshake_permit() as self._release_permit,
        ):
            try:
                async with asyncio.timeout(timeout_seconds) as self._timeout:
                    return await try_login()
            except TimeoutError:
                raise failures.build_unreachable_error(self.target, "timed out") from None

    def record_credentials_sent(self) -> None:
        """Record that the current connection may have offered a key or a password."""
        self._login.has_sent_credentials = True

    def record_first_hop_passed(self) -> None:
        """Record that the first hop accepted the current connection, whatever happens later."""
        self._gate.record_first_hop_passed(self._login)

    @contextmanager
    def suspend_timeout(self) -> Iterator[None]:
        """Release the permit and disable the timeout while the block waits for the user."""
        self._has_waited_for_user = True
        self._release_permit()
        self._set_deadline(None)
        self._gate.record_prompt(self._login)
        try:
            yield
        finally:
            self._set_deadline(asyncio.get_running_loop().time() + APPROVAL_TIMEOUT_SECONDS)

    def _set_deadline(self, deadline: float | None) -> None:
        if not self._timeout.expired():
            self._timeout.reschedule(deadline)

    async def prompt_user(self, text: str, *, is_secret: bool) -> str | None:
        """Return the user's response to `text`, or None if the user declines or is absent."""
        if self._prompt_handler is None:
            return None
        text = failures.strip_control_characters(text).strip()
        with self.suspend_timeout():
            return await self._prompt_handler(AuthenticationPrompt(text, is_secret))

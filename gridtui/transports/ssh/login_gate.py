"""Admission control for the connections to one first hop: a jump host, or a node itself.

sshd 9.8 and later ban an address whose failed logins add up to over 15 s of penalties, and that
ban includes the user's own ssh. So connections start one at a time until one succeeds, an
authentication failure is shared with the connections that wait, and failures are spaced out.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import cache

from gridtui.transports import failures
from gridtui.transports.base import TransportError, TransportErrorKind
from gridtui.transports.ssh.settings import SshSettings

MAX_CONCURRENT_CONNECTIONS = 8
"""By default, sshd starts to drop new connections when ten are unauthenticated."""
STALL_TIMEOUT_SECONDS = 5.0
"""A connection that lasts this long may be waiting for a dead node, and is no longer counted."""

# These two are the defaults of `authfail` and `noauth` in sshd's PerSourcePenalties.
AUTHFAIL_PENALTY_SECONDS = 5.0
NOAUTH_PENALTY_SECONDS = 1.0
MAX_PENALTY_SECONDS = 9.0
"""No connection starts above this estimated penalty, so that its failure cannot reach 15 s."""


@dataclass(eq=False)
class PendingLogin:
    """A connection that a LoginGate has queued or admitted, with the progress of its login."""

    settings: SshSettings
    can_prompt: bool
    has_passed_first_hop: bool = False
    has_prompted_at_first_hop: bool = False
    has_sent_credentials: bool = False
    """Whether the first hop was offered a key or a password. Unknown counts as true."""
    is_stalled: bool = False
    shared_error: TransportError | None = None
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)


class LoginGate:
    """Decides when each connection to one first hop may start."""

    def __init__(self) -> None:
        self._waiting: list[PendingLogin] = []
        self._active: list[PendingLogin] = []
        self._capacity = 1
        self._penalty_expires_at = 0.0

    @property
    def has_prompting_connection(self) -> bool:
        return any(login.has_prompted_at_first_hop for login in self._active)

    @asynccontextmanager
    async def admit_connection(self, login: PendingLogin) -> AsyncIterator[None]:
        """Wait until `login` may start, and record the outcome of the block, which connects.

        Raises:
            TransportError: Meanwhile, the first hop rejected a login with the same credentials.
        """
        try:
            await self._wait_for_admission(login)
            loop = asyncio.get_running_loop()
            stall_timer = loop.call_later(STALL_TIMEOUT_SECONDS, self._record_stall, login)
            self._active.append(login)
            try:
                yield
            except Exception as error:
                self._record_failure(login, error)
                raise
            else:
                self.record_first_hop_passed(login)
            finally:
                stall_timer.cancel()
                self._active.remove(login)
        finally:
            if not self._waiting and not self._active:
                self._capacity = 1  # The credentials may expire before the next connection.
            self._wake_waiting()

    def record_first_hop_passed(self, login: PendingLogin) -> None:
        login.has_passed_first_hop = True
        if not login.has_prompted_at_first_hop:
            self._set_capacity(MAX_CONCURRENT_CONNECTIONS)

    def record_prompt(self, login: PendingLogin) -> None:
        """Stop counting `login`, which waits for the user.

        Prompts of the first hop come one at a time, since each that is unanswered adds a penalty.
        """
        login.is_stalled = True
        if not login.has_passed_first_hop:
            login.has_prompted_at_first_hop = True
            self._capacity = 1
        self._wake_waiting()

    async def _wait_for_admission(self, login: PendingLogin) -> None:
        self._waiting.append(login)
        try:
            while login.shared_error is None:
                delay_seconds = self._penalty_expires_at - MAX_PENALTY_SECONDS - time.monotonic()
                if delay_seconds <= 0 and self._has_capacity_for(login):
                    return
                login.wakeup.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay_seconds if delay_seconds > 0 else None):
                        await login.wakeup.wait()
            raise login.shared_error
        finally:
            self._waiting.remove(login)

    def _has_capacity_for(self, login: PendingLogin) -> bool:
        if sum(not other.is_stalled for other in self._active) >= self._capacity:
            return False
        return not any(
            other.has_prompted_at_first_hop and other.settings.shares_first_login(login.settings)
            for other in self._active
        )

    def _record_stall(self, login: PendingLogin) -> None:
        if not login.is_stalled:
            login.is_stalled = True
            self._set_capacity(self._capacity + 1)

    def _record_failure(self, login: PendingLogin, error: Exception) -> None:
        """Adjust the capacity and the penalty for `error`, which may be a switch of transport."""
        kind = error.kind if isinstance(error, TransportError) else None
        if login.has_passed_first_hop or kind is TransportErrorKind.BUSY:
            return
        if kind is TransportErrorKind.UNREACHABLE:
            # Dead nodes behind a jump host must not delay the others one by one.
            self._set_capacity(self._capacity + 1)
            return
        is_authfail = login.has_sent_credentials and kind is not TransportErrorKind.HOST_KEY
        penalty_seconds = AUTHFAIL_PENALTY_SECONDS if is_authfail else NOAUTH_PENALTY_SECONDS
        self._penalty_expires_at = max(self._penalty_expires_at, time.monotonic()) + penalty_seconds
        self._capacity = 1
        if isinstance(error, TransportError) and kind is not TransportErrorKind.SETUP:
            self._share_error(login, error)

    def _share_error(self, login: PendingLogin, error: TransportError) -> None:
        """Fail the waiting connections that would fail in the same way as `login`."""
        source = login.settings
        for other in self._waiting:
            may_succeed = error.needs_user_input and other.can_prompt and not login.can_prompt
            if other.settings.shares_first_login(source) and not may_succeed:
                target = other.settings.target
                other.shared_error = failures.retarget_error(error, source.target, target)

    def _set_capacity(self, capacity: int) -> None:
        self._capacity = min(capacity, MAX_CONCURRENT_CONNECTIONS)
        self._wake_waiting()

    def _wake_waiting(self) -> None:
        for login in self._waiting:
            login.wakeup.set()


@cache
def get_login_gate(ssh_config_path: str | None, first_hop: str) -> LoginGate:
    """Return the gate of `first_hop`, a name whose meaning depends on `ssh_config_path`."""
    return LoginGate()

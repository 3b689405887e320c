"""User authentication for paramiko connections, with the methods and keys that ssh would try."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from paramiko import AuthenticationException, BadAuthenticationType, Message, PKey, Transport

from gridtui.transports import failures
from gridtui.transports.base import LockedKeyError, OpenSshRequiredError, TransportError
from gridtui.transports.ssh.agent import AgentClient
from gridtui.transports.ssh.handshake import Handshake
from gridtui.transports.ssh.identities import (
    SIGNATURE_ALGORITHMS,
    KeyFile,
    check_key_supported,
    get_key_type,
)

type AuthenticationAttempt = Callable[[], list[str]]
"""Calls one of paramiko's `auth_*` methods, which return the methods that are still required."""

_key_loading_lock = threading.Lock()
"""Makes concurrent logins load a key only once, since validating an RSA key is slow."""


class LoopBridge:
    """Lets a connection's threads run coroutines in the asyncio task that waits for the login.

    Cancelling that task thus cancels a pending prompt, and a coroutine's exception ends the login.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._requests: asyncio.Queue[Callable[[], Awaitable[Any]] | Exception | None]
        self._requests = asyncio.Queue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._is_closed = False

    async def serve_calls(self) -> None:
        """Run the threads' calls until `stop_serving`, and raise the error passed to that."""
        try:
            while request := await self._requests.get():
                if isinstance(request, Exception):
                    raise request
                self._results.put(await request())
        finally:
            self._is_closed = True
            self._results.put(None)

    def call_on_loop[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()` on the event loop. Raise EOFError if the login has ended."""
        if not self._is_closed:
            self._loop.call_soon_threadsafe(self._requests.put_nowait, function)
            result: T = self._results.get()
            if not self._is_closed:
                return result
        raise EOFError

    def stop_serving(self, error: Exception | None = None) -> None:
        """Make `serve_calls` return, or raise `error`."""
        with suppress(RuntimeError):  # The event loop is closed.
            self._loop.call_soon_threadsafe(self._requests.put_nowait, error)


class _AgentKey(PKey):
    """A key whose signatures come from an ssh-agent."""

    def __init__(self, public_key: bytes, agent: AgentClient, bridge: LoopBridge) -> None:
        self._public_key = public_key
        self._agent = agent
        self._bridge = bridge

    def asbytes(self) -> bytes:
        return self._public_key

    def get_name(self) -> str:
        return get_key_type(self._public_key)

    def sign_ssh_data(self, data: bytes, algorithm: str | None = None) -> Message:
        sign = partial(self._agent.sign_data, self._public_key, data, algorithm or self.get_name())
        return Message(self._bridge.call_on_loop(sign))


class _SingleUsePassword(str):
    """An empty string that encodes to the password once, and then drops it.

    paramiko keeps the argument of `auth_password` for the life of the connection.
    """

    _passwords: list[str]

    def __new__(cls, password: str) -> Self:
        instance = super().__new__(cls)
        instance._passwords = [password]
        return instance

    def encode(self, encoding: str = "utf-8", errors: str = "strict") -> bytes:
        return self._passwords.pop().encode(encoding, errors)


class Authenticator:
    """The `auth_strategy` of a paramiko SSHClient. It runs in the connection's worker thread."""

    def __init__(
        self,
        handshake: Handshake,
        bridge: LoopBridge,
        agent: AgentClient,
        identities: Sequence[bytes | KeyFile],
    ) -> None:
        self._handshake = handshake
        self._settings = handshake.settings
        self._bridge = bridge
        self._agent = agent
        self._identities = identities
        self._user = self._settings["user"]
        self._account = f"{self._user}@{self._settings['hostname']}"
        self._max_prompt_count = int(self._settings["numberofpasswordprompts"])
        self._prompt_count = 0
        self._server_methods: Sequence[str] = []
        self._unsafe_key_paths: list[str] = []
        self.has_started = False

    def authenticate(self, transport: Transport) -> None:
        """Authenticate `transport`, or raise TransportError if no method succeeds."""
        self.has_started = True
        settings = self._settings
        # Each method yields one attempt at a time, as a partial success changes the server's list.
        methods = {"publickey": self._generate_key_attempts(transport)}
        if settings.is_enabled("gssapiauthentication"):
            methods["gssapi-with-mic"] = iter([_require_openssh_for_gssapi])
        if not settings.is_enabled("batchmode"):
            if settings.is_enabled("kbdinteractiveauthentication"):
                methods["keyboard-interactive"] = self._generate_interactive_attempts(transport)
            if settings.is_enabled("passwordauthentication"):
                methods["password"] = self._generate_password_attempts(transport)
        preferred = settings["preferredauthentications"]
        order = preferred.split(",") if preferred else list(methods)
        self._run_attempt(transport, partial(transport.auth_none, self._user))
        while not transport.is_authenticated():
            name = next((n for n in order if n in methods and n in self._server_methods), None)
            if name is None:
                raise self._build_denied_error()
            if attempt := next(methods[name], None):
                self._handshake.record_credentials_sent()
                self._run_attempt(transport, attempt)
            else:
                del methods[name]

    def _run_attempt(self, transport: Transport, attempt: AuthenticationAttempt) -> None:
        try:
            self._server_methods = attempt()
        except BadAuthenticationType as error:
            self._server_methods = error.allowed_types
        except AuthenticationException:
            if not transport.is_active():
                raise
        if not transport.is_active():
            raise EOFError

    def _build_denied_error(self) -> TransportError:
        cause = f"the server accepts {','.join(self._server_methods)}"
        if self._agent.is_unavailable:
            cause += "; your ssh agent is unavailable"
        target = self._handshake.target
        return failures.build_login_denied_error(target, cause, self._unsafe_key_paths)

    def _generate_key_attempts(self, transport: Transport) -> Iterator[AuthenticationAttempt]:
        """Yield a public key authentication call for each identity that can be loaded."""
        allowed_algorithms = set(self._settings.signature_algorithms)
        has_rsa_key = False
        for identity in self._identities:
            if key := self._load_key(identity):
                check_key_supported(self._settings, key.asbytes())
                key_type = key.get_name()
                if allowed_algorithms.isdisjoint(SIGNATURE_ALGORITHMS[key_type]):
                    raise OpenSshRequiredError(f"the signatures allowed for {key_type} keys")
                has_rsa_key |= key_type == "ssh-rsa"
                yield partial(transport.auth_publickey, self._user, key)
        if has_rsa_key and "ssh-rsa" in allowed_algorithms:
            raise OpenSshRequiredError("SHA-1 signatures, which the server may require")

    def _load_key(self, identity: bytes | KeyFile) -> PKey | None:
        """Return the key to try, or None to skip `identity`. Raise LockedKeyError if encrypted."""
        if isinstance(identity, bytes):
            return _AgentKey(identity, self._agent, self._bridge)
        if not identity.is_private and identity.read_public_key():
            return None
        if identity.has_unsafe_permissions:
            self._unsafe_key_paths.append(str(identity.path))
            return None
        with _key_loading_lock:
            key = identity.load_without_passphrase()
        if key or self._settings.is_enabled("batchmode"):
            return key
        if key := self._bridge.call_on_loop(
            partial(identity.wait_for_pending_prompt, self._handshake)
        ):
            return key
        raise LockedKeyError

    def _generate_interactive_attempts(
        self, transport: Transport
    ) -> Iterator[AuthenticationAttempt]:
        for _ in range(self._max_prompt_count):
            previous_prompt_count = self._prompt_count
            yield partial(transport.auth_interactive, self._user, self._answer_challenge)
            if self._prompt_count == previous_prompt_count:
                return  # The server sent no prompt, so a retry would fail in the same way.

    def _answer_challenge(
        self, title: str, instructions: str, prompts: list[tuple[str, bool]]
    ) -> list[str]:
        prefix = f"{title}\n{instructions}\n({self._account}) "
        return [self._prompt_user(prefix + text, is_secret=not echo) for text, echo in prompts]

    def _generate_password_attempts(self, transport: Transport) -> Iterator[AuthenticationAttempt]:
        text = f"{self._account}'s password:"
        for _ in range(self._max_prompt_count):
            password = _SingleUsePassword(self._prompt_user(text, is_secret=True))
            yield partial(transport.auth_password, self._user, password, fallback=False)

    def _prompt_user(self, text: str, *, is_secret: bool) -> str:
        async def get_response() -> str:
            response = await self._handshake.prompt_user(text, is_secret=is_secret)
            if response is None:
                raise failures.build_input_required_error(self._handshake.target)
            return response

        self._prompt_count += 1
        return self._bridge.call_on_loop(get_response)


def _require_openssh_for_gssapi() -> list[str]:
    raise OpenSshRequiredError("GSSAPI authentication")

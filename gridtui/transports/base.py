"""The interfaces, connection parameters and errors that all transports share."""

from collections.abc import Awaitable, Callable, Sequence
from enum import StrEnum
from typing import Literal, NamedTuple, Protocol

MAX_TAIL_BYTES = 4096
"""How much of the end of stderr, or of a login script's output, is kept for error messages."""


class ConnectionTarget(NamedTuple):
    """The node to connect to. A field that is None defaults to the user's OpenSSH configuration."""

    node_name: str
    host: str
    transport: Literal["auto", "paramiko", "openssh", "local"] = "auto"
    user: str | None = None
    port: int | None = None
    ssh_config_path: str | None = None
    agent_socket_path: str | None = None
    """The most recent SSH_AUTH_SOCK that a client has sent to the engine."""


class AuthenticationPrompt(NamedTuple):
    """A request for a passphrase, password or code, or for "yes" to accept a new host key."""

    text: str
    is_secret: bool


type PromptHandler = Callable[[AuthenticationPrompt], Awaitable[str | None]]
"""Shows a prompt to the user, and returns the response, or None if the user declines."""


class TransportErrorKind(StrEnum):
    """The reason that a transport could not be opened."""

    UNREACHABLE = "reach"
    BUSY = "busy"
    HOST_KEY = "host-key"
    LOGIN = "login"
    SETUP = "setup"


class TransportError(Exception):
    """A transport could not be opened. The message has the cause and next step, but no node name.

    `needs_user_input` is true if another attempt with a prompt handler could succeed.
    """

    def __init__(
        self, kind: TransportErrorKind, message: str, *, needs_user_input: bool = False
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.needs_user_input = needs_user_input


class OpenSshRequiredError(Exception):
    """The connection needs a feature that only OpenSSH supports. The message names the feature."""


class LockedKeyError(Exception):
    """The next key to try is encrypted, and paramiko cannot query whether the server accepts it."""


class TransportReceiver(Protocol):
    """The consumer of a transport's incoming data. Its methods are called on the event loop."""

    def data_received(self, data: bytes) -> None:
        """Handle the next chunk of the command's stdout."""

    def connection_lost(self, stderr_tail: str, /) -> None:
        """Handle the end of the command or the connection. No further calls follow.

        `stderr_tail` is the end of the command's stderr, and any reason for the disconnect.
        """


class ByteTransport(Protocol):
    """The sending side of a byte stream to a running command. Neither method blocks."""

    send_env_patterns: Sequence[str] = ()
    """The patterns of SendEnv, which select the variables that the command was offered."""

    def send(self, data: bytes) -> None:
        """Queue `data` for the command's stdin, in order. Do nothing if the transport is closed."""

    def close(self) -> None:
        """Disconnect. The receiver gets no further calls, and data in transit may be lost."""

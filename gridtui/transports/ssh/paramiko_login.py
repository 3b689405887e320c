"""Opening a connection with paramiko, which needs no process for each node."""

import asyncio
import logging
import math
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from paramiko import MissingHostKeyPolicy, PKey, SSHClient, SSHException, Transport
from paramiko.ssh_exception import IncompatiblePeer

from gridtui.transports import failures
from gridtui.transports.base import LockedKeyError, OpenSshRequiredError, TransportError
from gridtui.transports.ssh.agent import AgentClient
from gridtui.transports.ssh.authentication import Authenticator, LoopBridge
from gridtui.transports.ssh.handshake import Handshake
from gridtui.transports.ssh.identities import (
    SIGNATURE_ALGORITHMS,
    KeyFile,
    check_key_supported,
    find_identities,
)
from gridtui.transports.ssh.known_hosts import (
    KnownHostKey,
    find_known_host_keys,
    get_lookup_name,
    verify_host_key,
)
from gridtui.transports.ssh.paramiko_packetizer import SessionPacketizer
from gridtui.transports.ssh.paramiko_transport import BufferedSocket, ParamikoTransport
from gridtui.transports.ssh.remote_command import RemoteCommand
from gridtui.transports.ssh.settings import SshSettings

logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False

CIPHERS = ["aes128-gcm@openssh.com", "aes256-gcm@openssh.com"]
KEY_EXCHANGES = ["mlkem768x25519-sha256", "curve25519-sha256@libssh.org", "ecdh-sha2-nistp256"]
ADDRESS_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
THREAD_JOIN_TIMEOUT_SECONDS = 60


async def open_paramiko_transport(handshake: Handshake, command_line: str) -> RemoteCommand:
    """Log in with paramiko and start `command_line`.

    Raises:
        TransportError: The login failed, or the command did not start.
        OpenSshRequiredError: The configuration or the server needs a feature of OpenSSH.
        LockedKeyError: The next key to try needs a passphrase.
    """
    settings = handshake.settings
    known_keys = await find_known_host_keys(settings, get_lookup_name(settings))
    with closing(AgentClient(settings.agent_socket_path)) as agent:
        identities: list[bytes | KeyFile] = []
        if settings.is_enabled("pubkeyauthentication"):
            identities = find_identities(settings, await agent.list_public_keys())
        bridge = LoopBridge()
        authenticator = Authenticator(handshake, bridge, agent, identities)
        return await _Connection(handshake, bridge, authenticator, known_keys).start_command(
            command_line
        )


class _Connection(MissingHostKeyPolicy):
    """One paramiko connection and its worker thread.

    Its SSHClient loads no host keys, so paramiko passes every key to `missing_host_key`.
    """

    _socket: BufferedSocket
    _connect_timeout: asyncio.Timeout

    def __init__(
        self,
        handshake: Handshake,
        bridge: LoopBridge,
        authenticator: Authenticator,
        known_keys: Sequence[KnownHostKey],
    ) -> None:
        self._handshake = handshake
        self._settings = handshake.settings
        self._bridge = bridge
        self._authenticator = authenticator
        self._known_keys = known_keys
        self._ciphers = _filter_algorithms(self._settings, "ciphers", CIPHERS)
        self._key_exchanges = _filter_algorithms(self._settings, "kexalgorithms", KEY_EXCHANGES)

    async def start_command(self, command_line: str) -> RemoteCommand:
        """Connect, log in on a worker thread, and return once `command_line` has started."""
        command = RemoteCommand()
        timeout_seconds = self._settings.connect_timeout_seconds
        with ExitStack() as cleanup:
            async with asyncio.timeout(timeout_seconds) as self._connect_timeout:
                self._socket = await _connect_socket(self._settings)
                command.transport = transport = ParamikoTransport(self._socket, command)
                cleanup.callback(transport.close)
                try:
                    run_worker = partial(self._run_worker, transport, command_line)
                    threading.Thread(target=run_worker, daemon=True).start()
                except RuntimeError as error:  # The limit on threads is reached.
                    self._socket.release_descriptor()
                    raise OSError(error) from None
                await self._bridge.serve_calls()
            self._handshake.record_first_hop_passed()
            if not await command.wait_for_start():
                target = self._settings.target
                raise failures.build_command_not_started_error(target, command.failure_output)
            cleanup.pop_all()
        return command

    def _run_worker(self, transport: ParamikoTransport, command_line: str) -> None:
        """Log in and run `command_line` on the worker thread, and then close the socket."""
        client = SSHClient()
        client.set_missing_host_key_policy(self)
        try:
            client.connect(
                self._settings["hostname"],
                username=self._settings["user"],
                sock=self._socket,
                transport_factory=self._create_session,
                auth_strategy=self._authenticator,  # type: ignore[arg-type]
                auth_timeout=math.inf,  # The handshake's timeout applies, and excludes prompts.
            )
        except Exception as error:
            self._bridge.stop_serving(self._classify_failure(error))
        else:
            self._bridge.stop_serving()
            self._run_command(client, transport, command_line)
        finally:
            self._socket.close()
            if (session := client.get_transport()) and session.is_alive():
                session.join(THREAD_JOIN_TIMEOUT_SECONDS)
            self._socket.release_descriptor()

    def _create_session(self, sock: Any, **_options: Any) -> Transport:
        """Create paramiko's Transport, with only the algorithms that the settings allow."""
        settings = self._settings
        # A host has several types of key, and must be asked first for a type that is known.
        known_types = {key.key_type for key in self._known_keys}
        key_types = sorted(SIGNATURE_ALGORITHMS, key=lambda key_type: key_type not in known_types)
        signatures = [name for key_type in key_types for name in SIGNATURE_ALGORITHMS[key_type]]
        disabled = {"pubkeys": [s for s in signatures if s not in settings.signature_algorithms]}
        session = Transport(sock, disabled_algorithms=disabled, packetizer_class=SessionPacketizer)
        options = session.get_security_options()
        options.key_types = signatures
        options.ciphers = self._ciphers
        options.kex = [name for name in options.kex if name in self._key_exchanges]
        return session

    def missing_host_key(self, client: SSHClient, hostname: str, key: PKey) -> None:
        self._bridge.call_on_loop(partial(self._verify_host_key, key.asbytes()))

    async def _verify_host_key(self, blob: bytes) -> None:
        self._connect_timeout.reschedule(None)
        check_key_supported(self._settings, blob)
        await verify_host_key(self._handshake, self._known_keys, blob)

    def _run_command(
        self, client: SSHClient, transport: ParamikoTransport, command_line: str
    ) -> None:
        """Run `command_line` in a new channel, and copy its streams until it ends."""
        session = client.get_transport()
        assert session
        reason = ""
        try:
            channel = session.open_session()
            for name, value in _select_environment(self._settings).items():
                channel.set_environment_variable(os.fsencode(name), os.fsencode(value))
            channel.exec_command(os.fsencode(command_line))
            transport.copy_streams(channel)
        except SSHException, OSError, EOFError:
            reason = "the session request failed\n"
        finally:
            transport.report_end(reason + self._socket.disconnect_reason)

    def _classify_failure(self, error: Exception) -> Exception:
        """Return the exception that `start_command` raises for an `error` during the login."""
        target = self._settings.target
        if isinstance(error, TransportError | OpenSshRequiredError | LockedKeyError):
            return error
        if isinstance(error, IncompatiblePeer):
            return OpenSshRequiredError("the algorithms that the server offers")
        if isinstance(error, RuntimeError):  # paramiko could not start its thread.
            return OSError(error)
        if reason := failures.summarize_stderr(self._socket.disconnect_reason):
            return failures.build_login_denied_error(target, reason)
        if self._socket.is_disconnected or isinstance(error, OSError | EOFError):
            if not self._socket.has_received_banner:
                return failures.build_connection_dropped_error()
            return failures.build_unreachable_error(target, "connection closed during login")
        cause = failures.summarize_stderr(str(error)) or type(error).__name__
        if self._authenticator.has_started:
            # For example, the server requires a password change.
            return OpenSshRequiredError(f"this server's authentication ({cause})")
        return failures.build_unreachable_error(target, cause)


async def _connect_socket(settings: SshSettings) -> BufferedSocket:
    """Open a TCP connection to the host, or raise an UNREACHABLE TransportError."""
    host = settings["hostname"]
    port = int(settings["port"])
    family = ADDRESS_FAMILIES.get(settings["addressfamily"], socket.AF_UNSPEC)
    loop = asyncio.get_running_loop()
    try:
        # asyncio tries each of the host's addresses, and sets TCP_NODELAY.
        connection, _ = await loop.create_connection(_PausedProtocol, host, port, family=family)
    except (OSError, UnicodeError) as error:
        errno = getattr(error, "errno", None) or 0
        reason = os.strerror(errno) if errno > 0 else getattr(error, "strerror", None) or error
        cause = f"{host} port {port}: {reason}"
        raise failures.build_unreachable_error(settings.target, cause) from None
    with closing(connection):
        return BufferedSocket(os.dup(connection.get_extra_info("socket").fileno()))


class _PausedProtocol(asyncio.Protocol):
    """Keeps asyncio from reading a socket that paramiko will take over."""

    def connection_made(self, transport: Any) -> None:
        transport.pause_reading()


def _filter_algorithms(settings: SshSettings, keyword: str, names: Sequence[str]) -> list[str]:
    if allowed := [name for name in names if name in settings[keyword].split(",")]:
        return allowed
    raise OpenSshRequiredError(f"the ssh setting {keyword}")


def _select_environment(settings: SshSettings) -> dict[str, str]:
    """Return the variables that SendEnv and SetEnv pass to the server."""
    patterns = settings.values.get("sendenv", ())
    sent = {n: os.environ[n] for n in os.environ if any(fnmatchcase(n, p) for p in patterns)}
    return sent | dict(pair.partition("=")[::2] for pair in settings.values.get("setenv", ()))

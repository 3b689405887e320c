"""The engine's side of SSH_ASKPASS, which forwards the prompts of OpenSSH's ssh to the user."""

import asyncio
import os
import re
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import cache, partial
from pathlib import Path

from paramiko import PKey

from gridtui.state_directory import StateDirectory, shorten_socket_path
from gridtui.transports import failures
from gridtui.transports.base import OpenSshRequiredError
from gridtui.transports.ssh.agent import serve_agent_proxy
from gridtui.transports.ssh.handshake import Handshake
from gridtui.transports.ssh.identities import KeyFile
from gridtui.transports.ssh.settings import SshSettings, build_ssh_environment

ASKPASS_SCRIPT_PATH = Path(__file__).with_name("askpass.sh")
PASSPHRASE_PROMPT_PATTERN = re.compile(r"Enter passphrase for key '(.*)': ")
HOST_KEY_PROMPT_PATTERN = re.compile(
    r"The authenticity of host|Warning: the \S+ host key|Please type 'yes'"
)
MAX_PROMPT_PATH_BYTES = 100
"""ssh truncates the path in a passphrase prompt to this length."""

type SocketHandler = Callable[
    [asyncio.StreamReader, asyncio.StreamWriter], Coroutine[None, None, None]
]
_unlocked_key_paths: set[Path] = set()


class KeyUnlockedError(Exception):
    """The key that ssh prompted for is now decrypted and cached, so the login must restart."""


class AskpassServer:
    """Answers the prompts of the ssh processes of one login, and serves them decrypted keys."""

    def __init__(self, handshake: Handshake) -> None:
        self._handshake = handshake
        self._private_keys = _find_unlocked_keys(handshake.settings)
        self.locked_key_path: Path | None = None
        """The key that ssh skipped because no passphrase was entered."""
        self.ssh_pid = 0
        """The ssh that connects to the node. Prompts of other processes are a jump host's."""

    @asynccontextmanager
    async def serve_prompts(self) -> AsyncIterator[tuple[list[str], dict[str, str]]]:
        """Listen for prompts, and yield the options and the environment to start ssh with.

        Raises:
            TransportError: A prompt that the login depends on got no response.
            KeyUnlockedError: The user entered a key's passphrase.
        """
        env = build_ssh_environment(self._handshake.target)
        handlers = {"GRIDTUI_ASK_SOCKET": self._serve_prompt, **self._build_agent_handlers(env)}
        env |= {"SSH_ASKPASS": str(ASKPASS_SCRIPT_PATH), "GRIDTUI_ASK_PYTHON": sys.executable}
        # Before 8.4, ssh ignores SSH_ASKPASS_REQUIRE and requires DISPLAY instead.
        env |= {"SSH_ASKPASS_REQUIRE": "force", "DISPLAY": env.get("DISPLAY") or "none"}
        parent_directory = StateDirectory.from_environ().path / "asking"
        _remove_stale_sockets(parent_directory)
        parent_directory.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent_directory) as directory, ExitStack() as stack:
            for variable in handlers:
                env[variable] = stack.enter_context(shorten_socket_path(Path(directory, variable)))
            options = []
            if "GRIDTUI_AGENT" in handlers:
                # Before 7.9, IdentityAgent cannot name a variable.
                agent_path = re.sub(r'["\\]', r"\\\g<0>", env["GRIDTUI_AGENT"]).replace("%", "%%")
                options.append(f'-oIdentityAgent="{agent_path}"')
            async with serve_unix_sockets({env[name]: handlers[name] for name in handlers}):
                yield options, env

    def _build_agent_handlers(self, env: Mapping[str, str]) -> dict[str, SocketHandler]:
        """Return proxies for the jump hosts' agent and the node's agent, by variable name."""
        if not self._private_keys:
            return {}
        settings = self._handshake.settings
        paths = {"SSH_AUTH_SOCK": Path(env["SSH_AUTH_SOCK"]) if env.get("SSH_AUTH_SOCK") else None}
        if settings["identityagent"]:
            with suppress(OpenSshRequiredError):
                paths["GRIDTUI_AGENT"] = settings.agent_socket_path
        keys = list(self._private_keys.values())
        return {name: partial(serve_agent_proxy, keys, path) for name, path in paths.items()}

    async def _serve_prompt(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            request = os.fsdecode((await reader.readuntil(b"\0"))[:-1])
        except EOFError:
            return
        pid, _, text = request.partition(" ")
        if self._handshake.settings.proxy and pid == str(self.ssh_pid):
            self._handshake.record_first_hop_passed()
        response = await self._get_response(text)
        with closing(writer):
            writer.write(response.encode() + b"\n")

    async def _get_response(self, text: str) -> str:
        """Answer ssh's prompt `text`, which asks for a passphrase, host key or password."""
        handshake = self._handshake
        if match := PASSPHRASE_PROMPT_PATTERN.fullmatch(text):
            key_path = _resolve_prompt_path(handshake.settings, match[1])
            passphrase = await self._get_passphrase(key_path, text)
            if not passphrase:
                self.locked_key_path = key_path
            return passphrase or ""
        if HOST_KEY_PROMPT_PATTERN.match(text):
            confirmation = (await handshake.prompt_user(text, is_secret=False) or "").strip()
            if confirmation.lower() != "yes" and not confirmation.startswith("SHA256:"):
                raise failures.build_unknown_host_key_error(handshake.target)
            return confirmation
        password = await handshake.prompt_user(text, is_secret=True)
        if password is None:
            raise failures.build_input_required_error(handshake.target, self.locked_key_path)
        return password

    async def _get_passphrase(self, key_path: Path, text: str) -> str | None:
        """Decrypt the key in this process if possible, so that one prompt serves every node."""
        if key_path not in self._private_keys:
            with suppress(OSError, OpenSshRequiredError):
                key = await KeyFile(key_path).load_private_key(self._handshake)
                if key is None:
                    return None
                self._private_keys[key_path] = key
                _unlocked_key_paths.add(key_path)
                raise KeyUnlockedError
        return await self._handshake.prompt_user(text, is_secret=True)


def _list_identity_paths(settings: SshSettings) -> list[Path]:
    paths = []
    for name in settings.values.get("identityfile", ()):
        with suppress(OpenSshRequiredError):
            paths.append(settings.expand_path(name))
    return paths


def _resolve_prompt_path(settings: SshSettings, prompt_path: str) -> Path:
    """Return the full path of the key that a prompt names, since ssh may have truncated it."""
    if len(os.fsencode(prompt_path)) >= MAX_PROMPT_PATH_BYTES:
        matches = [p for p in _list_identity_paths(settings) if str(p).startswith(prompt_path)]
        if len(matches) == 1:
            return matches[0]
    return Path(prompt_path)


def _find_unlocked_keys(settings: SshSettings) -> dict[Path, PKey]:
    """Return the cached keys that `settings` names, which saves a restart of ssh."""
    keys = {}
    for path in _unlocked_key_paths.intersection(_list_identity_paths(settings)):
        with suppress(OSError):
            if key := KeyFile(path).cached_private_key:
                keys[path] = key
    return keys


@cache
def _remove_stale_sockets(directory: Path) -> None:
    """Remove, once per process, the sockets of an engine that exited during a login."""
    shutil.rmtree(directory, ignore_errors=True)


@asynccontextmanager
async def serve_unix_sockets(handlers: Mapping[str, SocketHandler]) -> AsyncIterator[None]:
    """Listen on each path in `handlers` during the block. A handler's exception ends the block."""
    servers: list[asyncio.Server] = []
    tasks: list[asyncio.Task[None]] = []
    writers: list[asyncio.StreamWriter] = []

    def accept_client(
        handler: SocketHandler, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        writers.append(writer)
        with suppress(RuntimeError):  # The task group has just exited.
            tasks.append(group.create_task(handler(reader, writer)))

    try:
        async with asyncio.TaskGroup() as group:
            for path, handler in handlers.items():
                # Start in two steps, because a server that is cancelled as it starts stays open.
                callback = partial(accept_client, handler)
                servers.append(await asyncio.start_unix_server(callback, path, start_serving=False))
                await servers[-1].start_serving()
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    finally:
        for server in servers:
            server.close()
        for writer in writers:
            writer.close()

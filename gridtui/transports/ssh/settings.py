"""A host's effective OpenSSH settings, which `ssh -G` resolves from every Include and Match."""

import asyncio
import os
import pwd
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

from gridtui.transports.base import ConnectionTarget, OpenSshRequiredError
from gridtui.transports.failures import build_setup_error, summarize_stderr
from gridtui.transports.process import capture_program_output

DEFAULT_CONNECT_TIMEOUT_SECONDS = 15

# ssh substitutes these names into shell commands, as %h and %r in ProxyCommand and Match exec.
HOST_PATTERN = re.compile(r"(\w[\w.-]*@)*[\w:][\w.:%+/-]*")
USER_PATTERN = re.compile(r"\w(\\?[\w.@+-])*")

PARAMIKO_SUPPORTED_KEYWORDS = frozenset(
    """addressfamily batchmode ciphers connecttimeout globalknownhostsfile gssapiauthentication
    hashknownhosts host hostkeyalias hostname identitiesonly identityagent identityfile
    kbdinteractiveauthentication challengeresponseauthentication kexalgorithms
    numberofpasswordprompts passwordauthentication port preferredauthentications
    pubkeyacceptedalgorithms pubkeyacceptedkeytypes pubkeyauthentication requiredrsasize
    sendenv setenv stricthostkeychecking user userknownhostsfile""".split()  # noqa: SIM905
)
IGNORED_KEYWORDS = frozenset(
    """casignaturealgorithms clearallforwardings controlpersist dynamicforward escapechar
    exitonforwardfailure forkafterauthentication forwardx11 forwardx11timeout forwardx11trusted
    gatewayports gssapikexalgorithms localforward loglevel macs remotecommand remoteforward
    requesttty serveralivecountmax serveraliveinterval sessiontype stdinnull tcpkeepalive
    updatehostkeys visualhostkey warnweakcrypto xauthlocation""".split()  # noqa: SIM905
)

type SshSettingValues = Mapping[str, Sequence[str]]
_default_values: dict[str, Sequence[str]] = {}
_locks_by_loop: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakKeyDictionary()


@dataclass(frozen=True)
class SshSettings:
    """The output of `ssh -G` for one target, indexed by lowercase ssh_config keyword."""

    target: ConnectionTarget
    values: SshSettingValues
    has_remote_command: bool = False
    """Whether RemoteCommand is set. `values` omits it, since it conflicts with a command."""

    def __getitem__(self, keyword: str) -> str:
        """Return the first value of `keyword`, or "" if it is unset."""
        return self.values.get(keyword, [""])[0]

    def is_enabled(self, keyword: str) -> bool:
        return self[keyword] not in ("", "no", "false", "none")

    @property
    def connect_timeout_seconds(self) -> int:
        configured = int(self["connecttimeout"]) if self.is_enabled("connecttimeout") else 0
        return configured or DEFAULT_CONNECT_TIMEOUT_SECONDS

    @property
    def proxy(self) -> str:
        """The value of ProxyJump or ProxyCommand, or "" for a direct connection."""
        return next((self[k] for k in ("proxyjump", "proxycommand") if self.is_enabled(k)), "")

    @property
    def first_hop(self) -> str:
        """The server that this machine connects to, whose MaxStartups and penalties apply."""
        proxy = self.proxy.split(",")[0] if self.is_enabled("proxyjump") else self.proxy
        is_proxy_per_host = re.search("%[hn]", re.sub(r"%h]?[: ]%p", "", proxy))
        return proxy if proxy and not is_proxy_per_host else f"{self['hostname']}:{self['port']}"

    def shares_first_login(self, other: SshSettings) -> bool:
        """Return whether `other`, which has the same first hop, logs in to it in the same way."""
        if self.target.agent_socket_path != other.target.agent_socket_path:
            return False
        if self.proxy or other.proxy:
            return self.proxy == other.proxy
        return {**self.values, "host": ()} == {**other.values, "host": ()}

    @property
    def signature_algorithms(self) -> list[str]:
        """The algorithms that are allowed for public key authentication."""
        return (self["pubkeyacceptedalgorithms"] or self["pubkeyacceptedkeytypes"]).split(",")

    @property
    def agent_socket_path(self) -> Path | None:
        value = self["identityagent"] or "SSH_AUTH_SOCK"
        if value == "none":
            return None
        if re.fullmatch(r"SSH_AUTH_SOCK|\$\w+", value):
            path = build_ssh_environment(self.target).get(value.removeprefix("$"))
            return Path(path) if path else None
        return self.expand_path(value)

    def expand_path(self, text: str) -> Path:
        """Expand the tokens in a path as ssh does, which takes ~ from the account, not HOME."""
        account = pwd.getpwuid(os.getuid())
        tokens = {"%%": "%", "%d": account.pw_dir, "%u": account.pw_name, "~": account.pw_dir}
        tokens |= {"%h": self["hostname"], "%p": self["port"], "%r": self["user"]}
        try:
            return Path(re.sub(r"%.|\$\{|^~[^/]*", lambda token: tokens[token[0]], text))
        except KeyError:
            raise OpenSshRequiredError(f"the path {text}") from None

    async def check_paramiko_support(self) -> None:
        """Raise OpenSshRequiredError if an unsupported keyword differs from ssh's default."""
        default_values = await _read_default_values()
        for keyword in sorted(self.values.keys() - PARAMIKO_SUPPORTED_KEYWORDS - IGNORED_KEYWORDS):
            if self.values[keyword] != default_values.get(keyword):
                raise OpenSshRequiredError(f"the ssh setting {keyword}")


async def read_ssh_settings(target: ConnectionTarget, command_line: str) -> SshSettings:
    """Run `ssh -G` for `target`. Raise TransportError if a name or a setting is invalid.

    `Match sessiontype` and `Match command` depend on `command_line`.
    """
    arguments = [*build_destination_arguments(target), command_line]
    env = build_ssh_environment(target)
    stdout, stderr = await _query_ssh(arguments, env)
    # The override is passed only when it is needed, because ssh before 7.6 rejects the keyword.
    has_remote_command = "Cannot execute command-line and remote command" in stderr
    if has_remote_command:
        stdout, stderr = await _query_ssh(["-oRemoteCommand=none", *arguments], env)
    return SshSettings(target, _parse_settings(stdout, stderr), has_remote_command)


def build_destination_arguments(target: ConnectionTarget) -> list[str]:
    """Validate the host and user names, and return the ssh arguments that select `target`."""
    names = ("host", target.host, HOST_PATTERN), ("user", target.user, USER_PATTERN)
    for label, name, pattern in names:
        if name is not None and not pattern.fullmatch(name):
            next_step = "Use letters, digits, dots and hyphens, with no hyphen first."
            raise build_setup_error(f"{name!r} is not a {label} name", next_step)
    arguments = []
    for option, value in ("-F", target.ssh_config_path), ("-l", target.user), ("-p", target.port):
        if value is not None:
            arguments += [option, str(value)]
    return [*arguments, "--", target.host]


def build_ssh_environment(target: ConnectionTarget) -> dict[str, str]:
    """Return this process's environment, with the target's agent as SSH_AUTH_SOCK."""
    env = dict(os.environ)
    if target.agent_socket_path:
        env["SSH_AUTH_SOCK"] = target.agent_socket_path
    return env


async def _read_default_values() -> SshSettingValues:
    """Return ssh's settings without any configuration. Concurrent callers share one query."""
    async with _locks_by_loop.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        if not _default_values:
            arguments = ["-F", os.devnull, "localhost"]
            _default_values.update(_parse_settings(*await _query_ssh(arguments, os.environ)))
    return _default_values


async def _query_ssh(arguments: Sequence[str], env: Mapping[str, str]) -> tuple[str, str]:
    return await capture_program_output(["ssh", "-G", "-T", *arguments], env)


def _parse_settings(stdout: str, stderr: str) -> SshSettingValues:
    values: dict[str, list[str]] = {}
    for line in stdout.splitlines():
        keyword, _, value = line.partition(" ")
        values.setdefault(keyword.lower(), []).append(value)
    if "hostname" not in values:
        cause = f"ssh rejects its settings ({summarize_stderr(stderr)})"
        raise build_setup_error(cause, "Correct them and try again.")
    return values

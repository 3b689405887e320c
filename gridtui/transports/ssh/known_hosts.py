"""Host key verification for paramiko connections, by the same rules as ssh."""

import binascii
import hashlib
import hmac
import os
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gridtui.transports import failures
from gridtui.transports.base import OpenSshRequiredError
from gridtui.transports.process import capture_program_output
from gridtui.transports.ssh.handshake import Handshake
from gridtui.transports.ssh.identities import get_key_type
from gridtui.transports.ssh.settings import SshSettings

HASH_SALT_BYTES = 20


class KnownHostKey(NamedTuple):
    """A host's public key from a known_hosts file."""

    key_type: str
    blob: bytes
    known_hosts_path: Path


def get_lookup_name(settings: SshSettings) -> str:
    """Return the name under which known_hosts files list the host."""
    host = settings["hostname"]
    port = settings["port"]
    return settings["hostkeyalias"] or (host if port == "22" else f"[{host}]:{port}")


async def find_known_host_keys(settings: SshSettings, lookup_name: str) -> list[KnownHostKey]:
    """Return the keys for `lookup_name` in the user's and the global known_hosts files."""
    keys = []
    user_paths = _get_paths(settings, "userknownhostsfile")
    for path in user_paths + _get_paths(settings, "globalknownhostsfile"):
        if not os.path.isfile(path):
            continue
        argv = ["ssh-keygen", "-F", lookup_name, "-f", str(path)]
        stdout, stderr = await capture_program_output(argv)
        if stderr:
            raise OpenSshRequiredError(f"the content of {path}")
        for line in stdout.splitlines():
            match line.split():
                case [marker, *_] if marker.startswith("@"):
                    raise OpenSshRequiredError(f"{marker} in {path}")
                case [hosts, key_type, encoded, *_] if not hosts.startswith("#"):
                    with suppress(binascii.Error):
                        keys.append(KnownHostKey(key_type, b64decode(encoded, validate=True), path))
    for key_type, blob, path in keys:
        # ssh accepts some aliases for a key type, and skips the line for any other mismatch.
        if key_type != get_key_type(blob):
            raise OpenSshRequiredError(f"a key that is listed as {key_type} in {path}")
    return keys


async def verify_host_key(
    handshake: Handshake, known_keys: Sequence[KnownHostKey], blob: bytes
) -> None:
    """Raise TransportError unless the host key `blob` is known, or is accepted and then saved."""
    settings = handshake.settings
    lookup_name = get_lookup_name(settings)
    policy = settings["stricthostkeychecking"]
    if any(key.blob == blob for key in known_keys):
        return
    if known_keys and policy == "false":
        # ssh continues, but disables password authentication and other features.
        raise OpenSshRequiredError("a changed host key with StrictHostKeyChecking no")
    if known_keys:
        path = known_keys[0].known_hosts_path
        raise failures.build_changed_host_key_error(lookup_name, str(path))
    name_without_port = settings["hostkeyalias"] or settings["hostname"]
    if name_without_port != lookup_name:
        known_keys = await find_known_host_keys(settings, name_without_port)
        if any(key.blob == blob for key in known_keys):
            return
    if policy not in ("false", "accept-new"):
        if policy != "ask" or settings.is_enabled("batchmode"):
            raise failures.build_strict_host_key_error()
        await _confirm_host_key(handshake, lookup_name, blob)
    _save_host_key(settings, lookup_name, blob)


async def _confirm_host_key(handshake: Handshake, lookup_name: str, blob: bytes) -> None:
    fingerprint = "SHA256:" + b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")
    text = (
        f"The host key of {lookup_name} is not known.\n"
        f"Its {get_key_type(blob)} fingerprint is {fingerprint}.\n"
        "Trust it and connect (yes/no)?"
    )
    response = (await handshake.prompt_user(text, is_secret=False) or "").strip()
    if response.lower() != "yes" and response != fingerprint:
        raise failures.build_unknown_host_key_error(handshake.target)


def _save_host_key(settings: SshSettings, lookup_name: str, blob: bytes) -> None:
    """Append the key `blob` to the user's first known hosts file, ignoring write errors."""
    if settings.is_enabled("hashknownhosts"):
        salt = os.urandom(HASH_SALT_BYTES)
        digest = hmac.digest(salt, lookup_name.encode(), "sha1")
        lookup_name = f"|1|{b64encode(salt).decode()}|{b64encode(digest).decode()}"
    line = f"{lookup_name} {get_key_type(blob)} {b64encode(blob).decode()}\n".encode()
    path = _get_paths(settings, "userknownhostsfile")[0]
    # Like ssh, connect even if the key cannot be saved.
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            lines = file.readlines()
            if line not in lines:
                file.write(b"\n" + line if lines and not lines[-1].endswith(b"\n") else line)


def _get_paths(settings: SshSettings, keyword: str) -> list[Path]:
    # ssh -G joins the paths with spaces, so a path that contains a space is ambiguous.
    names = settings[keyword].split(" ")
    if not all(name.startswith(("/", "~")) for name in names):
        raise OpenSshRequiredError(f"the ssh setting {keyword}")
    return [settings.expand_path(name) for name in names]

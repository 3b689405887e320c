"""The user's private keys: loading key files, and ordering the keys as ssh does.

A decrypted key is cached in memory, and its passphrase is discarded.
"""

import asyncio
import io
import os
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
    load_ssh_private_key,
)
from paramiko import ECDSAKey, Ed25519Key, Message, PKey, RSAKey

from gridtui.transports.base import OpenSshRequiredError
from gridtui.transports.ssh.handshake import Handshake
from gridtui.transports.ssh.settings import SshSettings

OPENSSH_MAGIC = b"openssh-key-v1\0"
DEFAULT_MIN_RSA_BITS = 1024
SIGNATURE_ALGORITHMS = {
    "ssh-ed25519": ["ssh-ed25519"],
    "ecdsa-sha2-nistp256": ["ecdsa-sha2-nistp256"],
    "ecdsa-sha2-nistp384": ["ecdsa-sha2-nistp384"],
    "ecdsa-sha2-nistp521": ["ecdsa-sha2-nistp521"],
    "ssh-rsa": ["rsa-sha2-512", "rsa-sha2-256"],
}
"""The key types that paramiko supports, and the signature algorithms of each."""

_key_cache: dict[Path, tuple[bytes, PKey]] = {}
"""The file content and the private key that was loaded from it, by path."""
_prompt_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class KeyFile:
    """A private key file that may be encrypted, or a public key file that names an agent's key."""

    def __init__(self, path: Path) -> None:
        """Read the file at `path`, or raise OSError."""
        self.path = path
        self._content = path.read_bytes()
        self._is_openssh_format = b"BEGIN OPENSSH" in self._content
        self.is_private = b"PRIVATE KEY" in self._content
        status = path.stat()
        self.has_unsafe_permissions = status.st_uid == os.getuid() and bool(status.st_mode & 0o077)
        """Whether other users can access the file, in which case ssh ignores it."""

    def read_public_key(self) -> bytes | None:
        """Return the public key blob, or None if it is unavailable without the passphrase."""
        with suppress(ValueError, IndexError, OSError):
            if self._is_openssh_format:
                body = Message(b64decode(self._content.split(b"-----")[2])[len(OPENSSH_MAGIC) :])
                _cipher, _kdf, _kdf_options = (body.get_binary() for _ in range(3))
                _key_count = body.get_int()
                return body.get_binary()
            line = Path(f"{self.path}.pub").read_bytes() if self.is_private else self._content
            return b64decode(line.split()[1], validate=True)
        return None

    @property
    def cached_private_key(self) -> PKey | None:
        """The key that was loaded earlier, unless the file has changed since."""
        content, key = _key_cache.get(self.path, (None, None))
        return key if content == self._content else None

    def load_without_passphrase(self) -> PKey | None:
        """Return the private key, or None if it is encrypted and not cached."""
        try:
            return self.cached_private_key or self._parse_private_key(None)
        except TypeError:
            return None

    async def load_private_key(self, handshake: Handshake) -> PKey | None:
        """Return the private key, prompting for a passphrase. Return None if none is entered.

        Concurrent logins with the same key share one prompt.
        """
        if key := self.load_without_passphrase():
            return key
        if not handshake.can_prompt or handshake.settings.is_enabled("batchmode"):
            return None
        lock = _prompt_locks.setdefault(self.path, asyncio.Lock())
        with handshake.suspend_timeout():
            await lock.acquire()
        try:
            return self.cached_private_key or await self._prompt_for_passphrase(handshake)
        finally:
            lock.release()

    async def wait_for_pending_prompt(self, handshake: Handshake) -> PKey | None:
        """Wait for another login's passphrase prompt, if any, and return the cached key."""
        if handshake.can_prompt and (lock := _prompt_locks.get(self.path)):
            with handshake.suspend_timeout():
                await lock.acquire()
                lock.release()
        return self.cached_private_key

    async def _prompt_for_passphrase(self, handshake: Handshake) -> PKey | None:
        """Prompt until a passphrase decrypts the key. Return None if none does."""
        prefix = ""
        for _ in range(int(handshake.settings["numberofpasswordprompts"])):
            text = f"{prefix}Enter passphrase for key '{self.path}':"
            passphrase = await handshake.prompt_user(text, is_secret=True)
            if not passphrase:
                break
            with suppress(ValueError):
                return await asyncio.to_thread(self._parse_private_key, passphrase.encode())
            prefix = "Incorrect passphrase. "
        return None

    def _parse_private_key(self, passphrase: bytes | None) -> PKey:
        """Parse and cache the key.

        Raises:
            TypeError: The key is encrypted, and `passphrase` is None.
            ValueError: `passphrase` is incorrect.
            OpenSshRequiredError: The key's format, type or cipher is unsupported.
        """
        load_key = load_ssh_private_key if self._is_openssh_format else load_pem_private_key
        try:
            key = _convert_to_paramiko_key(load_key(self._content, passphrase))
        except ValueError:
            if passphrase:
                raise
            key = None
        except UnsupportedAlgorithm:
            key = None
        if key is None:
            raise OpenSshRequiredError(f"the key in {self.path}")
        _key_cache[self.path] = (self._content, key)
        return key


def _convert_to_paramiko_key(key: object) -> PKey | None:
    match key:
        case rsa.RSAPrivateKey():
            return RSAKey(key=key)
        case ec.EllipticCurvePrivateKey():
            return ECDSAKey(vals=(key, key.public_key()))
        case ed25519.Ed25519PrivateKey():
            pem = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
            return Ed25519Key(file_obj=io.StringIO(pem.decode()))
    return None


def get_key_type(public_key: bytes) -> str:
    """Return the type in a public key blob, such as "ssh-ed25519"."""
    return Message(public_key).get_binary().decode(errors="replace")


def check_key_supported(settings: SshSettings, public_key: bytes) -> None:
    """Raise OpenSshRequiredError for an unsupported key type, or a key below RequiredRSASize."""
    key_type = get_key_type(public_key)
    if key_type not in SIGNATURE_ALGORITHMS:
        raise OpenSshRequiredError(f"a key of type {key_type}")
    if key_type == "ssh-rsa":
        fields = Message(public_key)
        _key_type, _exponent, modulus = (fields.get_binary() for _ in range(3))
        min_bits = int(settings["requiredrsasize"] or DEFAULT_MIN_RSA_BITS)
        if int.from_bytes(modulus).bit_length() < min_bits:
            raise OpenSshRequiredError(f"an RSA key of fewer than {min_bits} bits")


def find_identities(settings: SshSettings, agent_keys: Sequence[bytes]) -> list[bytes | KeyFile]:
    """Return the agent's public keys and the key files that ssh would try, in ssh's order."""
    public_keys: dict[KeyFile, bytes | None] = {}
    for name in settings.values.get("identityfile", ()):
        path = settings.expand_path(name)
        if os.path.exists(f"{path}-cert.pub"):
            raise OpenSshRequiredError(f"the certificate {path}-cert.pub")
        # A public key file alone is enough to select a key in the agent.
        for candidate in path, path.with_name(f"{path.name}.pub"):
            if os.path.isfile(candidate) and os.access(candidate, os.R_OK):
                key_file = KeyFile(candidate)
                public_keys[key_file] = key_file.read_public_key()
                break
    selected_keys = [key for key in agent_keys if key in public_keys.values()]
    if not settings.is_enabled("identitiesonly"):
        selected_keys += [key for key in agent_keys if key not in public_keys.values()]
    for public_key in *selected_keys, *public_keys.values():
        if public_key:
            check_key_supported(settings, public_key)
    return [*selected_keys, *(file for file, key in public_keys.items() if key not in agent_keys)]

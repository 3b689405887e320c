"""An ssh-agent client, and a proxy agent that adds the keys that this process has decrypted.

paramiko's own client can connect only to this process's SSH_AUTH_SOCK, but the socket varies by
connection.
"""

import asyncio
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from paramiko import Message, PKey

from gridtui.transports.base import OpenSshRequiredError

SSH_AGENT_FAILURE = b"\x05"
SSH_AGENTC_REQUEST_IDENTITIES = b"\x0b"
SSH_AGENT_IDENTITIES_ANSWER = b"\x0c"
SSH_AGENTC_SIGN_REQUEST = b"\x0d"
SSH_AGENT_SIGN_RESPONSE = b"\x0e"
RSA_SIGNATURE_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}
MAX_KEY_COUNT = 1024


async def _read_frame(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(4)))


def _write_frame(writer: asyncio.StreamWriter, payload: bytes) -> None:
    writer.write(len(payload).to_bytes(4) + payload)


class AgentClient:
    """A connection to the ssh-agent at `socket_path`. An unavailable agent has no keys."""

    def __init__(self, socket_path: Path | None) -> None:
        self._socket_path = socket_path
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self.is_unavailable = False

    async def send_request(self, request: bytes) -> bytes:
        """Return the agent's response to `request`, or SSH_AGENT_FAILURE if there is no agent."""
        if self._socket_path and not self.is_unavailable:
            try:
                if self._streams is None:
                    self._streams = await asyncio.open_unix_connection(self._socket_path)
                reader, writer = self._streams
                _write_frame(writer, request)
                return await _read_frame(reader)
            except OSError, EOFError:
                self.is_unavailable = True
        return SSH_AGENT_FAILURE

    async def list_public_keys(self) -> list[bytes]:
        response = Message(await self.send_request(SSH_AGENTC_REQUEST_IDENTITIES))
        key_count = response.get_int() if response.get_byte() == SSH_AGENT_IDENTITIES_ANSWER else 0
        # Each key is followed by its comment.
        return [response.get_binary() for _ in range(2 * min(key_count, MAX_KEY_COUNT))][::2]

    async def sign_data(self, public_key: bytes, data: bytes, algorithm: str) -> bytes:
        """Return the agent's signature of `data`. Raise OpenSshRequiredError if it fails."""
        request = Message().add_string(public_key).add_string(data)
        request.add_int(RSA_SIGNATURE_FLAGS.get(algorithm, 0))
        response = Message(await self.send_request(SSH_AGENTC_SIGN_REQUEST + request.asbytes()))
        if response.get_byte() != SSH_AGENT_SIGN_RESPONSE:
            raise OpenSshRequiredError("a key whose use the agent restricts")
        return response.get_binary()

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()


async def serve_agent_proxy(
    private_keys: Sequence[PKey],
    agent_socket_path: Path | None,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Serve one client as the agent at `agent_socket_path` would if it also had `private_keys`."""
    keys_by_blob = {key.asbytes(): key for key in private_keys}
    agent = AgentClient(agent_socket_path)
    with closing(writer), closing(agent), suppress(OSError, EOFError):
        while frame := await _read_frame(reader):
            request = Message(frame)
            request_type = request.get_byte()
            if request_type == SSH_AGENTC_REQUEST_IDENTITIES:
                blobs = [*keys_by_blob, *await agent.list_public_keys()]
                body = Message().add_int(len(blobs))
                for blob in blobs:
                    body.add_string(blob).add_string(b"")
                response = SSH_AGENT_IDENTITIES_ANSWER + body.asbytes()
            elif request_type == SSH_AGENTC_SIGN_REQUEST and (
                key := keys_by_blob.get(request.get_binary())
            ):
                data = request.get_binary()
                is_sha256 = request.get_int() & RSA_SIGNATURE_FLAGS["rsa-sha2-256"]
                signature = key.sign_ssh_data(data, "rsa-sha2-256" if is_sha256 else "rsa-sha2-512")
                body = Message().add_string(signature.asbytes())
                response = SSH_AGENT_SIGN_RESPONSE + body.asbytes()
            else:
                response = await agent.send_request(frame)
            _write_frame(writer, response)

"""A non-blocking transport on top of paramiko's blocking API.

Any call on a paramiko channel can block, even `recv` during a key exchange, so the event loop
makes none. Each connection has a worker thread, which logs in and then copies data in both
directions, in addition to paramiko's own thread. Shutting down the socket ends every wait in
both threads, which is how the event loop enforces its timeouts.
"""

import asyncio
import socket
import threading
import time
from collections import deque
from collections.abc import Buffer, Callable, Iterator
from contextlib import contextmanager, suppress

from paramiko import Channel, SSHException

from gridtui.transports.base import MAX_TAIL_BYTES, ByteTransport, TransportReceiver

SOCKET_READ_BYTES = 64 * 1024
BULK_SOCKET_READ_BYTES = 512 * 1024
BULK_THRESHOLD_BYTES = 32 * 1024
COALESCE_SECONDS = 0.001
"""The delay of a read during a bulk transfer. Otherwise each packet would wake three threads."""
CHANNEL_READ_BYTES = 2 * 2**20
"""The channel's whole window. After a partial read, paramiko would move the rest of its buffer."""
CHANNEL_WRITE_BYTES = 32 * 1024 - 64
"""The data in a full packet to OpenSSH. paramiko would copy a longer argument to shorten it."""
MAX_PACKET_BYTES = 256 * 1024
MAX_PACKETS_PER_WRITE = 8
DELIVERY_TIMEOUT_SECONDS = 10


class BufferedSocket(socket.socket):
    """The blocking TCP socket under a paramiko connection, with buffered reads and writes.

    `activity` is set whenever paramiko has consumed all input, so the channel may have new data or
    window space. `Channel.fileno` would signal only the former, and costs two more descriptors.
    """

    def __init__(self, fileno: int) -> None:
        super().__init__(fileno=fileno)
        super().settimeout(None)
        self.activity = threading.Event()
        self.has_received_banner = False
        self.disconnect_reason = ""
        """The text of the server's SSH_MSG_DISCONNECT."""
        self.is_disconnected = False
        """Whether a read has reached EOF, or a read or write has failed."""
        self._read_buffer = memoryview(b"")
        self._transferred_bytes = 0
        """The size of the last read from the socket, and of the writes since."""
        self._unsent_packets: list[bytes] = []
        self._write_lock = threading.Lock()
        self._combining_thread_id: int | None = None
        self._descriptor_lock = threading.Lock()

    def settimeout(self, timeout: float | None) -> None:
        """Ignore paramiko's 0.1 s polling interval, which triples the idle CPU usage."""

    def recv(self, size: int, flags: int = 0) -> bytes:
        """Return up to `size` bytes from the read buffer, refilling it when it is empty."""
        if size > MAX_PACKET_BYTES:
            raise SSHException(f"the server sent a packet of over {MAX_PACKET_BYTES} bytes")
        if not self._read_buffer:
            self._refill_read_buffer()
        data = bytes(self._read_buffer[:size])
        self._read_buffer = self._read_buffer[size:]
        return data

    def _refill_read_buffer(self) -> None:
        self.activity.set()
        is_bulk = self._transferred_bytes >= BULK_THRESHOLD_BYTES
        if is_bulk and self._transferred_bytes < BULK_SOCKET_READ_BYTES:
            time.sleep(COALESCE_SECONDS)
        self._read_buffer = memoryview(b"")
        try:
            data = super().recv(BULK_SOCKET_READ_BYTES if is_bulk else SOCKET_READ_BYTES)
            self._read_buffer = memoryview(data)
        finally:
            self.is_disconnected = not self._read_buffer
        self._transferred_bytes = len(data)

    def send(self, data: Buffer, flags: int = 0) -> int:
        """Send all of `data` after any buffered data, unless this thread combines its writes."""
        with self._write_lock:
            self._unsent_packets.append(bytes(data))
            if threading.get_ident() != self._combining_thread_id:
                packets = b"".join(self._unsent_packets)
                self._unsent_packets.clear()
                self._transferred_bytes += len(packets)
                try:
                    self.sendall(packets, flags)
                except OSError:
                    self.is_disconnected = True
                    raise
        return memoryview(data).nbytes

    @contextmanager
    def combine_writes(self) -> Iterator[None]:
        """Send this thread's packets in one system call when the block ends."""
        self._combining_thread_id = threading.get_ident()
        try:
            yield
        finally:
            self._combining_thread_id = None
            # paramiko's thread finds the failure when it reads.
            with suppress(OSError):
                if self._unsent_packets:
                    self.send(b"")

    def close(self) -> None:
        """Shut down the connection, but keep the descriptor, which another thread may be using."""
        with self._descriptor_lock, suppress(OSError):
            self.shutdown(socket.SHUT_RDWR)
        self.activity.set()

    def release_descriptor(self) -> None:
        """Close the descriptor. Call this only after paramiko has stopped using the socket."""
        with self._descriptor_lock:
            super().close()


class ParamikoTransport(ByteTransport):
    """A ByteTransport over a paramiko channel.

    `send` and `close` run on the event loop, and the other methods in the worker thread.
    """

    def __init__(self, tcp_socket: BufferedSocket, receiver: TransportReceiver) -> None:
        self._socket = tcp_socket
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self._send_queue: deque[bytes] = deque()
        self._unsent_data = memoryview(b"")
        """The rest of the data that was last taken from `_send_queue`."""
        self._stderr_tail = b""
        self._delivery_permit = threading.Semaphore()
        """Applies backpressure, by allowing one chunk at a time to wait for the event loop."""
        self._is_closed = False

    def send(self, data: bytes) -> None:
        if not self._is_closed:
            self._send_queue.append(data)
            self._socket.activity.set()

    def close(self) -> None:
        """Mark the transport closed, and close its socket."""
        self._is_closed = True
        self._socket.close()

    def copy_streams(self, channel: Channel) -> None:
        """Copy data to and from `channel` until it ends or the transport is closed."""
        channel.setblocking(False)
        with suppress(SSHException, OSError, EOFError):
            while not self._is_closed:
                self._socket.activity.clear()
                has_read = self._read_channel(channel)
                with self._socket.combine_writes():
                    has_written = self._write_channel(channel)
                if not has_read and not has_written:
                    self._socket.activity.wait()

    def report_end(self, reason: str) -> None:
        """Close the transport, and pass the end of stderr and `reason` to the receiver."""
        self._call_on_loop(self._deliver_end, self._stderr_tail.decode(errors="replace") + reason)

    def _read_channel(self, channel: Channel) -> bool:
        """Read once from stdout and stderr, and return whether there was data. Raise at EOF."""
        try:
            data = channel.recv(CHANNEL_READ_BYTES)
        except TimeoutError:
            data = None
        if data:
            self._delivery_permit.acquire(timeout=DELIVERY_TIMEOUT_SECONDS)
            self._call_on_loop(self._deliver_data, data)
        if channel.recv_stderr_ready():
            stderr = self._stderr_tail + channel.recv_stderr(CHANNEL_READ_BYTES)
            self._stderr_tail = stderr[-MAX_TAIL_BYTES:]
            return True
        if data == b"":
            raise EOFError
        return bool(data)

    def _write_channel(self, channel: Channel) -> bool:
        """Send only a few packets, so that reads are not starved. Return whether any was sent."""
        for packet_count in range(MAX_PACKETS_PER_WRITE):
            self._unsent_data = self._unsent_data or self._take_queued_data()
            if not self._unsent_data or not channel.send_ready():
                return packet_count > 0
            try:
                sent_bytes = channel.send(bytes(self._unsent_data[:CHANNEL_WRITE_BYTES]))
            except OSError, EOFError:
                # The channel is closed, but may still have output to read.
                sent_bytes = len(self._unsent_data)
            self._unsent_data = self._unsent_data[sent_bytes:]
        return True

    def _take_queued_data(self) -> memoryview:
        """Remove enough from `_send_queue` to fill a packet. A single large item is not copied."""
        parts = []
        size_bytes = 0
        while self._send_queue and size_bytes < CHANNEL_WRITE_BYTES:
            parts.append(self._send_queue.popleft())
            size_bytes += len(parts[-1])
        return memoryview(b"".join(parts))

    def _call_on_loop[T](self, callback: Callable[[T], None], argument: T) -> None:
        try:
            self._loop.call_soon_threadsafe(callback, argument)
        except RuntimeError:  # The event loop is closed.
            self.close()

    def _deliver_data(self, data: bytes) -> None:
        self._delivery_permit.release()
        if not self._is_closed:
            self._receiver.data_received(data)

    def _deliver_end(self, stderr_tail: str) -> None:
        if not self._is_closed:
            self.close()
            self._receiver.connection_lost(stderr_tail)

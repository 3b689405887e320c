"""A loopback TCP proxy that adds latency, and limits nothing else."""

import contextlib
import queue
import socket
import threading
import time

_READ_BYTES = 2**20


class DelayProxy:
    """A context manager that forwards its own `port` to `target_port`, with a round-trip time."""

    def __init__(self, target_port: int, round_trip_seconds: float):
        self._target_port = target_port
        self._delay_seconds = round_trip_seconds / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]

    def __enter__(self):
        _start_thread(self._accept_connections)
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._target_port))
                for source, destination in ((client, server), (server, client)):
                    destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    chunks = queue.SimpleQueue()
                    _start_thread(self._receive_chunks, source, chunks)
                    _start_thread(self._send_chunks, destination, chunks)

    def _receive_chunks(self, source, chunks):
        with contextlib.suppress(OSError):
            while data := source.recv(_READ_BYTES):
                chunks.put((time.monotonic() + self._delay_seconds, data))
        chunks.put(None)

    def _send_chunks(self, destination, chunks):
        with contextlib.suppress(OSError):
            for due_at, data in iter(chunks.get, None):
                time.sleep(max(0, due_at - time.monotonic()))
                destination.sendall(data)
            destination.shutdown(socket.SHUT_WR)


def _start_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()

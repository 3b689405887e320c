"""Corrections to paramiko's packet layer, through its `packetizer_class` parameter."""

from collections import deque

from paramiko import Message, SSHException
from paramiko.common import (
    MSG_CHANNEL_CLOSE,
    MSG_CHANNEL_REQUEST,
    MSG_DISCONNECT,
    MSG_GLOBAL_REQUEST,
    MSG_KEXINIT,
    MSG_NEWKEYS,
)
from paramiko.packet import Packetizer

from gridtui.transports.ssh.paramiko_transport import BufferedSocket

MAX_BANNER_LINE_BYTES = 8192
MAX_DEFERRED_MESSAGES = 64
ANSWERED_MESSAGE_TYPES = (MSG_GLOBAL_REQUEST, MSG_CHANNEL_REQUEST, MSG_CHANNEL_CLOSE)


class SessionPacketizer(Packetizer):
    """Records the banner's arrival and the disconnect reason, which paramiko only logs.

    It also defers the messages that need an answer, such as a keepalive, until a key exchange has
    ended. paramiko would wait for that in the thread that performs the exchange, and time out.
    """

    def __init__(self, tcp_socket: BufferedSocket) -> None:
        super().__init__(tcp_socket)
        self._observed_socket = tcp_socket
        self._is_exchanging_keys = False
        self._deferred_messages: deque[tuple[int, Message]] = deque(maxlen=MAX_DEFERRED_MESSAGES)

    def readline(self, timeout: float) -> str:
        """Read a banner line. paramiko's method has no length limit, and requires valid UTF-8."""
        line = bytearray()
        while not line.endswith(b"\n"):
            if len(line) >= MAX_BANNER_LINE_BYTES:
                # paramiko appends this text to "Error reading SSH protocol banner".
                raise SSHException(f": a line of over {MAX_BANNER_LINE_BYTES} bytes")
            line += self.read_all(1)
        return line.decode(errors="replace").rstrip("\r\n")

    def start_handshake(self, timeout: float) -> None:
        """Record the banner, and start no timer thread: the event loop applies ConnectTimeout."""
        self._observed_socket.has_received_banner = True

    def send_message(self, data: Message) -> None:
        if data.asbytes()[0] == MSG_KEXINIT:
            self._is_exchanging_keys = True
        super().send_message(data)

    def read_message(self) -> tuple[int, Message]:
        if self._deferred_messages and not self._is_exchanging_keys:
            return self._deferred_messages.popleft()
        message_type, message = super().read_message()
        while self._is_exchanging_keys and message_type in ANSWERED_MESSAGE_TYPES:
            self._deferred_messages.append((message_type, message))
            message_type, message = super().read_message()
        if message_type == MSG_NEWKEYS:
            self._is_exchanging_keys = False
        elif message_type == MSG_DISCONNECT:
            fields = Message(message.asbytes())
            _reason_code = fields.get_int()
            self._observed_socket.disconnect_reason = fields.get_binary().decode(errors="replace")
        return message_type, message

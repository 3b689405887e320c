"""An empty FUSE file system that can stop responding, as a hard NFS mount does without its server.

It accepts each request before it withholds the reply, so not even SIGKILL ends a waiting process.
"""

import contextlib
import ctypes
import errno
import os
import select
import struct
import subprocess
import sys
from pathlib import Path

# The structures and operation codes are those of <linux/fuse.h>, protocol 7.22.
_REQUEST_HEADER = struct.Struct("<IIQ")
_REPLY_HEADER = struct.Struct("<IiQ")
_GETATTR, _INIT, _ACCESS = 3, 26, 34
_FORGET, _INTERRUPT, _BATCH_FORGET = 2, 36, 42
_ROOT_MODE = 0o40755
_REPLY_BODIES = {
    _INIT: struct.pack("<II12xI", 7, 22, 4096),
    _GETATTR: struct.pack("<16xQ52xII20x", 1, _ROOT_MODE, 2),
    _ACCESS: b"",
}


class HungMount:
    """The file system at `directory`, visible to commands that are run with `command_prefix`."""

    def __init__(self, directory: Path):
        from tests.support.prerequisites import require_prerequisite

        can_mount = os.getuid() == 0 and os.path.exists("/dev/fuse")
        require_prerequisite(can_mount, "root and /dev/fuse, to mount a file system")
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._server = subprocess.Popen(
            ["unshare", "-m", sys.executable, "-IS", __file__, directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self.set_hung(False)
        enter_script = f'exec nsenter -m -t {self._server.pid} env -C "$PWD" "$@"'
        self.command_prefix = ["sh", "-c", enter_script, "sh"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.communicate()

    def set_hung(self, is_hung):
        """Start to withhold replies, or send all withheld replies and respond again."""
        self._server.stdin.write(b"1" if is_hung else b"0")
        assert self._server.stdout.read(1), "the FUSE server has exited"


def _send_reply(device_fd, request):
    _, opcode, request_id = _REQUEST_HEADER.unpack_from(request)
    if opcode not in (_FORGET, _INTERRUPT, _BATCH_FORGET):
        body = _REPLY_BODIES.get(opcode, b"")
        error = 0 if opcode in _REPLY_BODIES else -errno.ENOENT
        header = _REPLY_HEADER.pack(_REPLY_HEADER.size + len(body), error, request_id)
        with contextlib.suppress(FileNotFoundError):
            os.write(device_fd, header + body)


def _serve_requests(directory):
    """Mount the file system, and serve it until standard input closes."""
    device_fd = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
    options = b"fd=%d,rootmode=40000,user_id=0,group_id=0" % device_fd
    if ctypes.CDLL(None).mount(b"hung", os.fsencode(directory), b"fuse", 0, options):
        sys.exit(f"{directory} cannot be mounted")
    _send_reply(device_fd, os.read(device_fd, 2**20))
    requests = []
    command = b"0"
    while command:
        if 0 in select.select([0, device_fd], [], [])[0]:
            command = os.read(0, 1)
            os.write(1, command)
        with contextlib.suppress(BlockingIOError):
            requests.append(os.read(device_fd, 2**20))
        while requests and command == b"0":
            _send_reply(device_fd, requests.pop(0))


if __name__ == "__main__":
    _serve_requests(sys.argv[1])

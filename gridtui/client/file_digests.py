"""Records which files a job was read from, so that a change to one can be detected."""

import os
lazy import hashlib

from gridtui.client.paths import make_absolute


class FileDigests:
    """The SHA-256 of each regular file that has been read."""

    def __init__(self) -> None:
        self.by_path: dict[str, str] = {}
        self.has_stream = False
        """Whether something was read that cannot be read again, such as a pipe."""

    def record_file(self, path: str, data: bytes) -> bytes:
        """Record that `data` was read from `path`, and return it."""
        if path == "-" or path.startswith(("/dev/fd/", "/dev/stdin")) or not os.path.isfile(path):
            self.has_stream = True
        else:
            self.by_path[make_absolute(path)] = hashlib.sha256(data).hexdigest()
        return data

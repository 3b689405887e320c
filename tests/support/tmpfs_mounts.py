"""Small tmpfs file systems in a private mount namespace, for disk-full tests."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.prerequisites import require_prerequisite

_MOUNT_SCRIPT = (
    'for d do mount -t tmpfs -o "size=$0" small "$d" || exit; done; echo ready; exec cat'
)


class TmpfsMounts:
    """An empty tmpfs at each of `directories`, visible to commands run with `command_prefix`."""

    def __init__(self, *directories: Path, size="8m", command_prefix=()):
        can_mount = os.getuid() == 0 and subprocess.run(["unshare", "-m", "true"]).returncode == 0
        require_prerequisite(can_mount, "root and mount namespaces, to mount a tmpfs")
        for directory in directories:
            directory.mkdir(parents=True, exist_ok=True)
        self._namespace_process = subprocess.Popen(
            [*command_prefix, "unshare", "-m", "sh", "-c", _MOUNT_SCRIPT, size, *directories],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._namespace_process.stdout.readline() == b"ready\n"
        # nsenter resets the working directory, so `env -C` restores it.
        enter_script = f'exec nsenter -m -t {self._namespace_process.pid} env -C "$PWD" "$@"'
        self.command_prefix = ["sh", "-c", enter_script, "sh"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._namespace_process.communicate()

    def resolve_path(self, path: Path) -> Path:
        """Return the path through which this process can access `path` in the namespace."""
        return Path(f"/proc/{self._namespace_process.pid}/root{path}")

    def fill_disk(self, directory: Path):
        """Write a filler file in `directory` until its file system is full."""
        with (
            suppress(OSError),
            open(self.resolve_path(directory) / "filler", "ab", buffering=0) as filler,
        ):
            while True:
                filler.write(bytes(2**20))

    def free_disk(self, directory: Path):
        """Delete the file that `fill_disk` wrote."""
        (self.resolve_path(directory) / "filler").unlink(missing_ok=True)

"""A user's home directory and `gridtui` command, and the fixture's file format.

This module imports nothing from gridtui, so it drives any version. A fixture directory holds:

- `store.sql`: a dump of the store.
- `files.json`: the mode, modification time and content of every other file in the home directory.
- `runner.zip`: the runner's source, as the batch spool held it, without bytecode.
- `sent_frames.json`: the frames that the engine sent to the runner of node `live`.
- `expected.json`: the standard output of each query command, run on the restored fixture.
"""

import fcntl
import hashlib
import json
import os
import re
import select
import sqlite3
import struct
import subprocess
import sys
import termios
from contextlib import closing, contextmanager
from pathlib import Path

import pyte

from tests.support.polling import wait_until
from tests.support.process_stats import kill_processes_by_variable, read_stat_fields

FIXTURE_DIRECTORY = Path(__file__).with_name("release_0c22ad9")
FIXTURE_HOME = "/home/operator"
FIXTURE_BOOT_ID = "00000000-0000-4000-8000-000000000001"
BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
FRAME_HEADER = struct.Struct(">II")
TIMEOUT_SECONDS = 30

# The ids of the fixture's jobs that the tests name.
GRID_JOB = 2
FLOW_JOB = 4
HELD_JOB = 11
QUEUED_JOB = 12
ACTIVE_GRID_JOB = 13
ENDED_UNCOLLECTED_JOB = 14
RUNNING_JOB = 15
FETCH_JOB = 16
BATCH_UNCOLLECTED_JOB = 17
BATCH_PENDING_JOB = 18


def decode_frames(data):
    """Return each runner protocol frame in `data` as a dict of its messages and its blob."""
    frames = []
    while data:
        text_size, blob_size = FRAME_HEADER.unpack_from(data)
        text_end = FRAME_HEADER.size + text_size
        messages = json.loads(data[FRAME_HEADER.size : text_end])
        blob = data[text_end : text_end + blob_size]
        frames.append({"messages": messages, "blob": blob.decode()})
        data = data[text_end + blob_size :]
    return frames


def encode_frame(frame):
    text = json.dumps(frame["messages"], separators=(",", ":")).encode()
    blob = frame["blob"].encode()
    return FRAME_HEADER.pack(len(text), len(blob)) + text + blob


def decode_content(entry):
    """Return the bytes of the file that `entry` of files.json describes."""
    if "frames" in entry:
        return entry["prefix"].encode() + b"".join(map(encode_frame, entry["frames"]))
    if "zero_bytes" in entry:
        return bytes(entry["zero_bytes"])
    if "copy_of" in entry:
        return (FIXTURE_DIRECTORY / entry["copy_of"]).read_bytes()
    return os.fsencode("".join(entry["lines"]))


def get_path_digest(path, length):
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:length]


class Console:
    """The screen and keyboard of a console that runs on a pseudo-terminal."""

    def __init__(self, descriptor):
        self._descriptor = descriptor
        self._screen = pyte.Screen(120, 40)
        self._stream = pyte.ByteStream(self._screen)

    def send_keys(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_screen(self):
        while select.select([self._descriptor], [], [], 0)[0]:
            # pyte does not parse the sequences of the kitty keyboard protocol.
            self._stream.feed(re.sub(rb"\x1b\[[<>=?]\d*u", b"", os.read(self._descriptor, 65536)))
        return "\n".join(self._screen.display)

    def wait_for_text(self, text):
        wait_until(lambda: text in self.read_screen(), lambda: f"{text!r}:\n{self.read_screen()}")

    def wait_until(self, predicate):
        """Wait for `predicate` while reading output, so that the console never blocks."""
        wait_until(
            lambda: self.read_screen() and predicate(),
            lambda: f"the condition:\n{self.read_screen()}",
        )


class Installation:
    """Runs `executable` with an environment that refers only to the directory `home`."""

    def __init__(self, executable, home):
        self.executable = executable
        self.home = home
        self.project_directory = home / "project"
        self.state_directory = home / ".local/state/gridtui"
        self.environment = {
            "HOME": str(home),
            "PATH": f"{home}/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "GRIDTUI_SITE_CONFIG": str(home / "site.toml"),
        }
        self._replacements = {}
        self._children = []

    def start_process(self, *command, environment=None, **options):
        """Start `command` in the project directory. `kill_processes` reaps it."""
        process = subprocess.Popen(
            [os.fspath(word) if isinstance(word, Path | bytes) else str(word) for word in command],
            cwd=self.project_directory,
            env=self.environment | (environment or {}),
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL, "umask": 0o022} | options,
        )
        self._children.append(process)
        return process

    def run_command(self, *arguments, expected_status=0, **options):
        """Run gridtui with `arguments`, and return its standard output."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.start_process(self.executable, *arguments, **pipes, **options)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        if expected_status is not None:
            assert process.returncode == expected_status, (arguments, process.returncode, stderr)
        return os.fsdecode(stdout)

    def get_subjobs(self, job_id):
        return json.loads(self.run_command("status", "--json", job_id))["subjobs"]

    def wait_for_states(self, job_id, *states):
        """Wait until the subjobs of `job_id` are in `states`, in order."""
        wait_until(
            lambda: tuple(subjob["state"] for subjob in self.get_subjobs(job_id)) == states,
            lambda: f"states {states}:\n{self.run_command('status', job_id)}",
        )

    def wait_for_recovery(self):
        """Wait until the engine has collected every result that the fixture holds."""
        (self.home / "running").touch()
        job_ids = ENDED_UNCOLLECTED_JOB, RUNNING_JOB, FETCH_JOB, BATCH_UNCOLLECTED_JOB
        self.run_command("wait", *job_ids, expected_status=None)

    def start_batch_job(self, job_id):
        """Start the script that the stand-in sbatch received for the gridtui job `job_id`."""
        scheduler_id = self.get_scheduler_id(job_id)
        script = self.home / f"cluster/{scheduler_id}.script"
        return self.start_process("bash", script, environment={"SLURMD_NODENAME": "compute1"})

    def get_scheduler_id(self, job_id):
        return 101 + job_id - BATCH_UNCOLLECTED_JOB

    @contextmanager
    def open_console(self, *arguments):
        """Yield a `Console`, and then kill it, which leaves its drafts."""
        master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        streams = {"stdin": slave, "stdout": slave, "stderr": slave}
        process = self.start_process(self.executable, "console", *arguments, **streams)
        try:
            yield Console(master)
        finally:
            process.kill()
            process.wait()
            os.close(master)
            os.close(slave)

    def kill_processes(self):
        """Kill the processes that this installation started, directly or not."""
        # Engines, runners and subjobs leave their sessions, but all inherit this unique HOME.
        pids = kill_processes_by_variable(f"HOME={self.home}")
        wait_until(lambda: all(read_stat_fields(pid)[:1] in ([], ["Z"]) for pid in pids))
        for process in self._children:
            with process:
                process.kill()

    def read_fixture_text(self, name):
        """Return the fixture file `name`, with the paths and ids of this installation."""
        text = (FIXTURE_DIRECTORY / name).read_text(encoding="utf-8")
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text

    def restore_fixture(self):
        """Write the fixture to `home`, as if it had been created there since the last boot."""
        self._replacements = self._build_replacements()
        entries = json.loads(self.read_fixture_text("files.json"))
        self.home.mkdir(exist_ok=True)
        for name, entry in entries.items():
            if entry.get("directory"):
                (self.home / name).mkdir()
            else:
                (self.home / name).write_bytes(decode_content(entry))
        # A transfer resumes only if the modes and modification times of its files are unchanged.
        for name, entry in entries.items():
            (self.home / name).chmod(int(entry["mode"], 8))
            os.utime(self.home / name, ns=(entry["mtime_ns"], entry["mtime_ns"]))
        with closing(sqlite3.connect(self.state_directory / "store.sqlite")) as database:
            database.executescript(self.read_fixture_text("store.sql"))
        (self.home / "bin/python3").symlink_to(os.path.realpath(sys.executable))

    def _build_replacements(self):
        replacements = {
            FIXTURE_HOME: str(self.home),
            # The SQL dump has paths of type BLOB in hexadecimal.
            FIXTURE_HOME.encode().hex().upper(): os.fsencode(self.home).hex().upper(),
            FIXTURE_BOOT_ID: BOOT_ID_PATH.read_text().strip(),
        }
        # Drafts and the manifests of sent files are named after a digest of their absolute paths.
        for name in ("project/close.placement", ".local/state/gridtui/scratchpad.flow"):
            old_digest = get_path_digest(f"{FIXTURE_HOME}/{name}", 24)
            replacements[old_digest] = get_path_digest(self.home / name, 24)
        for name in ("load.sh", "tool.sh"):
            old_digest = get_path_digest(f"{FIXTURE_HOME}/project/./{name}", 16)
            replacements[old_digest] = get_path_digest(f"{self.home}/project/./{name}", 16)
        # A runner kills the processes that carry its journal's id, so copies must not share one.
        files_text = (FIXTURE_DIRECTORY / "files.json").read_text(encoding="utf-8")
        for journal_id in re.findall(r"gridtui-journal 1 ([0-9a-f]{12})", files_text):
            replacements[journal_id] = os.urandom(6).hex()
        return replacements

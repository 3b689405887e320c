"""Sampling of the CPU time and memory of real process trees."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

from gridtui.runner.process.usage import MemoryMonitor, measure_memory_bytes, sample_process_tree
from tests.support.cli_environment import wait_until

MEBIBYTE = 2**20


@contextmanager
def run_python(script):
    """Start `script`, and yield its process once it has printed a line."""
    argv = [sys.executable, "-uSc", f"import mmap, os, signal, sys, threading\n{script}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, **pipes, bufsize=0, start_new_session=True) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_shared_pages_count_once_until_they_are_copied():
    script = """
data = bytearray(b"x") * (64 << 20)
for _ in range(3):
    if not os.fork():
        os.read(0, 1)
        data[::4096] = bytes(len(data) // 4096)
        os.write(1, b"copied\\n")
        signal.pause()
print("forked")
signal.pause()
"""
    with run_python(script) as process:
        monitor = MemoryMonitor(150 * MEBIBYTE)
        assert sample_process_tree([process.pid]).resident_bytes > 256 * MEBIBYTE
        assert monitor.find_excess([process.pid]) is None
        assert 64 * MEBIBYTE < monitor.peak_bytes < 100 * MEBIBYTE

        # Copying changes no process's resident size.
        process.stdin.write(b"123")
        for _ in range(3):
            process.stdout.readline()
        assert 256 * MEBIBYTE < monitor.find_excess([process.pid]) < 300 * MEBIBYTE


def test_mapped_file_is_not_counted_but_shared_memory_is():
    # /tmp may be a tmpfs, whose files are shared memory.
    script = """
import tempfile
with tempfile.TemporaryFile(dir="/var/tmp") as file:
    file.truncate(32 << 20)
    mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
shared = mmap.mmap(-1, 32 << 20)
shared[::4096] = bytes(len(shared) // 4096)
print(sum(mapping[::4096]))
signal.pause()
"""
    with run_python(script) as process:
        usage = sample_process_tree([process.pid])
        assert 32 * MEBIBYTE < measure_memory_bytes(usage) < 60 * MEBIBYTE < usage.resident_bytes


def test_children_of_threads_and_reaped_cpu_time_are_counted():
    script = """
import subprocess
subprocess.run([sys.executable, "-Sc", "import time\\nwhile time.process_time() < 0.1: pass"])
def start_child():
    print(subprocess.Popen(["sleep", "600"]).pid)
    signal.pause()
threading.Thread(target=start_child).start()
"""
    with run_python(script) as process:
        usage = sample_process_tree([process.pid])
        assert len(usage.processes) == 2
        assert usage.cpu_seconds >= 0.08


def test_child_of_vfork_is_not_counted_twice(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    # The child blocks in opening the FIFO, before its exec.
    script = f"""
data = bytearray(b"x") * (64 << 20)
print("allocated")
actions = [(os.POSIX_SPAWN_OPEN, 0, {str(tmp_path / "fifo")!r}, os.O_RDONLY, 0)]
os.posix_spawn("/bin/true", ["true"], {{}}, file_actions=actions)
"""
    with run_python(script) as process:

        def is_counted_once():
            usage = sample_process_tree([process.pid])
            return len(usage.processes) == 2 and measure_memory_bytes(usage) < 100 * MEBIBYTE

        wait_until(is_counted_once)


def test_ended_process_has_no_usage():
    with run_python("print()") as process:
        pass
    assert sample_process_tree([process.pid]).processes == []

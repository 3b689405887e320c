"""The samples that a runner takes of running attempts and of its node, on request."""

import sys

import pytest

from gridtui.runner.attempt_sampling import find_last_line
from gridtui.runner.shared import protocol
from gridtui.runner.shared.sizes import MEBIBYTE
from tests.support.hung_mount import HungMount
from tests.support.polling import wait_until

# An orphan in a session of its own fills 60 MiB and forks, so that three processes share it.
ORPHAN_SCRIPT = """
import os, time
if os.fork(): os._exit(0)
os.setsid()
data = b"x" * (60 << 20)
if os.fork() and os.fork():
    while time.process_time() < 0.2: pass
    print("loading\\r\\x1b[32mready\\x1b[0m\\n", flush=True)
time.sleep(600)
"""


def request_samples(harness, *attempt_ids):
    """Send one request, and return the samples that have arrived since the previous call."""
    connection = harness.connection
    connection.send_messages(protocol.AttemptUsageRequest(list(attempt_ids)))
    connection.wait_until_processed()
    samples = []
    while any(type(item) is protocol.AttemptUsageReport for item in connection.received_messages):
        samples += connection.expect_message(protocol.AttemptUsageReport).samples
    return [protocol.AttemptSample(*fields) for fields in samples]


def wait_for_last_line(harness, attempt_ids, last_line):
    def find_samples():
        return [s for s in request_samples(harness, *attempt_ids) if s.last_line == last_line]

    return wait_until(find_samples, f"a sample with the last line {last_line!r}")[0]


def test_sample_covers_orphans_and_counts_shared_memory_once(runner):
    script = '"$0" -c "$1"; exec sleep 600'
    attempt_id = runner.start_attempt(["sh", "-c", script, sys.executable, ORPHAN_SCRIPT])
    wait_for_last_line(runner, [attempt_id], "ready")
    # The first such sample may have measured the processes before the line was printed.
    sample = wait_for_last_line(runner, [attempt_id], "ready")
    assert 60 * MEBIBYTE < sample.memory_bytes < 100 * MEBIBYTE
    assert sample.cpu_seconds >= 0.15 and sample.silent_seconds is not None
    runner.connection.send_messages(protocol.NodeUsageRequest())
    report = runner.connection.expect_message(protocol.NodeUsageReport)
    assert 0 < report.busy_ticks <= report.total_ticks
    assert 60 * MEBIBYTE < report.used_memory_bytes < report.total_memory_bytes


@pytest.mark.parametrize(
    "replacement", ["mv private/file out/file", "mv out old; ln -s private out"]
)
def test_last_line_is_never_that_of_another_file_at_the_output_path(runner, replacement):
    attempt_id = runner.start_attempt(
        f"mkdir private; echo secret > private/file; {replacement}; echo $$ > pid; "
        "until [ -e go ]; do sleep 0.02; done; exit 1",
        output_path_template="$dir/out/file",
    )
    runner.wait_for_pid_file("pid")
    assert wait_until(lambda: request_samples(runner, attempt_id))[0].last_line == ""
    (runner.work_directory / "go").touch()
    assert runner.wait_for_attempt_end(attempt_id).last_line == ""


@pytest.mark.parametrize("node", ["current"], indirect=True)
def test_hung_output_path_delays_neither_the_supervisor_nor_another_job(node, tmp_path):
    with HungMount(tmp_path / "mount") as mount:
        node.connect_runner(mount.command_prefix)
        mount.set_hung(True)
        hung_id = node.start_attempt(
            f"mv out old; ln -s {mount.directory}/gone out; echo $$ > pid; exec sleep 600",
            output_path_template="$dir/out/file",
        )
        node.wait_for_pid_file("pid")
        other_id = node.start_attempt("echo working; exec sleep 600", job_id=8)
        for _ in range(2):
            wait_for_last_line(node, [hung_id, other_id], "working")
        assert hung_id not in [sample.attempt_id for sample in request_samples(node, hung_id)]
        assert node.run_attempt("true").exit_status == 0
        mount.set_hung(False)
        assert wait_for_last_line(node, [hung_id], "").attempt_id == hung_id


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"", ""),
        (b"first\r\nsecond\r\n\r\n", "second"),
        (b"10%\r20%\r", "20%"),
        (b"a\n\tb\tc", "b c"),
        (b"\xff ok", "\ufffd ok"),
        (b"x" * 999, "x" * 200),
    ],
)
def test_last_line(data, expected):
    assert find_last_line(data) == expected

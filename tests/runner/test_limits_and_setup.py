"""The submitter's limits and the queue's setup in a worker, on each version of Python."""

import os
import resource
import subprocess
from pathlib import Path

from gridtui.runner.process.child_limits import parse_proc_limits, spawn_with_limits
from gridtui.runner.shared import protocol
from gridtui.runner.shared.process_limits import UNLIMITED, ProcessLimits, read_process_limits
from tests.support.polling import wait_until
from tests.support.runner_processes import kill_processes


def test_each_job_gets_its_own_limits(runner):
    own_limits = read_process_limits()
    for job_id, (stack_kib, cpu_seconds, niceness) in enumerate([(4000, 99, 19), (9000, 500, 18)]):
        resource_limits = {"STACK": (stack_kib * 1024,) * 2, "CPU": (cpu_seconds, UNLIMITED)}
        niceness = max(niceness, own_limits.niceness)
        limits = ProcessLimits(resource_limits, niceness, own_limits.cpu_ids[:1])
        script = "ulimit -s; ulimit -H -s; ulimit -t; nice; nproc"
        output = runner.run_and_read_output(script, job_id=job_id, process_limits=limits)
        assert list(map(int, output.split())) == [stack_kib, stack_kib, cpu_seconds, niceness, 1]


def test_resource_that_the_runners_python_lacks_is_ignored(runner):
    limits = ProcessLimits({"UNKNOWN": (1, 1), "STACK": (4000 * 1024,) * 2})
    assert runner.run_and_read_output("ulimit -s", process_limits=limits) == "4000\n"


def test_limit_that_the_runner_cannot_raise_is_reported_once(node):
    drop_privilege = ["setpriv", "--bounding-set=-sys_resource"] if os.getuid() == 0 else []
    node.connect_runner([*drop_privilege, "sh", "-c", 'ulimit -s 4000; exec "$@"', "sh"])
    limits = ProcessLimits({"STACK": (UNLIMITED, UNLIMITED)})
    for _ in range(2):
        assert node.run_and_read_output("ulimit -s", process_limits=limits) == "4000\n"
    message = node.connection.expect_message(protocol.UserMessage)
    assert "ulimit -s 4000, not unlimited, because the runner of Node1" in message.text
    assert protocol.UserMessage not in map(type, node.connection.received_messages)


def test_hook_has_the_setup_after_its_worker_is_killed(runner):
    attempt_id = runner.start_attempt(
        "echo $$ >pid; until [ -e go ]; do sleep 0.02; done; echo $A $(ulimit -s) >command",
        base_env={"PATH": os.defpath},
        setup_lines=["export A=é", "ulimit -s 3000"],
        hooks={"post_exec": "echo $A $(ulimit -s) >hook"},
    )
    runner.wait_for_pid_file("pid")
    wait_until(lambda: runner.connection.expect_message(protocol.AttemptProgress).trace.pid)
    kill_processes(runner.list_worker_pids())
    (runner.work_directory / "go").touch()
    assert runner.wait_for_attempt_end(attempt_id).exit_status == 0
    for name in "command", "hook":
        assert (runner.work_directory / name).read_text() == "é 3000\n"


def test_child_gets_hard_limit_if_python_lacks_prlimit(monkeypatch):
    monkeypatch.delattr(resource, "prlimit")
    limit = (3000 * 1024, 4000 * 1024)
    children = []

    def spawn_child():
        children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        return children[0].pid

    try:
        pid = spawn_with_limits(spawn_child, {"STACK": limit})
        assert parse_proc_limits(Path(f"/proc/{pid}/limits").read_bytes())["STACK"] == limit
    finally:
        children[0].communicate()


def test_setup_that_ends_its_shell_is_a_failure(runner):
    result = runner.run_attempt("true", base_env={}, setup_lines=["exit 0"])
    assert result.end_reason == protocol.EndReason.LAUNCH_FAILED
    assert "ended the shell" in result.end_message

"""The engine is independent of its starter, and stays usable at the limits of its resources."""

import os
import resource
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from gridtui.errors import EngineError
from gridtui.protocol.requests import WatchRequest
from tests.support import blocking_job
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment, is_process_alive
from tests.support.polling import wait_until


def build_ulimit_prefix(*options):
    commands = "".join(f"ulimit {option} && " for option in options)
    return ["sh", "-c", commands + 'exec "$@"', "sh"]


def test_engine_started_by_a_subjob_outlives_its_end_and_its_cancel(cli_env, tmp_path):
    with CliEnvironment(tmp_path / "inner") as inner:
        variables = [f"{name}={value}" for name, value in inner.env.items()]
        start_command = ["env", *variables, GRIDTUI_EXECUTABLE, "engine", "start"]
        cli_env.run_cli("run", "--", *start_command)
        assert inner.run_cli_json("engine", "status")["running"]
        inner.run_cli("engine", "stop")

        script = '"$@" && touch started && sleep 1000'
        job = cli_env.submit_detached("run", "--", "sh", "-c", script, "sh", *start_command)
        wait_until((cli_env.work_directory / "started").exists)
        pid = inner.get_engine_pid()
        cli_env.run_cli("cancel", "--now", job)
        cli_env.run_cli("wait", job, expected_exit_code=3)
        assert is_process_alive(pid)
        inner.run_cli("run", "--", "true")


def test_engine_drops_its_starters_soft_limits_cpu_mask_and_variables(cli_env):
    cpus = os.sched_getaffinity(0)
    prefix = [*build_ulimit_prefix("-Sn 200", "-Sv 3000000"), "taskset", "-c", str(min(cpus))]
    env = {"TOKEN": "hunter2", "AWS_PROFILE": "kept", "GRIDTUI_KEEP_ENV": "AWS_*"}
    result = cli_env.run_cli("run", "--", "sh", "-c", "ulimit -Sn", command_prefix=prefix, env=env)
    assert result.stdout == "200\n"
    pid = cli_env.get_engine_pid()
    assert os.sched_getaffinity(pid) >= cpus
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_AS):
        assert resource.prlimit(pid, limit) == (resource.getrlimit(limit)[1],) * 2
    assert b"AWS_PROFILE=kept" in Path(f"/proc/{pid}/environ").read_bytes()
    environments = []
    for pid in cli_env.list_process_ids():
        # An idle worker may exit during the scan.
        with suppress(FileNotFoundError, ProcessLookupError):
            environments.append(Path(f"/proc/{pid}/environ").read_bytes())
    # These include the engine, its watchdog and the local runner.
    assert len(environments) >= 3 and b"hunter2" not in b"".join(environments)


@pytest.mark.parametrize(("ulimit_option", "waiter_count"), [("-n 1024", 256), ("-Sn 256", 400)])
def test_operations_and_notify_get_through_many_waiters(cli_env, ulimit_option, waiter_count):
    cli_env.run_cli("engine", "start", command_prefix=build_ulimit_prefix(ulimit_option))
    job = blocking_job.submit_job(cli_env, "A,local", options=["--notify=touch notified"])
    request = WatchRequest(int(job))
    with ExitStack() as stack:
        streams = [cli_env.client.watch_changes(request) for _ in range(waiter_count)]
        watches = [iter(stack.enter_context(stream)) for stream in streams]
        assert all(next(watch).jobs for watch in watches)
        if ulimit_option == "-n 1024":
            message = cli_env.run_cli("wait", job, expected_exit_code=4).stderr
            assert "256 clients are waiting" in message and f"Job {job} continues" in message
            surplus = [cli_env.client.watch_changes(request) for _ in range(400)]
            for stream in surplus:
                with stream, pytest.raises(EngineError, match="clients are waiting"):
                    next(iter(stream))
        cli_env.run_cli("cancel", job)
        wait_until((cli_env.work_directory / "notified").exists)
        for watch in watches:
            assert any(view.ended_at for update in watch for view in update.jobs)
        cli_env.run_cli("engine", "stop")

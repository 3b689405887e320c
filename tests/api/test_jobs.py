"""The Python API against a real engine."""

import asyncio
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

import gridtui
from gridtui.client import watch

GATED_COMMAND = (
    'until [ -e {n}.go ]; do sleep 0.03; done; echo "twice=$(({n} * 2))" > $GRIDTUI_OUTPUT'
)


@pytest.fixture
def api_env(cli_env, monkeypatch):
    """Give this process the environment and the working directory of `cli_env`."""
    monkeypatch.chdir(cli_env.work_directory)
    with mock.patch.dict(os.environ, cli_env.env, clear=True):
        yield cli_env


def test_sweep_is_submitted_inspected_and_rerun(api_env):
    api_env.write_script(
        "work", 'echo "n=$1" > "$GRIDTUI_OUTPUT"; printf "$1\\377"; [ $1 != "$BAD" ]'
    )
    job = gridtui.submit(
        kind="sweep",
        name="trial",
        params={"n": range(3)},
        command=[Path("work"), "{n}"],
        env={"BAD": 1},
        time_limit=timedelta(minutes=5),
    )
    status = job.wait()
    assert (status.state, status.exit_code) == ("failed", 1)
    assert status.counts == {"succeeded": 2, "failed": 1}
    assert status == job.get_status() == job.wait(timeout=0)
    assert job.get_results() == api_env.run_cli_json("results", job.id)
    assert job.get_stats(job) == api_env.run_cli_json("stats", job.id, "--against", job.id)
    assert [row["output_n"] for row in job.get_results()] == ["0", "1", "2"]
    assert job.read_output().encode(errors="surrogateescape") == b"0\xff1\xff2\xff"
    assert job.read_output("n=1") == "1\udcff"
    assert gridtui.list_jobs(state="failed", name="trial") == [job] == [gridtui.get_job("trial")]
    assert gridtui.list_jobs(state="running") == gridtui.list_jobs(name="other") == []

    job.rerun(env={"BAD": "none"}, note="fixed")
    assert job.wait().state == "succeeded"
    attempt_counts = [row.attempt_count for row in api_env.get_subjob_rows(job.id).values()]
    assert attempt_counts == [1, 2, 1]
    for call, message in [
        (lambda: gridtui.get_job("trail"), 'Did you mean "trial"'),
        (lambda: gridtui.list_jobs(state="faild"), 'Did you mean "failed"'),
        (lambda: job.read_output("n=9"), 'no subjob "n=9"'),
        (lambda: job.read_output(stream="stdout"), "set err"),
        (lambda: job.rerun(nodes="n1"), 'unknown key "nodes"'),
        (lambda: job.cancel(["n=1", "n=9"]), "no subjob"),
        (lambda: job.wait("1h"), "timeout must be seconds"),
        (job.rerun, "nothing to rerun"),
    ]:
        with pytest.raises(gridtui.GridtuiError, match=message):
            call()


def test_timeout_leaves_job_running_and_iteration_survives_engine_restart(api_env):
    job = gridtui.submit(
        kind="sweep", params={"n": [1, 2, 3]}, command=GATED_COMMAND, max_running=3
    )
    with pytest.raises(TimeoutError, match=r"did not end in 0\.01 s"):
        job.wait(timedelta(milliseconds=10))
    with pytest.raises(gridtui.WaitTimeoutError):
        list(job.iter_completed(timeout=0))
    job.cancel([])
    assert job.get_status().reason is None
    rows = job.iter_completed()
    api_env.write_file("1.go", "")
    assert next(rows)["twice"] == "2"
    api_env.kill_engine()
    api_env.write_file("2.go", "")
    assert next(rows)["twice"] == "4"
    job.cancel("n=3", now=True)
    assert [(row["name"], row["state"]) for row in rows] == [("n=3", "cancelled")]
    api_env.kill_engine()
    assert [row["twice"] for row in job.get_results()] == ["2", "4", None]


@pytest.mark.parametrize("has_timed_out", [False, True])
def test_iteration_yields_subjobs_whose_end_no_update_reported(api_env, monkeypatch, has_timed_out):
    def follow_without_updates(*_, **__):
        if has_timed_out:
            raise gridtui.WaitTimeoutError("timeout")
        return iter([])

    job = gridtui.submit(kind="sweep", params={"n": [1, 2]}, command="true")
    job.wait()
    monkeypatch.setattr("gridtui.api.job.follow_job_to_end", follow_without_updates)
    assert sorted(row["n"] for row in job.iter_completed()) == ["1", "2"]


def test_timeout_applies_while_engine_is_stopped(api_env, monkeypatch):
    monkeypatch.setattr(watch, "_RESTART_TIMEOUT_SECONDS", 3600)
    job = gridtui.submit(command="true", hold=True)
    assert job.read_output() == ""
    start_timer = threading.Timer.start

    def stop_engine_and_start_timer(timer):
        if timer.interval == 0.25:
            api_env.client.stop_engine()
        start_timer(timer)

    monkeypatch.setattr(threading.Timer, "start", stop_engine_and_start_timer)
    with pytest.raises(gridtui.WaitTimeoutError):
        job.wait(0.25)
    assert not api_env.client.can_reconnect()


async def test_calls_work_from_threads_and_inside_an_event_loop(api_env):
    def run_task(number):
        job = gridtui.submit(command=["echo", number])
        job.wait(timeout=120)
        return job.read_output()

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(run_task, range(4))) == ["0\n", "1\n", "2\n", "3\n"]
    assert (run_task(4), await asyncio.to_thread(run_task, 5)) == ("4\n", "5\n")


def test_job_file_gets_overrides_and_the_current_umask(api_env):
    Path("project").mkdir()
    Path("project/job.toml").write_text('kind = "task"\ncommand = "cat > copy"\nname = "a"')
    Path("input").write_text("data")
    previous_umask = os.umask(0o027)
    try:
        with pytest.warns(UserWarning, match="^partition = gpu has no effect") as caught:
            job = gridtui.submit_file(
                Path("project/job.toml"), name="b", stdin=Path("input"), partition="gpu"
            )
    finally:
        os.umask(previous_umask)
    assert (job.wait().name, caught[0].filename) == ("b", __file__)
    copy = Path("project/copy")
    assert (copy.read_text(), stat.S_IMODE(copy.stat().st_mode)) == ("data", 0o640)


def test_split_output_is_joined_without_standard_error(api_env):
    text = "".join(f"{number}\n" for number in range(100_000))
    Path("numbers").write_text(text)
    job = gridtui.submit(kind="split", file="numbers", parts=2, command="cat; echo note >&2")
    job.wait()
    assert job.read_output(stream="stdout") == text
    assert job.read_output(0, stream="stderr") == "note\n"

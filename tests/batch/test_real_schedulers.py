"""Behaviour common to a real Slurm and a real Grid Engine."""

import re
import stat

from tests.support.array_scripts import (
    BLOCKING_SCRIPT,
    TWO_ROUNDS_EXPECTED_LINES,
    TWO_ROUNDS_SCRIPT,
)
from tests.support.cli_environment import wait_until


def submit_packed_array(cli_env, *options, count=4):
    """Submit one batch job that runs two blocking tasks at a time, and return the job's ID."""
    task = cli_env.write_script("task", BLOCKING_SCRIPT)
    job_id = cli_env.submit_detached(
        "array", "--count", count, "--th:g=2", "--th:m=1", *options, task
    )
    wait_until(lambda: len(cli_env.read_lines("began")) == 2, "two tasks to begin")
    cli_env.wait_for_state(f"{job_id}.1", "running")
    return job_id


def test_array_without_queue_runs_on_detected_scheduler(cluster_env):
    cli_env = cluster_env
    cli_env.write_config()
    result = cli_env.run_cli("array", "--th:g=2", cli_env.write_script("client", TWO_ROUNDS_SCRIPT))
    assert f"goes to {cli_env.scheduler.name}" in result.stderr
    assert sorted(cli_env.read_lines("ran")) == TWO_ROUNDS_EXPECTED_LINES
    tasks = cli_env.run_cli_json("status", 1)["subjobs"][1:]
    assert 2 <= len({task["batch_job"] for task in tasks}) <= 4
    assert tasks[0]["batch_job"] in cli_env.run_cli("status", 1).stdout
    assert tasks[0]["batch_job"] in cli_env.run_cli("why", tasks[0]["id"]).stdout


def test_grid_job_runs_on_placement_hosts(cluster_env):
    cli_env = cluster_env
    first, second = (
        ("n2", "n3") if cli_env.scheduler.name == "slurm" else ("localhost", "localhost")
    )
    group = ",".join(dict.fromkeys([first, second]))
    placement = cli_env.write_placement(f"A,{second};x", "B,*;y", "C,*;z", f"*={group}")
    program = cli_env.write_script("work", "echo $UGPSM_DATAID $UGPSM_DATAINFO")
    hook = "echo $name $node $nodes >> hosts"
    cli_env.run_cli(
        "grid", placement, "--post", "cat > results", "--post-exec", hook, "--", program
    )
    assert sorted(cli_env.read_lines("hosts")) == [
        f"A {second} {second}",
        f"B {first} {first}",
        f"C {second} {second}",
    ]
    assert cli_env.read_lines("results")[1] == f"B\tsucceeded\t0\t{first}"
    assert cli_env.run_cli("logs", "1.C").stdout == "C z\n"
    assert first in cli_env.run_cli("report", "1.B").stdout


def test_flow_passes_values_between_batch_jobs(cluster_env):
    cli_env = cluster_env
    cli_env.write_script("a.sh", 'echo day=monday > "$GRIDTUI_OUTPUT"')
    cli_env.write_script("b.sh", 'echo "$@" > got')
    orders = '{"a": {"class": "a.sh"}, "b": {"class": "b.sh"}}'
    cli_env.run_cli("flow", "a>b(a:day:day)", "--orders", orders)
    assert cli_env.read_lines("got") == ["-day monday"]
    assert all(row.batch_job_id for row in cli_env.get_subjob_rows(1).values())


def test_task_gets_cpus_setup_and_submitter_environment(cluster_env):
    cli_env = cluster_env
    cli_env.configure_queue(setup=['export LOADED="$SECRET-loaded"'])
    script = "echo $LOADED $SLURM_CPUS_PER_TASK$NSLOTS; printenv odd.name; exit 99"
    script = f"echo key=value > $GRIDTUI_OUTPUT; {script}"
    env = {"SECRET": "hunter2", "odd.name": "kept", "NSLOTS": ""}
    result = cli_env.run_cli(
        "run", "--cpus", 3, "--", "bash", "-c", script, env=env, expected_exit_code=99
    )
    assert result.stdout == "hunter2-loaded 3\nkept\n"
    assert cli_env.run_cli_json("results", 1)[0]["key"] == "value"


def test_cancelling_one_subjob_of_packed_job_leaves_others_running(cluster_env):
    cli_env = cluster_env
    job_id = submit_packed_array(cli_env)
    assert cli_env.run_cli("logs", f"{job_id}.0").stdout == "task 0 waits\n"
    cli_env.run_cli("hold", f"{job_id}.3")
    cli_env.wait_for_state(f"{job_id}.3", "held")
    cli_env.run_cli("priority", 50, job_id)
    cli_env.run_cli("cancel", f"{job_id}.0")
    expected_states = {"0": "cancelled", "1": "running", "2": "running", "3": "held"}
    wait_until(lambda: cli_env.get_subjob_states(job_id) == expected_states)
    assert (
        cli_env.get_subjob_rows(job_id)["2"].batch_job_id
        == cli_env.get_subjob_rows(job_id)["1"].batch_job_id
    )
    cli_env.write_file("go", "")
    cli_env.run_cli("release", job_id)
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    assert cli_env.read_lines("terminated") == ["0"]
    cli_env.run_cli("rerun", job_id)
    assert sorted(cli_env.read_lines("finished")) == list("0123")


def test_cancelling_job_sends_sigterm_first(cluster_env):
    cli_env = cluster_env
    task = cli_env.write_script("task", BLOCKING_SCRIPT)
    job_id = cli_env.submit_detached("array", "--count", 6, "--th:m=3", "--th:s=2", task)
    wait_until(lambda: len(cli_env.read_lines("began")) == 2)
    cli_env.run_cli("cancel", job_id)
    cli_env.run_cli("wait", job_id, expected_exit_code=3)
    wait_until(lambda: not cli_env.scheduler.list_active_jobs())
    assert (
        sorted(cli_env.read_lines("terminated"))
        == sorted(cli_env.read_lines("began"))
        == ["0", "1"]
    )
    assert set(cli_env.get_subjob_states(job_id).values()) == {"cancelled"}


def test_no_subjob_is_lost_or_duplicated_when_engine_is_killed(cluster_env):
    cli_env = cluster_env
    job_id = submit_packed_array(cli_env, count=6)
    cli_env.kill_engine()
    cli_env.run_cli("engine", "start")
    cli_env.wait_for_state(f"{job_id}.0", "running")
    assert cli_env.get_subjob_rows(job_id)["5"].batch_job_id
    cli_env.kill_engine()
    cli_env.write_file("go", "")
    wait_until(lambda: not cli_env.scheduler.list_active_jobs())
    cli_env.run_cli("wait", job_id)
    assert sorted(cli_env.read_lines("began")) == list("012345")
    assert {row.attempt_count for row in cli_env.get_subjob_rows(job_id).values()} == {1}


def test_pending_job_shows_id_and_reason_and_keeps_environment_private(cluster_env):
    cli_env = cluster_env
    held_job_id = cli_env.scheduler.submit_held_job()
    job_id = cli_env.submit_detached(
        "array", "--count", 2, f"--th:a={held_job_id}", "true", env={"KEY": "hunter2"}
    )
    wait_until(
        lambda: re.search("Dependency|waiting for another job", cli_env.get_subjob_reasons(job_id))
    )
    row = cli_env.get_subjob_rows(job_id)["1"]
    assert f"job {row.batch_job_id} is" in cli_env.run_cli("why", row.id).stdout
    (directory,) = cli_env.list_spool_entries()
    secret_paths = [
        path for path in directory.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()
    ]
    assert [(p.name, stat.S_IMODE(p.stat().st_mode)) for p in secret_paths] == [
        ("environment", 0o600)
    ]
    cli_env.run_cli("cancel", f"{job_id}.0")
    cli_env.wait_for_state(f"{job_id}.0", "cancelled")
    cli_env.scheduler.release_job(held_job_id)
    cli_env.wait_for_state(f"{job_id}.1", "succeeded")


def test_scheduler_cancel_fails_remaining_subjobs_with_reason(cluster_env):
    cli_env = cluster_env
    job_id = submit_packed_array(cli_env)
    batch_job_id = cli_env.get_subjob_rows(job_id)["0"].batch_job_id
    cli_env.scheduler.run_command(
        "scancel" if cli_env.scheduler.name == "slurm" else "qdel", batch_job_id
    )
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    assert sorted(cli_env.read_lines("terminated")) == ["0", "1"]
    rows = cli_env.get_subjob_rows(job_id).values()
    assert all(row.state == "failed" and f"job {batch_job_id} " in row.reason for row in rows)


def test_rejected_submission_fails_with_scheduler_message(cluster_env):
    result = cluster_env.run_cli(
        "array", "--count", 2, "--th:q=nowhere", "true", expected_exit_code=1
    )
    assert re.search("rejected it: .*nowhere", result.stderr)

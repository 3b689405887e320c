"""Large jobs keep their states, and never make the engine unusable by not fitting in memory."""

import sqlite3
from contextlib import closing

from gridtui.protocol.requests import WatchRequest

ARRAY_OPTIONS = ("array", "--local", "--detach")
LARGE_COUNT = 300_000


def limit_engine_memory(cli_env, megabytes):
    """Start an engine whose hard limit on data is `megabytes`."""
    prefix = ["sh", "-c", f'ulimit -d {megabytes * 1000} && exec "$@"', "sh"]
    cli_env.run_cli("engine", "start", command_prefix=prefix)


def test_job_too_large_for_the_engine_is_rejected_before_it_is_stored(cli_env):
    limit_engine_memory(cli_env, 400)
    result = cli_env.run_cli(*ARRAY_OPTIONS, "--count=1000000", "true", expected_exit_code=2)
    assert "1,000,000 subjobs need" in result.stderr and "ulimit -d" in result.stderr
    probe = "echo TUTHPCLIB4D:submit:1000000"
    assert cli_env.submit_detached(*ARRAY_OPTIONS, "sh", "-c", probe) == "1"
    assert "1,000,000 subjobs need" in cli_env.run_cli("wait", 1, expected_exit_code=1).stderr
    cli_env.run_cli("run", "--", "true")


def test_stored_job_too_large_for_the_engine_is_quarantined_and_can_be_cancelled(cli_env):
    cli_env.run_cli("nodes", "drain", "local")
    job = cli_env.submit_detached(*ARRAY_OPTIONS, f"--count={LARGE_COUNT}", "true")
    cli_env.run_cli("engine", "stop")
    limit_engine_memory(cli_env, 150)
    assert f"{LARGE_COUNT:,} subjobs need" in cli_env.run_cli("why", job).stdout
    cli_env.run_cli("cancel", job)
    assert cli_env.run_cli_json("status", job)["state"] == "cancelled"


def test_ended_job_that_cannot_be_loaded_is_notified_and_can_be_forgotten(cli_env):
    notify = "echo $GRIDTUI_EVENT >>calls; false"
    placement = cli_env.write_placement("A,local")
    arguments = ["grid", "--name=close", placement, "--", "false"]
    cli_env.run_cli(arguments[0], "--notify", notify, *arguments[1:], expected_exit_code=1)
    cli_env.run_cli("engine", "stop")
    with closing(sqlite3.connect(cli_env.state_directory.path / "store.sqlite")) as store, store:
        store.execute("UPDATE steps SET plan = substr(plan, 2)")
        # The next engine gives these notifications up as it starts.
        store.execute("UPDATE notifications SET record = json_set(record, '$.retries', 5)")
    assert "is invalid" in cli_env.run_cli("rerun", 1, expected_exit_code=2).stderr
    assert "It is not retried again" in cli_env.run_cli("events").stdout
    cli_env.run_cli("forget", 1)
    cli_env.run_cli(*arguments, expected_exit_code=1)


def test_subjobs_that_have_not_started_keep_their_states_across_a_restart(cli_env):
    cli_env.run_cli("nodes", "drain", "local")
    job = cli_env.submit_detached(*ARRAY_OPTIONS, "--count=2500", "true")
    cli_env.run_cli("hold", job)
    cli_env.run_cli("cancel", f"{job}.7")
    cli_env.run_cli("release", f"{job}.2000")
    cli_env.kill_engine()
    cli_env.run_cli("engine", "start")
    expected_states = dict.fromkeys(map(str, range(2500)), "held")
    expected_states |= {"7": "cancelled", "2000": "queued"}
    assert cli_env.get_subjob_states(job) == expected_states
    watched_states = {}
    with cli_env.client.watch_changes(WatchRequest(job_id=1, detailed_job_ids=(1,))) as updates:
        for update in updates:
            watched_states |= {row.name: row.state for row in update.subjobs_by_job[1]}
            if not update.has_more:
                break
    assert watched_states == expected_states

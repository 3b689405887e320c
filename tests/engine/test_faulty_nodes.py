"""Invalid runner output neither crashes the engine, grows its memory, nor affects other nodes."""

import sys
from itertools import takewhile

from gridtui.protocol.requests import ListEventsRequest
from tests.support import blocking_job, faulty_runner
from tests.support.polling import wait_until
from tests.support.process_stats import read_resource_usage


def configure_faulty_node(cli_env, behaviour):
    """Make node "bad" run the function `behaviour` of faulty_runner in place of a runner."""
    python = cli_env.write_script(
        behaviour, f"exec {sys.executable} -P {faulty_runner.__file__} {behaviour}"
    )
    bad_node = {"transport": "local", "python": str(cli_env.work_directory / python)}
    cli_env.write_config(nodes={"good": {"transport": "local"}, "bad": bad_node})


def wait_for_rejection(cli_env, cause):
    """Submit a task to node "bad", and wait for an event that contains `cause`.

    The engine reports a cause once. That can precede the submission if it reloads the
    configuration first, so all events since the reload are searched.
    """
    cli_env.submit_detached("run", "--nodes=bad", "--", "true")

    def list_events_since_reload():
        events = reversed(cli_env.client.list_events(ListEventsRequest()))
        return list(takewhile(lambda event: event.kind != "config", events))

    wait_until(lambda: cause in str(list_events_since_reload()), cause)


def test_faulty_runner_is_disconnected_without_affecting_other_nodes(cli_env):
    configure_faulty_node(cli_env, "write_endless_output")
    job_id = blocking_job.submit_job(cli_env, "A,good")
    blocking_job.wait_until_running(cli_env, job_id, "A")
    engine_pid = cli_env.get_engine_pid()
    initial_usage = read_resource_usage(engine_pid)
    for behaviour, cause in {
        "write_endless_output": "no protocol marker",
        "send_random_bytes": "over the limit",
        "send_deeply_nested_json": "not valid JSON",
        "send_newer_version": "protocol version 3",
        "claim_too_many_attempts": "1,000,000 attempts",
        "send_endless_end_messages": "does not have",
        "report_foreign_attempt": "does not have",
        "send_invalid_exit_status": "impossible values",
    }.items():
        configure_faulty_node(cli_env, behaviour)
        wait_for_rejection(cli_env, cause)
        assert cli_env.get_subjob_states(job_id) == {"A": "running"}
    assert (
        read_resource_usage(engine_pid).resident_kilobytes
        < initial_usage.resident_kilobytes + 100_000
    )
    assert "forged" not in cli_env.run_cli("events").stdout
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job_id)
    assert (cli_env.get_engine_pid(), blocking_job.list_started_subjobs(cli_env)) == (
        engine_pid,
        ["A"],
    )


def test_extreme_values_break_no_command_and_are_truncated_in_the_store(cli_env):
    configure_faulty_node(cli_env, "send_extreme_values")
    placement = cli_env.write_placement(*(f"D{n},bad" for n in range(5)))
    cli_env.run_cli("grid", placement, "--", "true", expected_exit_code=1)
    cli_env.run_cli("engine", "stop")
    assert (cli_env.state_directory.path / "store.sqlite").stat().st_size < 4_000_000
    for command in ["status", "1"], ["why", "1.D0"], ["report", "1.D0"], ["events"], ["nodes"]:
        assert "\x1b" not in cli_env.run_cli(*command).stdout
    assert cli_env.run_cli_json("status", "1")["state"] == "failed"
    assert "ahead of" in cli_env.run_cli("nodes", "check", "bad", expected_exit_code=1).stdout

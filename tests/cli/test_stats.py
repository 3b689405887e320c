"""`gridtui stats` on a real engine."""

import pytest

from gridtui.client.timing_reader import TimingReader

NODES = {"n[1-2]": {"transport": "local", "host": "localhost", "slots": 2}}


def test_stats_cover_retries_a_rerun_and_engine_restarts(cli_env):
    cli_env.write_config(
        defaults={"queue": "main"}, queues={"main": {"nodes": ["n[1-2]"]}}, nodes=NODES
    )
    script = cli_env.write_script("work.sh", '[ "$UGPSM_DATAID" = A ] || [ -e fixed ]')
    placement = cli_env.write_placement("A,n1", "B,n2")
    arguments = (
        "grid",
        "--name",
        "sales",
        "--retries",
        1,
        "--retry-delay",
        0,
        placement,
        "--",
        script,
    )
    cli_env.run_cli(*arguments, expected_exit_code=1)
    reader = TimingReader(cli_env.client, "1")
    assert sorted(reader.read_timings().table.states) == ["failed", "failed", "succeeded"]

    cli_env.write_file("fixed", "")
    cli_env.run_cli("nodes", "drain", "n2")
    cli_env.run_cli("rerun", "--detach", 1)
    cli_env.client.stop_engine()
    cli_env.run_cli("nodes", "resume", "n2")
    cli_env.run_cli("wait", 1)
    cli_env.client.stop_engine()
    stats = cli_env.run_cli_json("stats", "sales")
    assert len(reader.read_timings().table) == 4
    counts = {
        name: (node["count"], node["failed_attempts"]) for name, node in stats["nodes"].items()
    }
    assert counts == {"n1": (1, 0), "n2": (1, 2)} and stats["against"] is None
    subjob = cli_env.get_subjob_rows(1)["B"]
    expected_seconds = subjob.ended_at - subjob.started_at
    assert stats["nodes"]["n2"]["median_time"] == pytest.approx(expected_seconds, abs=1e-4)
    parts = stats["running_time"] + stats["queued_time"] + stats["blocked_time"]
    assert parts == pytest.approx(stats["wall_time"])
    causes = " ".join(wait["cause"] for wait in stats["waits"])
    assert "until it was rerun" in causes and "n2 is drained" in causes
    assert sum(wait["time"] for wait in stats["waits"]) == pytest.approx(stats["blocked_time"])
    assert "the engine was not running" in [
        period.cause for period in reader.read_timings().outline.wait_periods
    ]

    cli_env.run_cli(*arguments)
    assert "It is compared with job 1 (sales, succeeded)." in cli_env.run_cli("stats", 2).stdout
    assert cli_env.run_cli_json("stats", 1, "--against", 2)["against"]["id"] == 2
    result = cli_env.run_cli("stats", 1, "--against", 9, expected_exit_code=2)
    assert "There is no job 9" in result.stderr

"""Names as IDs, and the conditions under which a job starts."""

from datetime import UTC, datetime

import pytest

from gridtui.formats.clock_times import parse_clock_time
from tests.support.cli_environment import wait_until

NOTIFY = "--notify", "echo $GRIDTUI_EVENT >> notified", "--node-wait-time", 0.1
BLOCKING_COMMAND = "sh", "-c", "until [ -e go ]; do sleep 0.05; done"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("02:00", "2027-01-09 02:00"),
        ("13:30", "2027-01-08 13:30"),
        ("2027/3/1 2:00", "2027-03-01 02:00"),
        ("2027-03-01T02:00+09:00", "2027-02-28 17:00"),
        ("+90m", "2027-01-08 13:30"),
        ("4h", "2027-01-08 16:00"),
        *((text, None) for text in ("0200", "24:00", "2027-02-30", "tomorrow", "")),
    ],
)
def test_clock_time_is_parsed_or_rejected(text, expected):
    now = datetime(2027, 1, 8, 12, tzinfo=UTC).timestamp()
    if expected is None:
        with pytest.raises(ValueError, match="must be a time"):
            parse_clock_time(text, now, UTC)
    else:
        result = datetime.fromtimestamp(parse_clock_time(text, now, UTC), UTC)
        assert f"{result:%Y-%m-%d %H:%M}" == expected


def test_name_means_latest_job_and_longest_match_wins(cli_env):
    placement = cli_env.write_placement("A,local", "sh,local")
    for name in ("close", "close", "close.sh", "1", "last", "other"):
        command = "sh", "-c", "echo $GRIDTUI_ID"
        cli_env.run_cli("grid", "--local", "--name", name, placement, "--", *command)
    targets = {"close.A": "2.A", "close.sh.A": "3.A", "1.A": "1.A", "last.A": "6.A"}
    for target_id, expected in targets.items():
        assert cli_env.run_cli("logs", target_id).stdout == f"{expected}\n"
    assert cli_env.run_cli_json("status", "close.sh")["id"] == 3
    assert [job["id"] for job in cli_env.run_cli_json("status", "--name", "close")] == [1, 2]
    cli_env.run_cli("wait", "close", "last")
    assert 'Did you mean "other"?' in cli_env.run_cli("why", "othr", expected_exit_code=2).stderr


@pytest.mark.parametrize("repair", ["rerun", "accept"])
def test_failed_parent_blocks_child_until_it_is_repaired(cli_env, repair):
    script = "until [ -e go ]; do sleep 0.05; done; test -e fixed"
    cli_env.submit_detached("run", "--name", "extract", "--", "sh", "-c", script)
    child = cli_env.submit_detached("run", "--depends-on", "extract", *NOTIFY, "--", "touch", "ran")
    cleanup = cli_env.submit_detached("run", "--depends-on-end", 1, "--", "true")
    assert cli_env.run_cli_json("status", child)["state"] == "queued"
    assert "waits for job 1 (extract) to succeed" in cli_env.run_cli("why", child).stdout
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", cleanup)
    wait_until(lambda: "blocked" in cli_env.read_lines("notified"))
    cli_env.kill_engine()
    assert cli_env.run_cli_json("status", child)["blocked"]
    assert '"gridtui rerun 1"' in cli_env.run_cli("why", child).stdout
    assert "job 2 waits" in cli_env.run_cli("forget", 1, expected_exit_code=2).stderr
    assert not (cli_env.work_directory / "ran").exists()
    cli_env.write_file("fixed", "")
    cli_env.run_cli(repair, "extract")
    cli_env.run_cli("wait", child)
    cli_env.run_cli("forget", 1)


def test_unknown_parent_and_past_time_are_rejected(cli_env):
    for option, expected in [("--depends-on=nightly", "no job"), ("--at=2020-01-01", "past")]:
        assert expected in cli_env.run_cli("run", option, "--", "true", expected_exit_code=2).stderr
    assert cli_env.run_cli_json("status") == []


def test_job_starts_at_its_time_and_deadline_counts_from_then(cli_env):
    cli_env.run_cli("run", "--at", "+1s", "--", "true")
    job = cli_env.client.list_jobs()[0]
    assert job.started_at > job.submitted_at
    job_id = cli_env.submit_detached("run", "--at=+1h", "--deadline=0.1", "--", "true")
    cli_env.run_cli("run", "--", "sleep", 0.3)
    assert "its start time" in cli_env.run_cli("why", job_id).stdout
    cli_env.run_cli("cancel", job_id)
    cli_env.run_cli("wait", job_id, expected_exit_code=3)
    cli_env.run_cli("rerun", "--detach", "--deadline=none", job_id)
    assert "its start time" in cli_env.run_cli("why", job_id).stdout
    cli_env.run_cli("release", "--force", job_id)
    cli_env.run_cli("wait", job_id)


def test_job_waits_for_file_and_for_release(cli_env):
    job_id = cli_env.submit_detached("run", "--wait-for-file=in", "--hold", "--", "cat", "in")
    assert cli_env.run_cli_json("status", job_id)["state"] == "held"
    cli_env.run_cli("release", job_id)
    assert "/in to exist and stop growing" in cli_env.run_cli("why", job_id).stdout
    cli_env.write_file("in", "complete\n")
    cli_env.run_cli("wait", job_id)
    assert cli_env.run_cli("logs", job_id).stdout == "complete\n"


def test_late_job_notifies_once_and_continues(cli_env):
    job_id = cli_env.submit_detached("run", "--due=0.2s", *NOTIFY[:2], "--", *BLOCKING_COMMAND)
    wait_until(lambda: cli_env.read_lines("notified"))
    cli_env.run_cli("engine", "stop")
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)
    assert [event["kind"] for event in cli_env.run_cli_json("events", job_id)].count("late") == 1
    assert cli_env.read_lines("notified")[0] == "late"


@pytest.mark.parametrize(
    ("tolerance", "state"), [(1, "warning"), ("25%", "warning"), ("24%", "failed")]
)
def test_tolerated_failures_let_end_program_run(cli_env, tolerance, state):
    placement = cli_env.write_placement(*(f"{name},local" for name in "ABCD"))
    options = "--local", "--tolerated-failures", tolerance, "--post", "touch merged", placement
    command = "sh", "-c", "test $UGPSM_DATAID != B"
    cli_env.run_cli("grid", *options, "--", *command, expected_exit_code=int(state == "failed"))
    cli_env.run_cli("engine", "stop")
    assert cli_env.run_cli_json("status", 1)["state"] == state
    assert cli_env.get_subjob_states(1)["B"] == "failed"
    assert (cli_env.work_directory / "merged").exists() == (state == "warning")


def test_scheduled_job_depends_on_run_for_same_business_date(cli_env):
    for name, keys in [("extract", ""), ("close", 'depends_on = ["extract"]')]:
        command = f"echo {name} $GRIDTUI_BUSINESS_DATE >> ran"
        text = f'kind = "task"\nname = "{name}"\ncommand = "{command}"\n{keys}\n'
        schedule = '[schedule]\ncron = "0 2 29 2 *"\ntimezone = "UTC"'
        cli_env.run_cli("schedule", "add", cli_env.write_file(f"{name}.toml", text + schedule))

    def run_schedule(name, date):
        return cli_env.run_cli("schedule", "run", name, "--date", date).stdout.strip()

    cli_env.run_cli("wait", run_schedule("extract", "2020-01-02"))
    future_id = run_schedule("close", "2096-02-29")
    past_id = run_schedule("close", "2020-01-03")
    wait_until(lambda: cli_env.run_cli_json("status", past_id)["blocked"])
    assert not cli_env.run_cli_json("status", future_id)["blocked"]
    assert "schedule run extract --date 2020-01-03" in cli_env.run_cli("why", past_id).stdout
    run_schedule("extract", "2020-01-03")
    cli_env.run_cli("wait", past_id)
    assert cli_env.read_lines("ran")[1:] == ["extract 2020-01-03", "close 2020-01-03"]
    cli_env.run_cli("schedule", "remove", "extract")
    explanation = cli_env.run_cli("why", run_schedule("close", "2020-01-06")).stdout
    assert "the run of extract for 2020-01-06" in explanation


def test_awaited_path_may_contain_business_date(cli_env):
    paths = "in/${GRIDTUI_BUSINESS_DATE}_a", "$GRIDTUI_BUSINESS_DATE.csv"
    options = "--env=GRIDTUI_BUSINESS_DATE=2027-01-29", *(f"--wait-for-file={p}" for p in paths)
    explanation = cli_env.run_cli("why", cli_env.submit_detached("run", *options, "--", "true"))
    assert "/in/2027-01-29_a to exist" in explanation.stdout
    assert "/2027-01-29.csv to exist" in explanation.stdout


def test_scheduled_jobs_that_depend_on_each_other_are_blocked(cli_env):
    for name, parent in ("ab", "ba"):
        text = f'kind = "task"\nname = "{name}"\ncommand = "true"\ndepends_on = "{parent}"\n'
        path = cli_env.write_file(f"{name}.toml", f'{text}[schedule]\ncron = "0 2 29 2 *"')
        cli_env.run_cli("schedule", "add", path)
    for name in "ab":
        cli_env.run_cli("schedule", "run", name, "--date", "2096-02-29")
    assert "which waits for this job" in cli_env.run_cli("why", "a").stdout
    cli_env.run_cli("release", "--force", "b")
    cli_env.run_cli("wait", "a", "b")

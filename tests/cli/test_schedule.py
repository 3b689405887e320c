"""The `schedule` commands, with a real engine and schedules that are due every second."""

import re

import pytest

from tests.support.cli_environment import wait_until

CLOSE_FILE = """\
kind = "task"
name = "close"
command = ["sh", "-c", "echo $GRIDTUI_BUSINESS_DATE $ADDED_WITH >> ran"]

[schedule]
cron = "0 2 * * *"
timezone = "Asia/Tokyo"
day_start = "05:00"
closed_days = ["sat", "sun"]
holidays = "holidays.txt"
"""
NOTIFY = 'notify = "[ $GRIDTUI_EVENT != missed ] || cat >> notified"'


def write_frequent_job(cli_env, command, *schedule_lines, kind='kind = "task"'):
    lines = [kind, 'name = "tick"', f"command = '{command}'", NOTIFY, "[schedule]"]
    text = "\n".join([*lines, 'cron = "* * * * * *"', 'timezone = "UTC"', *schedule_lines])
    # The engine may read the file at any time.
    return cli_env.write_file("tick.new", text).replace(cli_env.work_directory / "tick.toml")


def list_missed_events(cli_env):
    return [event["text"] for event in cli_env.run_cli_json("events") if event["kind"] == "missed"]


def test_next_lists_runs_without_engine(cli_env):
    cli_env.remove_state_directories()
    cli_env.write_file("close.toml", CLOSE_FILE)
    cli_env.write_file("holidays.txt", "Date\r\n2027/1/11 Coming of Age Day\r\n")
    options = "--from", "2027-01-09 02:00", "--count", 2
    assert cli_env.run_cli_json("schedule", "next", "close.toml", *options) == [
        {"time": "2027-01-09T02:00:00+09:00", "business_date": "2027-01-08"},
        {"time": "2027-01-13T02:00:00+09:00", "business_date": "2027-01-12"},
    ]
    assert not cli_env.state_directory.path.exists()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("0 2 *", "0 24 *", 'close.toml:6:11: error: "24" is not a valid hour field'),
        ("* * *", "* *", "close.toml:6:1: error: cron needs 5 fields, and has 4"),
        ("0 2 * * *", "@reboot", "close.toml:6:1: error: cron must be 5 fields, or one of @hourly"),
        ("Asia/Tokyo", "tokyo", 'Did you mean "Asia/Tokyo"?'),
        ('"sun"', '"sum"', 'close.toml:9:1: error: "sum" is not a weekday'),
        ("holidays.txt", "bad.txt", "close.toml:10:1: error: bad.txt:2:1: 3/4/2027 is ambiguous"),
        ("day_start", "daystart", 'Did you mean "day_start"?'),
    ],
)
def test_bad_schedule_is_named_with_position(cli_env, old, new, expected):
    cli_env.write_file("close.toml", CLOSE_FILE.replace(old, new))
    cli_env.write_file("holidays.txt", "# none")
    cli_env.write_file("bad.txt", "2027-01-01\n3/4/2027\n")
    assert expected in cli_env.run_cli("check", "close.toml", expected_exit_code=1).stdout
    assert expected in cli_env.run_cli("schedule", "add", "close.toml", expected_exit_code=2).stderr


def test_run_gets_stored_environment_and_keeps_business_date_in_rerun(cli_env):
    cli_env.write_file("close.toml", CLOSE_FILE.replace("0 2 * * *", "0 2 29 2 *"))
    cli_env.write_file("holidays.txt", "# none")
    cli_env.run_cli("schedule", "add", "close.toml", env={"ADDED_WITH": "stored"})
    cli_env.run_cli("engine", "stop")
    job_id = cli_env.run_cli("schedule", "run", "close", "--date", "2026-12-31").stdout.strip()
    cli_env.run_cli("wait", job_id)
    cli_env.run_cli("rerun", f"{job_id}.close")
    assert cli_env.read_lines("ran") == ["2026-12-31 stored"] * 2
    (entry,) = cli_env.run_cli_json("schedule", "list")
    assert (entry["name"], entry["last_job"], entry["last_state"]) == ("close", 1, "succeeded")
    assert entry["next"] == cli_env.run_cli_json("schedule", "next", "close")[0]
    cli_env.run_cli("submit", "--notify", "echo $GRIDTUI_BUSINESS_DATE >> notified", "close.toml")
    (business_date,) = cli_env.read_lines("ran")[2].split()
    wait_until(lambda: cli_env.read_lines("notified") == [business_date])
    cli_env.run_cli("schedule", "remove", "close")
    assert cli_env.run_cli_json("schedule", "list") == []


def test_each_occurrence_is_submitted_once_through_engine_kills(cli_env):
    path = write_frequent_job(cli_env, "true", 'catch_up = "all"', 'overlap = "allow"')
    cli_env.run_cli("schedule", "add", path)
    for job_count in (1, 3, 5):
        wait_until(lambda count=job_count: len(cli_env.client.list_jobs()) >= count)
        cli_env.kill_engine()
        cli_env.run_cli("engine", "start")
    cli_env.run_cli("schedule", "pause", "tick")
    events = cli_env.run_cli_json("events")
    times = [event["text"].rpartition("due ")[2] for event in events if event["kind"] == "submit"]
    # The text omits the seconds of a full minute.
    seconds = [int(re.search(r"\d\d:\d\d(?::(\d\d))?", text)[1] or 0) for text in times]
    assert len(seconds) >= 5
    assert seconds == [(seconds[0] + index) % 60 for index in range(len(seconds))]
    assert not cli_env.read_lines("notified")


@pytest.mark.parametrize(
    ("overlap", "expected"), [("wait", "a later run became due"), ("skip", "job 1 had not ended")]
)
def test_unfinished_run_delays_or_skips_next(cli_env, overlap, expected):
    command = "until [ -e go ]; do sleep 0.05; done"
    cli_env.run_cli(
        "schedule", "add", write_frequent_job(cli_env, command, f'overlap = "{overlap}"')
    )
    wait_until(cli_env.client.list_jobs)
    wait_until(lambda: expected in "".join(cli_env.read_lines("notified")))
    assert len(cli_env.client.list_jobs()) == 1

    # The end of an extra run does not hide that job 1 is still active.
    assert cli_env.run_cli("schedule", "run", "tick").stdout == "2\n"
    cli_env.run_cli("cancel", 2)
    cli_env.run_cli("wait", 2, expected_exit_code=3)
    notified_count = len(cli_env.read_lines("notified"))
    wait_until(lambda: len(cli_env.read_lines("notified")) >= notified_count + 2)
    assert len(cli_env.client.list_jobs()) == 2
    cli_env.write_file("go", "")
    wait_until(lambda: len(cli_env.client.list_jobs()) > 2)
    cli_env.run_cli("schedule", "remove", "tick")


def test_broken_file_and_held_name_are_reported_as_missed(cli_env):
    placement = cli_env.write_placement("A,local")
    grid = f'kind = "grid"\nlocal = true\nplacement = "{placement}"'
    cli_env.run_cli("schedule", "add", write_frequent_job(cli_env, "false", kind=grid))
    wait_until(lambda: "is held by job 1" in "".join(cli_env.read_lines("notified")))
    write_frequent_job(cli_env, "true", kind='kind = "tusk"')
    wait_until(lambda: "kind must be" in "".join(cli_env.read_lines("notified")))
    assert any("kind must be" in text for text in list_missed_events(cli_env))
    write_frequent_job(cli_env, "touch fixed")
    wait_until((cli_env.work_directory / "fixed").exists)
    cli_env.run_cli("schedule", "remove", "tick")

"""The current version opens the state directory of release 0c22ad9 and continues its work."""

import json
import os
import re
import select
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from gridtui.batch.slurm import LISTED_FIELD_WIDTHS
from tests.compatibility import installation as fixture
from tests.compatibility.installation import FIXTURE_DIRECTORY, Installation
from tests.support.polling import wait_until

# The values of these JSON keys are messages. Only the operator's notes in them must be unchanged.
MESSAGE_KEYS = {"reason", "text", "drained"}
OPERATOR_NOTE = re.compile(r"operator: [^)]*")
TIME_KEYS = {"time", "started", "ended"}

# What the old bootstrap code does on a node, with the old modules imported from runner.zip.
START_OLD_RUNNER = """
import fcntl, os, sys
archive, directory = sys.argv[1], os.fsencode(sys.argv[2])
sys.path.insert(0, archive)
from gridtui_runner import attach, daemon
os.chdir(directory)
lock = os.open("lock", os.O_RDWR | os.O_CREAT, 0o600)
fcntl.flock(lock, fcntl.LOCK_EX)
daemon.launch(directory, "live", lock)
os.close(lock)
attach.hand_over(directory, 1)
"""


@pytest.fixture
def upgraded(tmp_path):
    """Provide the current `gridtui` in a copy of the fixture, with no engine started yet."""
    installation = Installation(Path(sys.executable).with_name("gridtui"), tmp_path / "home")
    installation.restore_fixture()
    installation.environment["TMPDIR"] = str(tmp_path)
    # The fixture's squeue prints only the fields that the release asked for.
    squeue = installation.home / "bin/squeue"
    columns = "".join(f"%-{width}s" for width in LISTED_FIELD_WIDTHS.values())
    values = '"test", $1, $2, $3, 0, "N/A", "UNLIMITED", $4, $5'
    add_fields = f"""awk -F '|' '{{ printf "{columns}\\n", {values} }}'"""
    squeue.write_text(squeue.read_text().replace("|| true", f"| {add_fields}"))
    yield installation
    installation.kill_processes()


def assert_json_matches(actual, expected, path, *, compare_times):
    """Assert that `actual` contains `expected`. A later version may add keys."""
    key = path[-1]
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for name, value in expected.items():
            assert_json_matches(actual[name], value, (*path, name), compare_times=compare_times)
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, (actual_item, item) in enumerate(zip(actual, expected, strict=True)):
            assert_json_matches(actual_item, item, (*path, index), compare_times=compare_times)
    elif key in MESSAGE_KEYS and expected:
        assert actual, path
        assert OPERATOR_NOTE.findall(actual) == OPERATOR_NOTE.findall(expected), path
    elif key in TIME_KEYS and expected and not compare_times:
        assert actual, path
    else:
        assert actual == expected, path


def assert_job_matches(actual, expected):
    if expected["id"] == fixture.BATCH_UNCOLLECTED_JOB and "subjobs" in expected:
        # The old version omitted the id of a batch job that ended while no engine ran.
        expected["subjobs"][0]["batch_job"] = "101"
    if actual["blocked"]:
        # The old version gave no reason for a job that waits for a drained node.
        assert "spare is drained" in actual["reason"]
        expected["reason"] = actual["reason"]
    # The engine sets the times of the jobs that it collects after the upgrade.
    is_recovered = expected["id"] >= fixture.ENDED_UNCOLLECTED_JOB
    assert_json_matches(actual, expected, ("job", expected["id"]), compare_times=not is_recovered)


def assert_events_match(actual, expected, stored_count):
    assert_json_matches(
        actual[:stored_count], expected[:stored_count], ("events",), compare_times=True
    )
    # Nodes connect in any order, so only the events of one job have a fixed sequence.
    actual, expected = (
        [event | {"id": None} for event in sorted(events[stored_count:], key=lambda e: e["job"])]
        for events in (actual, expected)
    )
    assert_json_matches(actual, expected, ("new events",), compare_times=False)


def get_report_values(report):
    """Return the lines of `report` without their labels, and without the message in its note."""
    lines = [line for line in report.splitlines() if not line.startswith("Note:")]
    return [line.split(": ", 1)[-1] for line in lines]


def read_job_records(installation):
    """Return the mutable part of each job in the store, by job id. No engine may be running."""
    with closing(sqlite3.connect(installation.state_directory / "store.sqlite")) as database:
        rows = database.execute("SELECT id, standing FROM jobs")
        return {job_id: json.loads(text) for job_id, text in rows}


def start_old_runner(installation):
    """Start the old runner of node `live`, replay the old engine's frames, and disconnect."""
    (directory,) = installation.state_directory.glob("runners/live-*")
    # Undo the recorded attempt, so that the replay begins it again in a live process.
    journal_header = (directory / "journal").read_text().splitlines(keepends=True)[0]
    shutil.rmtree(directory)
    shutil.rmtree(installation.home / "running-jan.csv")
    directory.mkdir(0o700)
    (directory / "journal").write_text(journal_header + " ")

    archive = FIXTURE_DIRECTORY / "runner.zip"
    command = [sys.executable, "-ESc", START_OLD_RUNNER, archive, directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = installation.start_process(*command, **pipes, bufsize=0)
    output = bytearray()

    def wait_for_output(text):
        while text.encode() not in output:
            assert select.select([process.stdout], [], [], fixture.TIMEOUT_SECONDS)[0], output
            data = process.stdout.read(65536)
            assert data, output
            output.extend(data)

    for frame in json.loads(installation.read_fixture_text("sent_frames.json")):
        for tag, *fields in frame["messages"]:
            if tag == "Crate":
                wait_for_output(f'["Want","{fields[0]}"')
        process.stdin.write(fixture.encode_frame(frame))
    wait_until((installation.home / "running.started").exists)
    process.stdin.close()
    process.wait(fixture.TIMEOUT_SECONDS)
    return directory


def test_queries_print_what_the_old_version_printed(upgraded):
    expected_output = json.loads(upgraded.read_fixture_text("expected.json"))
    stored_event_count = upgraded.read_fixture_text("store.sql").count('INSERT INTO "events"')
    upgraded.wait_for_recovery()
    with ThreadPoolExecutor(3) as pool:
        outputs = list(
            pool.map(lambda query: upgraded.run_command(*query.split()), expected_output)
        )

    for (query, expected), output in zip(expected_output.items(), outputs, strict=True):
        match query.split():
            case ["status", "--json", "--all"]:
                for actual_job, expected_job in zip(json.loads(output), expected, strict=True):
                    assert_job_matches(actual_job, expected_job)
            case ["status", *_]:
                assert_job_matches(json.loads(output), expected)
            case ["events", *_]:
                assert_events_match(json.loads(output), expected, stored_event_count)
            case ["nodes", *_]:
                for actual_node, node in zip(json.loads(output), expected, strict=True):
                    assert node.keys() <= actual_node.keys()
                    # The other keys depend on which nodes are connected at this moment.
                    keys = ("name", "host", "drained", "slots", "used", "queues")
                    stable = {key: node[key] for key in keys}
                    assert_json_matches(actual_node, stable, (query,), compare_times=True)
            case ["report", *_]:
                assert get_report_values(output) == get_report_values(expected), query
            case _:
                assert output == expected, query
    assert upgraded.run_command("logs", fixture.ENDED_UNCOLLECTED_JOB) == "no engine\n"
    assert upgraded.run_command("logs", fixture.BATCH_UNCOLLECTED_JOB) == "batch result\n"


def test_held_and_queued_jobs_run_with_their_stored_settings(upgraded):
    project = upgraded.project_directory
    # QUEUED_JOB must get the copy that was made when it was submitted.
    original_script = (project / "load.sh").read_text()
    (project / "load.sh").unlink()
    upgraded.run_command("nodes", "resume", "spare")
    upgraded.run_command("release", fixture.HELD_JOB)

    upgraded.wait_for_states(fixture.HELD_JOB, "warning")
    assert (project / "settings.out").read_text().splitlines() == [
        "pre_exec",
        f"a b|é|stored|0027|{project}|{project}/scratch|yes",
        *("head", "spare 1", "spare 2", "tail"),
        "kill_script",
        "post_exec 4",
    ]
    assert (project / "settings.rep").exists()
    wait_until((upgraded.home / "notified").exists)
    events = json.loads(upgraded.run_command("events", "--json", fixture.HELD_JOB))
    messages = [event["text"] for event in events if event["kind"] == "message"]
    assert messages == ["operator: began", "operator: ended"]

    upgraded.run_command("wait", fixture.QUEUED_JOB)
    assert upgraded.run_command("logs", f"{fixture.QUEUED_JOB}.jan.csv") == original_script + "1\n"

    # The second failure reaches max_failures, and the first has already been notified.
    upgraded.wait_for_states(fixture.ACTIVE_GRID_JOB, "failed", "failed", "skipped")
    notifications = upgraded.home / "notifications"
    wait_until(lambda: "end" in notifications.read_text())
    assert notifications.read_text() == "failure\nend\n"


def test_failed_jobs_rerun_with_their_stored_values(upgraded):
    submit_arguments = ["grid", "--detach", "--name=close", "close.placement", "--", "true"]
    upgraded.run_command(*submit_arguments, expected_status=87)
    (upgraded.project_directory / "repaired").touch()
    upgraded.run_command("rerun", fixture.GRID_JOB, fixture.FLOW_JOB)

    project = upgraded.project_directory
    assert (project / "gridtui-2/load.B.out.2").read_text() == "2027-01 B y\n"
    assert (project / "gridtui-2/end-program.out").read_text().count("\n") >= 4
    load_output = (project / "gridtui-4/load.out.1").read_text()
    assert load_output == "daily -table sales -count 31 -text exported\n"
    assert (project / "gridtui-4/unlock.out.1").read_text() == "flow succeeded\n"
    assert int(upgraded.run_command(*submit_arguments)) == fixture.BATCH_PENDING_JOB + 1


def test_rewritten_job_records_keep_every_key(upgraded):
    """Unknown keys of this record are ignored, so renaming one resets its value with no error."""
    old_record = read_job_records(upgraded)[fixture.ACTIVE_GRID_JOB]
    upgraded.run_command("priority", 99, fixture.ACTIVE_GRID_JOB)
    upgraded.run_command("engine", "stop")
    new_record = read_job_records(upgraded)[fixture.ACTIVE_GRID_JOB]
    assert new_record.items() >= (old_record | {"priority": 99}).items()


def test_running_subjob_is_collected_from_the_old_runner(upgraded):
    start_old_runner(upgraded)
    upgraded.wait_for_states(fixture.RUNNING_JOB, "running", "queued")
    assert "version changed" in upgraded.run_command("why", f"{fixture.RUNNING_JOB}.feb.csv")
    (upgraded.home / "running").touch()

    upgraded.wait_for_states(fixture.RUNNING_JOB, "warning", "warning")
    subjobs = upgraded.get_subjobs(fixture.RUNNING_JOB)
    assert [(subjob["status"], subjob["attempt"]) for subjob in subjobs] == [(7, 1), (7, 1)]
    results = upgraded.project_directory / f"gridtui-{fixture.RUNNING_JOB}"
    assert (results / "jan.csv.out").read_text() == "before jan.csv\nafter jan.csv\n"
    assert (results / "feb.csv.out").read_text() == "before feb.csv\nafter feb.csv\n"
    assert (results / "jan.csv/copy.txt").read_text() == "1\n"
    assert (results / "feb.csv/copy.txt").read_text() == "2\n"


def test_subjob_is_lost_if_its_node_returns_without_a_journal(upgraded):
    (runner_directory,) = upgraded.state_directory.glob("runners/alpha-*")
    shutil.rmtree(runner_directory)
    upgraded.run_command("wait", fixture.ENDED_UNCOLLECTED_JOB, expected_status=1)
    (subjob,) = upgraded.get_subjobs(fixture.ENDED_UNCOLLECTED_JOB)
    assert (subjob["state"], subjob["attempt"]) == ("lost", 1)
    assert "no record" in subjob["reason"]


def test_pending_batch_job_runs_the_old_runner_and_accepts_a_cancel(upgraded):
    job_id = fixture.BATCH_PENDING_JOB
    upgraded.wait_for_states(job_id, "queued", "queued")
    batch_job = upgraded.start_batch_job(job_id)
    upgraded.wait_for_states(job_id, "running", "running")
    (upgraded.home / "batch-0").touch()
    upgraded.run_command("cancel", f"{job_id}.1")

    upgraded.wait_for_states(job_id, "succeeded", "cancelled")
    assert batch_job.wait(fixture.TIMEOUT_SECONDS) == 0
    assert [subjob["status"] for subjob in upgraded.get_subjobs(job_id)] == [0, 143]
    assert upgraded.run_command("logs", f"{job_id}.0") == "0 gcc stored\n"
    assert len(list(upgraded.home.glob("cluster/*.script"))) == 2, "it was submitted again"


def test_pending_batch_job_is_cancelled_in_the_scheduler(upgraded):
    upgraded.run_command("cancel", fixture.BATCH_PENDING_JOB)
    upgraded.wait_for_states(fixture.BATCH_PENDING_JOB, "cancelled", "cancelled")
    wait_until(lambda: not list(upgraded.home.glob("cluster/*.pending")))


def test_interrupted_fetch_resumes_at_its_checkpoint(upgraded):
    results = upgraded.project_directory / f"gridtui-{fixture.FETCH_JOB}"
    (partial_file,) = results.glob(".arriving-*/files/large.bin")
    # A fetch that restarted from offset 0 would overwrite this.
    with partial_file.open("r+b") as file:
        file.write(b"resumed")
    upgraded.run_command("wait", fixture.FETCH_JOB)
    assert (results / "sh/large.bin").read_bytes() == b"resumed".ljust(700_000, b"\0")
    assert sorted(os.listdir(results)) == ["sh", "sh.out"]


def test_editor_draft_is_restored(upgraded):
    path = upgraded.project_directory / "close.placement"
    expected = "FORMATID=0101\nEAST,alpha\nWEST,beta;é!"
    with upgraded.open_console(path.name) as console:
        console.wait_for_text("Restore")
        console.send_keys("r")
        console.wait_for_text("WEST")
        console.send_keys("\x13")  # ctrl+s
        console.wait_until(lambda: path.read_text(encoding="utf-8") == expected)


def test_flow_draft_is_restored(upgraded):
    with upgraded.open_console() as console:
        console.wait_for_text("settings")
        console.send_keys("F")
        console.wait_for_text("extract>transform,audit!Z")


def test_stats_include_attempts_from_before_the_upgrade(upgraded):
    def read_json(*arguments):
        return json.loads(upgraded.run_command(*arguments, "--json"))

    job_id = next(job["id"] for job in read_json("status") if job["state"] == "succeeded")
    times = [row["ended"] - row["started"] for row in read_json("status", job_id)["subjobs"]]
    stats = read_json("stats", job_id)
    assert sum(step["count"] for step in stats["steps"].values()) == len(times)
    assert stats["slowest"][0]["time"] == pytest.approx(max(times), abs=1e-4)
    assert read_json("stats", job_id) == stats

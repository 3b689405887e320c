"""Notifications are stored with their cause, and retried until their command succeeds."""

import sqlite3
from contextlib import closing

from gridtui.protocol.requests import ListEventsRequest
from tests.support.engine_patch import patch_engine
from tests.support.hung_mount import HungMount
from tests.support.polling import wait_until

LOG_CALL = "echo $GRIDTUI_EVENT $GRIDTUI_ID $GRIDTUI_STATE $GRIDTUI_EVENT_ID >>calls"


def wait_for_calls(cli_env, call_count):
    wait_until(lambda: len(cli_env.read_lines("calls")) >= call_count, f"{call_count} calls")
    return [line.split() for line in cli_env.read_lines("calls")]


def list_event_texts(cli_env, kind):
    events = cli_env.client.list_events(ListEventsRequest())
    return [event.text for event in events if event.kind == kind]


def count_stored_notifications(cli_env):
    cli_env.run_cli("engine", "stop")
    with closing(sqlite3.connect(cli_env.state_directory.path / "store.sqlite")) as database:
        return database.execute("SELECT count(*) FROM notifications").fetchone()[0]


def test_failed_command_is_retried_with_the_same_id_and_delays_no_later_event(cli_env):
    notify = f"{LOG_CALL}; [ $GRIDTUI_EVENT = end ] || grep -q ^end calls || exit 7"
    cli_env.run_cli("run", "--notify", notify, "--", "false", expected_exit_code=1)
    wait_until(lambda: "end" in "".join(cli_env.read_lines("calls")[:-1]), "a retry after the end")
    failure, *_, end, retry = wait_for_calls(cli_env, 3)
    assert (failure[:3], end[:3]) == (["failure", "1", "failed"], ["end", "1", "failed"])
    assert retry == failure and end[3] != failure[3]
    first_event = list_event_texts(cli_env, "hook")[0]
    assert first_event == "notify failed with status 7 (event failure). Retry 1 is in 2s"
    assert count_stored_notifications(cli_env) == 0


def test_notification_that_a_crash_interrupts_is_repeated_by_the_next_engine(cli_env):
    notify = f"{LOG_CALL}; if mkdir first; then exec sleep 600; fi; cat >input"
    cli_env.run_cli("run", "--notify", notify, "--", "true")
    wait_until((cli_env.work_directory / "first").exists)
    cli_env.kill_engine()
    cli_env.run_cli("engine", "start")
    first, second = wait_for_calls(cli_env, 2)
    assert first == second
    wait_until(lambda: "succeeded" in "".join(cli_env.read_lines("input")))


def test_notification_is_deleted_after_five_retries(cli_env):
    patch_engine(
        cli_env,
        "from gridtui.engine import notifier\n"
        "notifier.RETRY_DELAYS_SECONDS = [0 for _ in notifier.RETRY_DELAYS_SECONDS]",
    )
    cli_env.run_cli("run", "--notify", f"{LOG_CALL}; false", "--", "true")
    wait_until(lambda: "not retried again" in str(list_event_texts(cli_env, "hook")))
    assert len(cli_env.read_lines("calls")) == 6
    assert count_stored_notifications(cli_env) == 0


def test_hung_submit_directory_blocks_neither_the_engine_nor_the_notification(cli_env, tmp_path):
    patch_engine(
        cli_env, "from gridtui.engine import notifier\nnotifier.DIRECTORY_TIMEOUT_SECONDS = 0.1"
    )
    work = cli_env.work_directory
    with HungMount(tmp_path / "mount") as mount:
        cli_env.run_cli("engine", "start", command_prefix=mount.command_prefix)
        cli_env.run_cli("nodes", "drain", "local")
        job = cli_env.submit_detached(
            *("run", f"--dir={work}", f"--notify=pwd >{work}/calls", "--", "true"),
            command_prefix=[*mount.command_prefix, "env", "-C", str(mount.directory)],
        )
        mount.set_hung(True)
        cli_env.run_cli("cancel", job)
        assert wait_for_calls(cli_env, 1) == [["/"]]
        assert cli_env.run_cli_json("status", job)["state"] == "cancelled"


def test_command_gets_the_business_date_of_its_job(cli_env):
    options = ["--env=GRIDTUI_BUSINESS_DATE=2026-01-30", "--notify=printenv >calls"]
    cli_env.run_cli("run", *options, "--", "true")
    wait_until(lambda: "GRIDTUI_BUSINESS_DATE=2026-01-30" in cli_env.read_lines("calls"))


def test_submit_that_a_name_lock_rejects_is_recorded_and_notified(cli_env):
    arguments = ["--name", "close", cli_env.write_placement("A,local"), "--", "false"]
    cli_env.run_cli("grid", *arguments, expected_exit_code=1)
    cli_env.run_cli(
        "grid", "--notify", f"cat >input; {LOG_CALL}", *arguments, expected_exit_code=87
    )
    ((trigger, holder_id, holder_state, _),) = wait_for_calls(cli_env, 1)
    assert (trigger, holder_id, holder_state) == ("rejected", "1", "failed")
    assert "gridtui rerun 1" in "".join(cli_env.read_lines("input"))
    (text,) = list_event_texts(cli_env, "rejected")
    assert 'The name "close" is held by job 1, which failed' in text

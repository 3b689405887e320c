"""The operation dialog's input fields, and its handling of rejected requests."""

import pytest

from gridtui.core.operations.request import OperationRequest
from gridtui.errors import InvalidInputError
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)
from tests.support.pseudo_terminal import PseudoTerminal


async def test_rerun_completes_and_sends_settings(fake_engine, tmp_path):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "r", "up", *"ti")
        await wait_for_text(pilot, "time_limit=")
        await type_keys(pilot, "right", *"2h send=a DAY=1 dir=b", "enter")
        await wait_until(pilot, lambda: fake_engine.recorded_requests)
    settings = {"time_limit": 7200, "send": (f"{tmp_path}/./a",)}
    assert fake_engine.recorded_requests == [
        OperationRequest(
            "rerun", ("4",), settings=settings, env={"DAY": "1"}, directory=f"{tmp_path}/b"
        )
    ]


async def test_move_reload_and_note_have_keys(fake_engine):
    requests = fake_engine.recorded_requests
    async with run_console(fake_engine) as pilot:
        for count, keys in enumerate([["m", *"n1", "tab", *"n2"], ["R"], ["M", *"late"]], 1):
            await type_keys(pilot, *keys, "enter")
            await wait_until(pilot, lambda count=count: len(requests) == count)
    assert requests == [
        OperationRequest("move", ("4",), source_node_name="n1", node_name="n2"),
        OperationRequest("rerun", ("4",), reload=True),
        OperationRequest("note", ("4",), note="late"),
    ]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("retrie=1", 'Did you mean "retries"?'),
        ("[/a]", 'not "[/a]"'),
    ],
)
async def test_invalid_setting_is_reported_in_dialog(fake_engine, text, expected_error):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "r", "up", *text, "enter")
        await wait_for_text(pilot, "Rerun job 4?", expected_error)
    assert not fake_engine.recorded_requests


async def test_error_text_mentioning_force_does_not_offer_retry(fake_engine):
    def reject_request(request):
        raise InvalidInputError("There is no job --force.")

    fake_engine.run_operation = reject_request
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "r", "enter")
        await wait_for_text(pilot, "There is no job --force.")
        assert "anyway" not in get_screen_text(pilot.app)


def test_timed_out_job_is_rerun_with_longer_limit_after_rejected_setting_is_removed(cli_env):
    script = cli_env.write_script("work.sh", "[ -e again ] || exec sleep 600; sleep 0.5")
    cli_env.run_cli("run", "--time-limit", "0.2", "--", script, expected_exit_code=1)
    cli_env.write_file("again", "")
    with PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory) as terminal:
        terminal.wait_for_text("timed_out")
        terminal.press_and_wait(
            "rslow\t\ttime_limit=2h max_running=1\r", "cannot change max_running"
        )
        terminal.press_and_wait("\x7f" * len("max_running=1") + "\r", "succeeded")
    assert cli_env.client.get_job("1").settings.time_limit == 7200
    assert "slow" in cli_env.run_cli("events").stdout


def test_supersede_and_forced_rerun_require_second_confirmation(cli_env):
    placement = cli_env.write_placement("A,local")
    script = cli_env.write_script("work.sh", "[ -e fixed ]")
    cli_env.run_cli("grid", "--name", "St. Ives", placement, "--", script, expected_exit_code=1)
    cli_env.write_file("fixed", "")
    with PseudoTerminal([GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory) as terminal:
        terminal.wait_for_text("failed")
        terminal.press_and_wait("n", "A command alone")
        terminal.press_and_wait(f"{script}\t{placement}\tSt. Ives\r", "The name is taken")
        terminal.wait_for_text('"St. Ives" is held by job 1, which failed.')
        assert "--supersede" not in terminal.get_screen_text()
        terminal.press_keys("n")
        terminal.wait_until(lambda screen: "The name is taken" not in screen)
        assert [job["id"] for job in cli_env.run_cli_json("status", "--all")] == [1]
        terminal.press_and_wait("\r", "The name is taken")
        terminal.press_and_wait("y", "succeeded")

        terminal.press_and_wait("\x1b", "cancelled")
        terminal.press_and_wait("G", "Subjobs of 1")
        terminal.press_and_wait("r\r", "Rerun anyway?", "Job 2 has since used")
        assert "--force" not in terminal.get_screen_text()
        assert cli_env.get_subjob_rows(1)["A"].attempt_count == 1
        terminal.press_and_wait("y", "rerunning")
        cli_env.wait_for_state(1, "succeeded")

"""The other screens, login prompts, the command palette and preferences, on a fake engine."""

import tomllib
from unittest.mock import ANY

import pytest
from rich.style import Style
from textual.events import Click

from gridtui.core.events import Event
from gridtui.core.states import SubjobState
from gridtui.errors import InvalidInputError
from gridtui.protocol.requests import CheckNodesRequest, DrainRequest
from gridtui.protocol.responses import LoginPrompt
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)
from tests.support.fake_engine import DEFAULT_CONFIG_TEXT, FIXED_TIME, build_subjob_row


async def test_nodes_are_checked_and_drained_with_note(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "3", "c")
        await wait_for_text(pilot, "Python 3.6.8")
        await type_keys(pilot, "space", "space", "d", *"fan", "enter")
        await wait_until(pilot, lambda: len(fake_engine.recorded_requests) == 2)
    assert fake_engine.recorded_requests == [
        CheckNodesRequest(("node1",), temp_templates=ANY),
        DrainRequest(("node1", "node2"), note="fan"),
    ]


async def test_login_prompts_are_shown_in_order_and_secret_is_masked(fake_engine):
    async with run_console(fake_engine) as pilot:
        code_prompt = LoginPrompt(2, "node5", "Code [6 digits]:", False)
        fake_engine.publish_changes(
            prompts=[LoginPrompt(1, "node5", "Password:", True), code_prompt]
        )
        await wait_for_text(pilot, "Log in to node5", "Password:")
        await type_keys(pilot, *"hunter2")
        await wait_for_text(pilot, "•••••••")
        assert "hunter2" not in get_screen_text(pilot.app)
        await type_keys(pilot, "enter")
        await wait_for_text(pilot, "Code [6 digits]:")
        await type_keys(pilot, "escape")
        await wait_until(pilot, lambda: len(fake_engine.recorded_requests) == 2)
    assert fake_engine.recorded_requests == [(1, "hunter2"), (2, None)]


async def test_prompt_answered_by_another_client_is_dismissed(fake_engine):
    async with run_console(fake_engine) as pilot:
        fake_engine.publish_changes(prompts=[LoginPrompt(1, "node5", "Password:", True)])
        await wait_for_text(pilot, "Password:")
        fake_engine.publish_changes()
        await wait_until(pilot, lambda: "Password:" not in get_screen_text(pilot.app))
    assert not fake_engine.recorded_requests


async def test_message_and_hook_notifications_are_rate_limited(fake_engine):
    async with run_console(fake_engine) as pilot:
        events = [Event(n, FIXED_TIME, "message", 4, f"4.{n}", "[b]begun") for n in range(500)]
        fake_engine.publish_changes(
            events=[*events, Event(500, FIXED_TIME, "hook", 4, "4.A", "post_exec failed")]
        )
        await wait_for_text(pilot, "4.0: [b]begun", "4.A: post_exec failed")
        assert get_screen_text(pilot.app).count("begun") == 1


async def test_engine_error_and_stop_are_shown_until_resolved(fake_engine):
    async with run_console(fake_engine) as pilot:
        fake_engine.publish_changes(engine_error="The disk is full.")
        await wait_for_text(pilot, "The disk is full.")
        fake_engine.simulate_stop()
        await wait_for_text(pilot, "The engine has stopped", "STORE001")
        await type_keys(pilot, "E")
        await wait_until(pilot, lambda: "The engine" not in get_screen_text(pilot.app))


async def test_subscription_error_message_is_shown(fake_engine):
    def reject_request(request):
        raise InvalidInputError("The engine is of another version.")

    fake_engine.watch_changes = reject_request
    async with run_console(fake_engine, initial_texts=["of another version"]) as pilot:
        assert "Reconnecting" not in get_screen_text(pilot.app)


async def test_history_lists_older_jobs(fake_engine):
    for job_id in range(5, 20):
        fake_engine.job_names[job_id] = "old"
        fake_engine.rows_by_job[job_id] = [build_subjob_row(job_id, 0, SubjobState.SUCCEEDED)]
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "G")
        await wait_for_text(pilot, "Subjobs of 10 old")
        await type_keys(pilot, "H", "G")
        await wait_for_text(pilot, "History", "Subjobs of 1 checksum")


async def test_subjob_screen_shows_earlier_attempts(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "f", "enter")
        await wait_for_text(pilot, "attempt 2 of 2", "Attempt: 2")
        await type_keys(pilot, "[")
        await wait_for_text(pilot, "attempt 1 of 2", "Attempt: 1")
        await type_keys(pilot, "v")
        await wait_for_text(pilot, "$pid", "4182")


async def test_at_most_four_subjobs_are_pinned(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", *"pj" * 5)
        await wait_for_text(pilot, "4 panes are pinned already")
        await type_keys(pilot, "2", "p")
        expected = [f"4.STORE00{n}" for n in (2, 3, 4)]
        await wait_until(
            pilot, lambda: pilot.app.context.engine_state.pinned_subjob_ids == expected
        )


async def test_palette_runs_action_by_name(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, ":")
        await wait_for_text(pilot, "Find an action")
        await type_keys(pilot, *"kill")
        await wait_until(pilot, lambda: "Open the row" not in get_screen_text(pilot.app))
        await wait_for_text(pilot, "Kill now")
        await type_keys(pilot, "enter")
        await wait_for_text(pilot, "Kill job 4?")


async def test_arrow_keys_select_in_palette(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, ":")
        await wait_for_text(pilot, "Open the row")
        await type_keys(pilot, *["down"] * 5, "up", "enter")
        await wait_for_text(pilot, "Cancel job 4?")


async def test_palette_handles_page_down_when_list_has_zero_size(fake_engine):
    async with run_console(fake_engine) as pilot:
        await pilot.resize_terminal(4, 24)
        await type_keys(pilot, ":")
        await wait_until(
            pilot,
            lambda: any(
                option_list.options for option_list in pilot.app.screen.query("OptionList")
            ),
        )
        await type_keys(pilot, "pagedown", "down", "down", "down")
        await pilot.resize_terminal(80, 24)
        await type_keys(pilot, "enter")
        await wait_for_text(pilot, "Hold job 4?")


async def test_palette_handles_click_on_stale_row_or_outside_window(fake_engine):
    def post_click(widget, x, y, **meta):
        coordinates = (x, y, 0, 0, 1, False, False, False, x, y)
        event = Click(widget, *coordinates, Style.from_meta(meta))
        event._set_forwarded()
        widget.post_message(event)

    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, ":")
        await wait_for_text(pilot, "Open the row")
        await type_keys(pilot, *"kill")
        await wait_until(pilot, lambda: "Open the row" not in get_screen_text(pilot.app))
        options = pilot.app.screen.query_one("OptionList")
        post_click(options, 500, 500, option=30)
        post_click(options, 500, 500, option=0)
        await wait_for_text(pilot, "Kill job 4?")


async def test_submit_form_rejects_invalid_setting_then_saves_and_submits(fake_engine, tmp_path):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "n", *"ls -l", *["tab"] * 6, *"6G", "tab", "1")
        await type_keys(pilot, "tab", *"retrie=2", "enter")
        await wait_for_text(pilot, 'Did you mean "retries"?')
        await type_keys(pilot, "left", "left", "s", "ctrl+s", "enter")
        await wait_for_text(pilot, "Saved as job.toml")
        await type_keys(pilot, "ctrl+s", "enter")
        await wait_for_text(pilot, "job.toml exists")
        await type_keys(pilot, "n", "enter")
        await wait_for_text(pilot, "of 3 stubborn")
    saved = tomllib.loads((tmp_path / "job.toml").read_text())
    job_settings = {"retries": 2, "memory": "6G", "gpus": 1}
    assert saved == {"kind": "task", "dir": str(tmp_path), "command": ["ls", "-l"]} | job_settings
    (plan,) = fake_engine.recorded_requests
    assert (plan.steps[0].command, plan.settings.retries) == (("ls", "-l"), 2)


async def test_key_bindings_and_refresh_rate_are_configurable(fake_engine):
    settings = '[console]\nrefresh_rate = 0.5\nkeys = {cancel = "c", cancle = "y"}\n'
    fake_engine.state_directory.user_config_path.write_text(DEFAULT_CONFIG_TEXT + settings)
    async with run_console(fake_engine) as pilot:
        await wait_for_text(pilot, "c Cancel", '"cancle"')
        await type_keys(pilot, "x", "c")
        await wait_for_text(pilot, "Cancel job 4?", "optional, recorded in the event log")
    assert {stream.request.interval_seconds for stream in fake_engine.streams} == {2}


async def test_user_theme_is_reloaded_on_save_and_invalid_theme_is_ignored(fake_engine, tmp_path):
    (tmp_path / "themes").mkdir()
    theme = tmp_path / "themes/mine.toml"
    theme.write_text('error = "#010203"\n')
    fake_engine.state_directory.user_config_path.write_text(
        f'{DEFAULT_CONFIG_TEXT}[console]\ntheme = "mine"\n'
    )
    async with run_console(fake_engine) as pilot:

        def get_error_colour():
            return pilot.app.context.style_table["error"].color.triplet

        assert get_error_colour() == (1, 2, 3)
        theme.write_text('dark = false\nerror = "#040506"\n')
        await wait_until(pilot, lambda: get_error_colour() == (4, 5, 6))
        theme.write_text('error = "reddish"\n')
        await wait_for_text(pilot, "colour")
        assert get_error_colour() == (4, 5, 6)


async def test_crash_report_omits_local_variables(fake_engine, capsys):
    def raise_error(password="hunter" + "2"):
        raise LookupError("internal error")

    with pytest.raises(LookupError):
        async with run_console(fake_engine) as pilot:
            pilot.app.call_later(raise_error)
            await wait_until(pilot, lambda: pilot.app.return_code == 1)
    stderr = capsys.readouterr().err
    assert "LookupError: internal error" in stderr
    assert "hunter2" not in stderr


async def test_tab_is_clickable_while_input_field_has_focus(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "n")
        await wait_for_text(pilot, "New job", "3 Nodes")
        await pilot.click("TopBar", offset=(get_screen_text(pilot.app).index("3 Nodes"), 0))
        await wait_for_text(pilot, "slots in use")

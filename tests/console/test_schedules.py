"""The schedules screen, and the editor's list of next runs."""

from gridtui.console.navigation import EditFile
from gridtui.protocol.requests import ScheduleOperationRequest
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)

JOB_FILE = 'kind = "task"\ncommand = "true"\n[schedule]\ntimezone = "UTC"\ncron = "15 4 1 * *"'


async def test_operation_is_sent_only_after_confirmation(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "6")
        await wait_for_text(pilot, "business date")
        await type_keys(pilot, "D", "n", "j", "u")
        await wait_for_text(pilot, "Resume purge?")
        await type_keys(pilot, "y")
        await wait_until(pilot, lambda: fake_engine.recorded_requests)
        assert fake_engine.recorded_requests == [ScheduleOperationRequest("resume", "purge")]


async def test_key_bar_offers_either_pause_or_resume(fake_engine):
    async with run_console(fake_engine) as pilot:

        def list_offered_keys():
            key_bar = get_screen_text(pilot.app).splitlines()[-1]
            return [label for label in ("h Pause", "u Resume") if label in key_bar]

        await type_keys(pilot, "6")
        await wait_until(pilot, lambda: list_offered_keys() == ["h Pause"])
        await type_keys(pilot, "j")
        await wait_until(pilot, lambda: list_offered_keys() == ["u Resume"])


async def test_editor_updates_next_runs_while_typing(fake_engine, tmp_path):
    (tmp_path / "close.toml").write_text(JOB_FILE)
    async with run_console(fake_engine) as pilot:
        pilot.app.post_message(EditFile("close.toml"))
        await wait_for_text(pilot, "Next runs", "-01 04:15")
        await type_keys(pilot, "ctrl+end", *["left"] * 7, "9")
        await wait_for_text(pilot, "not a valid hour field", "Fix the errors")
        assert "04:15" not in get_screen_text(pilot.app)

"""Compares each screen with a stored image. `pytest --snapshot-update` rewrites the images."""

import pytest

from tests.support.console_driver import type_keys, wait_for_text
from tests.support.fake_engine import DEFAULT_CONFIG_TEXT

SMALL = (80, 24)
LARGE = (160, 50)
# The theme, the terminal size, the keys to press, and the texts that show that loading is complete.
SCREENS = {
    "jobs": ("dark", SMALL, "", ["─ Failures"]),
    "jobs-large": ("light", LARGE, "enter j j", ["of 4.STORE003", "is locked"]),
    "countdown": ("high-contrast", SMALL, "j", ["SIGKILL in 27 s", "is locked"]),
    "confirm": ("16-colour", SMALL, "f r", ["All 4 that match", "4 of 240"]),
    "subjob": ("dark", SMALL, "f enter", ["is locked", "Exit code"]),
    "panes": ("dark", SMALL, "f p j p 2", ["failed ─────── 168 B", "timed_out ──── 168 B"]),
    "nodes": ("light", SMALL, "3 G", ["nodes login"]),
    "events": ("dark", SMALL, "4", ["bob: wrong month"]),
    "settings": ("light", SMALL, "5", ["queue = main"]),
    "schedules": ("dark", SMALL, "6", ["business date"]),
    "submit": ("dark", SMALL, "n", ["A command alone"]),
    "help": ("dark", SMALL, "?", ["Scroll"]),
}


@pytest.mark.parametrize("name", SCREENS)
def test_screen_matches_snapshot(assert_screenshot, fake_engine, name):
    theme, size, keys, expected_texts = SCREENS[name]
    fake_engine.state_directory.user_config_path.write_text(
        f'{DEFAULT_CONFIG_TEXT}[console]\ntheme = "{theme}"\n'
    )

    async def prepare_screen(pilot):
        await wait_for_text(pilot, "STORE001", "─ Failures")
        await type_keys(pilot, *keys.split())
        await wait_for_text(pilot, *expected_texts)

    assert_screenshot(fake_engine.create_console(), size, prepare_screen=prepare_screen)


def test_empty_jobs_screen_matches_snapshot(assert_screenshot, fake_engine):
    fake_engine.rows_by_job = {}

    async def prepare_screen(pilot):
        await wait_for_text(pilot, "No jobs yet")

    assert_screenshot(fake_engine.create_console(), SMALL, prepare_screen=prepare_screen)

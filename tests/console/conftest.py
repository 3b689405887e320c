"""Fixtures for the console's tests."""

import re
import time

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from gridtui.config.settings import SETTING_DEFINITIONS
from tests.support.fake_engine import FakeEngine


@pytest.fixture
def fake_engine(tmp_path, monkeypatch):
    """Provide a FakeEngine in `tmp_path`, with an environment free of the user's settings."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    for definition in SETTING_DEFINITIONS.values():
        if definition.environment_variable:
            monkeypatch.delenv(definition.environment_variable, raising=False)
    monkeypatch.chdir(tmp_path)
    engine = FakeEngine(tmp_path)
    for name, value in engine.state_directory.to_environ().items():
        monkeypatch.setenv(name, value)
    with pytest.MonkeyPatch.context() as timezone_patch:
        timezone_patch.setenv("TZ", "UTC")
        time.tzset()
        yield engine
    time.tzset()


class SvgSnapshotExtension(SingleFileSnapshotExtension):
    """Stores each snapshot as an SVG file. `pytest --snapshot-update` rewrites them."""

    file_extension = "svg"
    _write_mode = WriteMode.TEXT


@pytest.fixture
def assert_screenshot(snapshot):
    """Return a function that runs an app, and compares its screen with the test's snapshot."""

    def run_and_compare(app, size, *, prepare_screen=None, keys=()):
        async def take_screenshot(pilot):
            if prepare_screen:
                await prepare_screen(pilot)
            await pilot.pause()
            await pilot.press(*keys)
            await pilot.pause()
            await pilot.wait_for_scheduled_animations()
            app.exit(app.export_screenshot(simplify=True))

        svg = app.run(headless=True, auto_pilot=take_screenshot, size=size)
        # Rich puts a hash of the content in every CSS class name, which would clutter each diff.
        svg = re.sub(r"\bterminal-\d+-", "terminal-", svg)
        assert svg == snapshot.use_extension(SvgSnapshotExtension)

    return run_and_compare

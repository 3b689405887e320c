"""Fixtures for the editor's tests."""

from contextlib import asynccontextmanager

import pytest

from tests.support.editor_driver import EditorDriver, EditorTestApp


@pytest.fixture(autouse=True)
def isolate_state_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDTUI_HOME", str(tmp_path / "state"))
    for variable, name in (("GRIDTUI_CONFIG", "user.toml"), ("GRIDTUI_SITE_CONFIG", "site.toml")):
        (tmp_path / name).touch()
        monkeypatch.setenv(variable, str(tmp_path / name))


@pytest.fixture
def open_editor(tmp_path):
    """Return a context manager that writes `data`, unless it is None, and edits the file."""

    @asynccontextmanager
    async def open_file(data=None, name="a.placement"):
        path = tmp_path / name
        if data is not None:
            path.write_bytes(data)
        async with EditorTestApp(path).run_test() as pilot:
            await pilot.pause()
            yield EditorDriver(pilot, path)

    return open_file

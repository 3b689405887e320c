"""Loading, saving, external changes and draft recovery in the editor."""

import os
import signal

import pytest

from gridtui.console.screens.editor.screen import EditorScreen
from gridtui.errors import GridtuiError
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.pseudo_terminal import PseudoTerminal

VALID_PLACEMENT = b"FORMATID=0101\nD1,n1\n"
EXTERNAL_CONTENTS = b"FORMATID=0101\nOTHER,n1\n"


async def test_missing_file_opens_as_new_without_starting_engine(open_editor, tmp_path):
    async with open_editor() as editor:
        assert "new file" in editor.screen_text
        assert not editor.path.exists()
        await editor.press_keys("ctrl+a", "#", "ctrl+s", "escape")
        assert editor.path.read_bytes() == b"#"
        assert editor.app.screen is not editor.app.editor_screen
    assert [path.name for path in (tmp_path / "state").rglob("*")] == ["drafts"]


def test_opening_directory_raises_error(tmp_path):
    with pytest.raises(GridtuiError, match="cannot be opened: it is a directory"):
        EditorScreen(tmp_path)


@pytest.mark.parametrize(
    ("key", "expected"), [("s", b"#" + VALID_PLACEMENT), ("d", VALID_PLACEMENT)]
)
async def test_closing_with_unsaved_edits_prompts(open_editor, key, expected):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("#", "escape")
        await editor.wait_for_text("Save your edits?")
        await editor.press_keys(key)
        assert editor.app.editor_screen not in editor.app.screen_stack
        assert editor.path.read_bytes() == expected
    async with open_editor() as editor:
        await editor.wait_until_idle()
        assert editor.app.screen is editor.app.editor_screen


async def test_external_change_reloads_clean_buffer(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("ctrl+d")
        editor.path.write_bytes(b"#")
        await editor.wait_for_text("reloaded")
        assert editor.buffer_bytes == b"#"
        assert "empty" in editor.screen_text


@pytest.mark.parametrize(
    ("key", "expected"), [("k", b"#" + VALID_PLACEMENT), ("r", EXTERNAL_CONTENTS)]
)
async def test_external_change_prompts_when_buffer_is_dirty(open_editor, key, expected):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("#")
        editor.path.write_bytes(EXTERNAL_CONTENTS)
        await editor.wait_for_text("changed on disk")
        await editor.press_keys(key)
        await editor.press_keys("ctrl+s")
        assert editor.path.read_bytes() == expected


async def test_save_prompts_before_overwriting_external_change(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("#")
        editor.path.write_bytes(EXTERNAL_CONTENTS)
        await editor.wait_for_text("changed on disk")
        await editor.press_keys("escape")
        await editor.press_keys("ctrl+s")
        await editor.wait_for_text("Overwrite it")
        assert editor.path.read_bytes() == EXTERNAL_CONTENTS
        await editor.press_keys("o")
        assert editor.path.read_bytes() == b"#" + VALID_PLACEMENT


async def test_failed_save_reports_cause_and_allows_copy(open_editor, tmp_path):
    (tmp_path / "sub").mkdir()
    async with open_editor(VALID_PLACEMENT, "sub/a") as editor:
        await editor.press_keys("ctrl+d", "#")
        (tmp_path / "sub").rename(tmp_path / "moved")
        (tmp_path / "sub").touch()
        await editor.press_keys("ctrl+r")
        assert "Not a directory" in editor.app.notification_messages[0]
        assert editor.app.submitted_paths == []
        await editor.press_keys("ctrl+o", *str(tmp_path / "copy"), "enter")
        assert (tmp_path / "copy").read_bytes() == VALID_PLACEMENT + b"#"


async def test_restored_draft_survives_second_exit_and_can_be_undone(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("#")
    editor.path.write_bytes(EXTERNAL_CONTENTS)
    for _ in range(2):
        async with open_editor() as editor:
            await editor.wait_for_text("Restore unsaved edits?")
            await editor.press_keys("r")
            assert editor.buffer_bytes == b"#" + VALID_PLACEMENT
    async with open_editor() as editor:
        await editor.wait_for_text("Restore unsaved edits?")
        await editor.press_keys("r")
        await editor.press_keys("ctrl+z")
        assert editor.buffer_bytes == EXTERNAL_CONTENTS


async def test_draft_is_offered_only_after_console_is_killed(open_editor, tmp_path):
    (path := tmp_path / "a.placement").write_bytes(VALID_PLACEMENT)
    with PseudoTerminal([GRIDTUI_EXECUTABLE, path], os.environ | {"LC_ALL": "C.UTF-8"}) as terminal:
        terminal.wait_for_text("✔ valid")
        terminal.press_keys("\x04D2,n1;表Z")
        drafts = tmp_path / "state" / "drafts"
        terminal.wait_until(
            lambda _: any(b"\nZ" in draft.read_bytes() for draft in drafts.glob("*"))
        )
        async with open_editor() as editor:
            await editor.wait_until_idle()
            assert editor.app.screen is editor.app.editor_screen
        os.kill(terminal.pid, signal.SIGKILL)
    async with open_editor() as editor:
        await editor.wait_for_text("Restore unsaved edits?")
        await editor.press_keys("r")
        assert editor.buffer_bytes == VALID_PLACEMENT + "D2,n1;表Z".encode()

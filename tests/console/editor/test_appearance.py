"""The editor's appearance, in snapshots and in a pseudo-terminal."""

import os

import pytest

from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.editor_driver import EditorTestApp
from tests.support.pseudo_terminal import PseudoTerminal

PLACEMENT = """\
# Month-end close, split by branch
FORMATID=0202
BRANCH01,500,orders_db,Node1,Node2;/data/close/part01,2027-01
BRANCH02,,,Node2,Node3;/data/close/part02,東京支店
BRANCH03，100,,Node1;/data/close/part03
BRANCH02,high,,node3
BRANCH05,,,*
*=Node1,Node2,Node3
"""
JOB = """\
# Nightly
kind = "grid"
pre = "./split.sh"

[[steps]]
command = ["./load.sh"]
retries = 1
"""


@pytest.mark.parametrize(
    ("name", "text", "theme", "size", "keys"),
    [
        ("close.placement", PLACEMENT, "dark", (80, 24), ["ctrl+n"]),
        ("close.placement", PLACEMENT, "light", (160, 50), ["ctrl+e", "2", "tab", "4"]),
        ("close.toml", JOB, "16-colour", (80, 24), ["down", "shift+end"]),
    ],
    ids=["problems", "replace", "job"],
)
def test_editor_matches_snapshot(assert_screenshot, tmp_path, name, text, theme, size, keys):
    (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "user.toml").write_text(f'console.theme = "{theme}"')
    assert_screenshot(EditorTestApp(tmp_path / name), size, keys=keys)


def test_partial_redraws_reach_terminal(tmp_path):
    (path := tmp_path / "a.placement").write_bytes(PLACEMENT.encode())
    with PseudoTerminal(
        [GRIDTUI_EXECUTABLE, path], os.environ | {"LC_ALL": "C.UTF-8"}, size=(100, 30)
    ) as terminal:
        terminal.wait_for_text("3 errors")
        for keys, expected in [
            ("\x0e", "→ BRANCH03,100"),
            ("\x14", "2 errors"),
            ("\x1b[A\x1b[F\x1b[D\x1b[D\x7f", "part02,東支店 "),
            ("x", "part02,東x支店 "),
            ("\x18", "1 error "),
            ("\x1b[200~# pasted\r\x1b[201~", "4  # pasted   "),
        ]:
            terminal.press_keys(keys)
            terminal.wait_for_text(expected)
        assert "BRANCH02,,," not in terminal.get_screen_text()

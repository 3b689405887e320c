"""Keys, mouse input, diagnostics, search and completion on the editor screen."""

import pytest
from textual.binding import Binding

from gridtui.client import file_validation
from gridtui.console.screens.editor.analysis import MAX_LIVE_CHECK_BYTES
from gridtui.console.screens.editor.text_view import TextView
from gridtui.console.text.decoded_line import to_display_text
from gridtui.console.text.syntax import tokenize_line

VALID_PLACEMENT = b"FORMATID=0101\nD1,Node1,Node2\nD2,Node2\n"


async def test_diagnostic_appears_on_typing_and_clears_on_undo(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        assert "✔ valid" in editor.screen_text
        await editor.press_keys("ctrl+d", *"D1,Node1")
        assert "data id D1 is already used on line 2" in editor.screen_text
        assert "✘  4  D1,Node1" in editor.screen_text
        assert "● modified" in editor.screen_text
        await editor.press_keys("ctrl+z", "ctrl+z")
        assert "No problems" in editor.screen_text
        assert "modified" not in editor.screen_text


async def test_key_burst_is_handled_in_order(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("ctrl+g", "3", "enter", "a", "left", "b", "end", "?", "ctrl+s", "c")
        assert editor.path.read_bytes().endswith(b"\nbaD2,Node2?\n")
        assert editor.buffer_bytes.endswith(b"?c\n")


async def test_submit_succeeds_after_fixes_are_applied(open_editor):
    async with open_editor("FORMATID=101\r\nD1，n1\nD2,n1;\x1b[2J[/a]".encode()) as editor:
        assert "␛[2J[/a]" in editor.screen_text
        await editor.press_keys("ctrl+r")
        assert editor.app.notification_messages == ["Not submitted: fix 2 errors first."]
        assert "→ FORMATID=0101" in editor.screen_text
        await editor.press_keys("ctrl+t", "ctrl+n", "ctrl+t")
        assert editor.app.submitted_paths == []
        await editor.press_keys("ctrl+r")
        assert editor.path.read_bytes() == b"FORMATID=0101\r\nD1,n1\nD2,n1;\x1b[2J[/a]"
        assert editor.app.submitted_paths == [str(editor.path)]


async def test_fix_all_is_one_undo_step(open_editor):
    data = b"FORMATID=0101\nD1\tn1\nD2\tn2\n"
    async with open_editor(data) as editor:
        await editor.press_keys("f9")
        assert editor.buffer_bytes == data.replace(b"\t", b",")
        await editor.press_keys("ctrl+z")
        assert editor.buffer_bytes == data


async def test_diagnostics_panel_handles_keys_and_mouse(open_editor):
    async with open_editor(VALID_PLACEMENT + b"D1,Node1\nD2,Node1\nD-,Node1\n") as editor:
        await editor.press_keys("shift+tab", "j", "j", "j", "k", "enter", "x")
        assert b"\nxD2,Node1" in editor.buffer_bytes
        await editor.pilot.click("DiagnosticsPanel", offset=(20, 2))
        assert editor.app.editor_screen.edit_session.cursor == (5, 1)


async def test_every_problem_is_wrapped_and_limits_take_one_row(open_editor):
    node_name = "東京" * 20
    async with open_editor(f"FORMATID=0101\nD1,{node_name}\nD2\tn1\n".encode()) as editor:
        await editor.wait_for_text("Lines 3/4,096")
        panel_text = "".join(editor.screen_text.partition("Problems")[2].split())
        panel_text = panel_text.replace("│", "").replace("fix", "")
        for diagnostic in editor.app.editor_screen.analysis.diagnostics:
            assert "".join(to_display_text(diagnostic.message).split()) in panel_text
        assert "Limits" not in editor.screen_text
        await editor.press_keys("f12")
        await editor.wait_for_text("Limits")
        assert editor.screen_text.index("Problems") < editor.screen_text.index("Limits")


async def test_selected_problem_stays_visible_in_long_list(open_editor):
    async with open_editor(VALID_PLACEMENT + b"D1\tNode1\n" * 30) as editor:
        await editor.press_keys("f7")
        await editor.wait_for_text("✘ 33:")
        await editor.press_keys("ctrl+n")
        await editor.wait_for_text("✘ 4:")


async def test_large_job_file_is_checked_on_save(open_editor):
    async with open_editor(b"", "a.toml") as editor:
        await editor.paste_text("#" * MAX_LIVE_CHECK_BYTES + "\nkind = 1")
        await editor.wait_for_text("checked on save")
        await editor.press_keys("ctrl+s")
        await editor.wait_for_text("kind must be one of")


async def test_paste_beyond_limit_is_rejected(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.paste_text("\r" * 2**20)
        await editor.press_keys("ctrl+f")
        await editor.paste_text("x" * 2**20)
        assert editor.buffer_bytes == VALID_PLACEMENT
        assert editor.app.notification_messages == [
            "Nothing was inserted: the editor holds up to 500,000 lines.",
            "Nothing was inserted: a field holds up to 16 KB.",
        ]


async def test_selection_by_shift_mark_and_mouse(open_editor):
    async with open_editor(b"abc\xff\ndef\n") as editor:
        await editor.press_keys("shift+right", "ctrl+x", "end", "ctrl+v")
        assert editor.buffer_bytes == b"bc\xffa\ndef\n"
        await editor.press_keys("home", "ctrl+k", "down", "ctrl+x", "down", "ctrl+v")
        assert editor.buffer_bytes == b"def\nbc\xffa\n"
        await editor.pilot.mouse_down(TextView, offset=(9, 1))
        await editor.pilot.hover(TextView, offset=(10, 2))
        await editor.pilot.mouse_up(TextView, offset=(10, 2))
        await editor.paste_text("1\r2")
        assert editor.buffer_bytes == b"d1\n2\xffa\n"


async def test_find_ignores_case_unless_query_has_uppercase(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("ctrl+f", *"NODE2")
        assert "Not found" in editor.screen_text
        await editor.press_keys("ctrl+a", *"node2", "enter", "f3", "x")
        assert editor.buffer_bytes.endswith(b"Node2\nD2,x\n")


async def test_replace_one_then_all(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("ctrl+e", *"Node", "enter", *"db", "enter")
        assert b"D1,db1,Node2" in editor.buffer_bytes
        await editor.press_keys("ctrl+r")
        assert "2 replaced" in editor.screen_text
        assert editor.buffer_bytes == VALID_PLACEMENT.replace(b"Node", b"db")


async def test_tab_cycles_through_node_names(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("ctrl+d", *"D3,No")
        assert "D3,Node1" in editor.screen_text
        assert editor.buffer_bytes.endswith(b"D3,No")
        await editor.press_keys("tab", "tab", ",", "tab", ";", "tab")
        assert editor.buffer_bytes.endswith(b"D3,Node2,Node1;")


async def test_encoding_switch_preserves_file_bytes(open_editor):
    data = "FORMATID=0101\nD1,n1;売上".encode("cp932")
    async with open_editor(data) as editor:
        assert "売上" not in editor.screen_text
        await editor.press_keys("f10", "ctrl+d", "表", "🙂")
        assert "売上表" in editor.screen_text
        assert editor.buffer_bytes == data + "表".encode("cp932")
        assert "cp932" in editor.app.notification_messages[0]


async def test_long_line_scrolls_horizontally(open_editor):
    async with open_editor(b"#" + "表".encode() * 3000 + b"END") as editor:
        await editor.press_keys("end")
        assert "表END" in editor.screen_text


async def test_oversized_placement_can_be_reduced(open_editor):
    async with open_editor(VALID_PLACEMENT + b"#\n" * 4094) as editor:
        assert "4,097/4,096" in editor.screen_text
        await editor.press_keys("ctrl+n", "ctrl+x")
        assert "4,096/4,096" in editor.screen_text
        assert "✔ valid" in editor.screen_text


async def test_configured_delimiter_is_used(open_editor, tmp_path):
    (tmp_path / "user.toml").write_text('[defaults]\ndatainfo_delimiter = "|"\n')
    async with open_editor(b"FORMATID=0201\nD1,n1;" + b"|" * 32) as editor:
        assert "33 values" in editor.screen_text


async def test_editor_opens_with_invalid_configuration(open_editor, tmp_path):
    (tmp_path / "user.toml").write_text("[")
    async with open_editor(VALID_PLACEMENT) as editor:
        assert "✔ valid" in editor.screen_text
        assert "user.toml" in editor.app.notification_messages[0]


async def test_configuration_is_validated_but_not_submitted(open_editor):
    async with open_editor(b"[defaults]\n", "c.toml") as editor:
        await editor.press_keys("ctrl+r", "ctrl+d", *"retrys = 1")
        await editor.wait_for_text("retries")
        assert editor.app.submitted_paths == []


async def test_submit_validates_job_file_immediately(open_editor):
    async with open_editor(b'kind = "grid"\npre = "a"\ncommand = ["b"]\n', "j.toml") as editor:
        await editor.press_keys("[", "ctrl+r")
        assert editor.app.submitted_paths == []
        await editor.press_keys("ctrl+z", "ctrl+r")
        assert editor.app.submitted_paths == [str(editor.path)]


async def test_every_binding_is_remappable(open_editor):
    async with open_editor(VALID_PLACEMENT) as editor:
        widgets = editor.app.editor_screen.query("*")
        editor_widgets = [
            widget
            for widget in [editor.app.editor_screen, *widgets]
            if "editor" in widget.__module__
        ]
        bindings = [
            binding
            for widget in editor_widgets
            for binding in vars(type(widget)).get("BINDINGS", ())
        ]
        assert all(isinstance(binding, Binding) and binding.id for binding in bindings)
        editor.app.set_keymap({"editor.save": "f11"})
        await editor.press_keys("#", "ctrl+s")
        assert editor.path.read_bytes() == VALID_PLACEMENT
        await editor.press_keys("f11")
        assert editor.path.read_bytes() == b"#" + VALID_PLACEMENT


@pytest.mark.parametrize("size", [(1, 1), (12, 5), (36, 12)])
async def test_tiny_terminal_loses_no_keys(open_editor, size):
    async with open_editor(VALID_PLACEMENT + "D1，n".encode()) as editor:
        await editor.pilot.resize_terminal(*size)
        await editor.press_keys(
            "ctrl+n", "ctrl+t", "ctrl+f", "n", "escape", "pagedown", "ctrl+d", "x"
        )
        assert editor.buffer_bytes.endswith(b"D1,nx")


async def test_flow_file_is_validated_by_flow_parser(open_editor):
    async with open_editor(b"A>B\n", "a.flow") as editor:
        await editor.press_keys("end", ">", "(")
        await editor.press_keys("ctrl+n")
        expected = file_validation.validate_file("flow", b"A>B>(\n", str(editor.path))
        assert expected
        assert set(editor.app.editor_screen.analysis.diagnostics) == set(expected)
        assert "Flow" in editor.screen_text
        assert "Limits" not in editor.screen_text


async def test_completion_includes_configured_nodes(open_editor, tmp_path):
    (tmp_path / "user.toml").write_text('queues.main.nodes = ["db[1-2]"]\nnodes.db10.slots = 1')
    async with open_editor(VALID_PLACEMENT) as editor:
        await editor.press_keys("ctrl+d", *"D3,d", "tab", ",", "d", "tab", "tab")
        assert editor.buffer_bytes.endswith(b"D3,db1,db10")


async def test_misspelled_node_is_fixed_and_never_completed(open_editor, tmp_path):
    (tmp_path / "user.toml").write_text('queues.main.nodes = ["node[1-4]"]')
    async with open_editor(b"FORMATID=0101\nD2,nod3\nD3,node1,parts/p3\n") as editor:
        await editor.press_keys("ctrl+d", *"D4,nod", "tab", "f9")
        assert editor.buffer_bytes == b"FORMATID=0101\nD2,node3\nD3,node1;parts/p3\nD4,node1"


def test_flow_tokenizer_ignores_hash_and_operators_in_strings():
    line = '#1>B {"B": "a>b # c"}'
    tokens = [
        (line[start:end], name) for start, end, name in tokenize_line("flow", line, len(line))
    ]
    assert [token for token in tokens if token[1] != "mark"] == [
        (">", "keyword"),
        ('"B"', "node"),
        ('"a>b # c"', "string"),
    ]


async def test_alt_d_deletes_the_next_word(open_editor):
    async with open_editor(b"first second\n") as editor:
        await editor.press_keys("alt+d")
        assert editor.buffer_bytes.split() == [b"second"]

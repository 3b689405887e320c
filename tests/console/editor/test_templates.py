"""The templates of new files, and the skeleton of a flow's missing orders."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.client.file_validation import FileKind, validate_file
from gridtui.console.screens.editor.templates import build_template
from gridtui.console.text.order_skeleton import build_order_skeleton


@pytest.mark.parametrize("kind", FileKind)
def test_template_is_valid_with_and_without_its_commented_settings(kind, tmp_path):
    template = build_template(kind, [])
    assert validate_file(kind, template, str(tmp_path / "file")) == []
    if kind in (FileKind.JOB, FileKind.CONFIG):
        lines = [line for line in template.splitlines() if b"=" in line or b"[" in line]
        uncommented = b"\n".join(line.removeprefix(b"# ") for line in lines)
        assert validate_file(kind, uncommented, str(tmp_path / "file")) == []


@pytest.mark.parametrize(
    ("node_names", "expected"),
    [(["db10", "db2", "db1"], [b"db1", b"db2"]), (["x" * 40], [b"local", b"local"])],
)
def test_placement_template_names_usable_nodes(node_names, expected):
    lines = build_template(FileKind.PLACEMENT, node_names).splitlines()[-2:]
    assert [line.split(b",")[1].partition(b";")[0] for line in lines] == expected


@pytest.mark.parametrize(
    ("name", "data", "kind"),
    [
        ("close.placement", None, FileKind.PLACEMENT),
        ("close.toml", None, FileKind.JOB),
        ("close.flow", b"", FileKind.FLOW),
        ("user.toml", b"", FileKind.CONFIG),
        ("holidays.txt", None, FileKind.HOLIDAYS),
    ],
)
async def test_new_or_empty_file_starts_from_template(open_editor, name, data, kind):
    async with open_editor(data, name) as editor:
        for text in (f"─ {kind.title()} ─", "✔ valid", "from a template"):
            await editor.wait_for_text(text)
        assert not editor.path.exists() or not editor.path.read_bytes()
        await editor.press_keys("ctrl+s")
        assert editor.path.read_bytes() == build_template(kind, [])


async def test_emptied_job_file_is_not_a_valid_configuration(open_editor):
    async with open_editor(None, "close.toml") as editor:
        await editor.press_keys("ctrl+a", "delete")
        await editor.wait_for_text("kind must be one of")


async def test_pasted_file_replaces_only_untouched_template(open_editor):
    async with open_editor() as editor:
        await editor.paste_text("FORMATID=0101\rD1,n1\r")
        await editor.press_keys("ctrl+u")
        await editor.paste_text("# comment\r")
        assert editor.buffer_bytes == b"# comment\nFORMATID=0101\nD1,n1\n"


async def test_submit_inserts_missing_orders_into_flow_file(open_editor):
    async with open_editor('売>B\r\n{"B": {"class": "true"}}\r\n'.encode(), "a.flow") as editor:
        await editor.press_keys("ctrl+r", *"true")
        expected = '売>B\r\n{"B": {"class": "true"},\r\n  "売": {"class": "true"}\r\n}\r\n'
        assert editor.buffer_bytes.decode() == expected
        assert editor.app.submitted_paths == []


@settings(derandomize=True, deadline=None, max_examples=100)
@given(
    st.lists(st.sampled_from(["A", "売上", 'q"', "b\\", "load"]), min_size=1, unique=True),
    st.integers(0, 4),
    st.sampled_from([None, 2, "absent"]),
    st.sampled_from(["", " \n\n"]),
)
def test_skeleton_defines_exactly_missing_orders(order_ids, defined_count, indent, suffix):
    defined = {order_id: {"class": "}"} for order_id in order_ids[1:][:defined_count]}
    if indent == "absent":
        defined = {}
    orders_json = "" if indent == "absent" else json.dumps(defined, indent=indent)
    text = ">".join(order_ids) + orders_json + suffix
    skeleton = build_order_skeleton(text)
    completed = text[: skeleton.offset] + skeleton.text + text[skeleton.offset :]
    assert build_order_skeleton(completed) is None
    typed = f"{completed[: skeleton.cursor_offset]}x{completed[skeleton.cursor_offset :]}"
    expected = {order_id: {"class": ""} for order_id in order_ids} | defined
    assert json.loads(typed[typed.index("{") :]) == expected | {order_ids[0]: {"class": "x"}}


@pytest.mark.parametrize("text", ["", "A>>B", 'A>B{"A": ', 'fetch{"fecth": {"class": "a"}}', "#A"])
def test_no_skeleton_is_offered_for_mistake(text):
    assert build_order_skeleton(text) is None

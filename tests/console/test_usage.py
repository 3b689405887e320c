"""The formatting of live usage."""

import pytest

from gridtui.console.terminal.output import encode_with_fallbacks
from gridtui.console.text.usage import draw_graph, format_activity, format_short_size
from gridtui.core.states import SubjobState
from gridtui.core.usage import AttemptUsage
from tests.support.console_driver import run_console, type_keys, wait_for_text
from tests.support.fake_engine import build_subjob_row


def join_spans(line):
    return "".join(text for text, _ in line)


def build_running_row(index, last_line, **overrides):
    usage = AttemptUsage(
        sampled_at=0,
        cpu_seconds=1,
        cpu_percent=197,
        memory_bytes=3 << 29,
        peak_memory_bytes=2 << 30,
        last_line=last_line,
        last_output_at=0,
    )
    return build_subjob_row(4, index, SubjobState.RUNNING, usage=usage, **overrides)


def test_graph_has_a_fixed_scale_and_the_newest_sample_at_the_right():
    [sparkline] = map(join_spans, draw_graph([0, 60, 100], 5))
    assert sparkline == "··▁▄▇"
    assert encode_with_fallbacks(sparkline, "ascii") == b".._=#"
    [ramp] = map(join_spans, draw_graph([0, 30, 45, 60, 70, 85, 100], 7))
    assert encode_with_fallbacks(ramp, "ascii") == b"_,-=+*#"
    assert list(map(join_spans, draw_graph([9, 0, 60, 100], 3, height=2))) == [" ▁▇", "▁██"]


@pytest.mark.parametrize(
    ("size_bytes", "expected"), [(0, "0"), (3 << 29, "1.5G"), ((259 << 20) + (1 << 18), "259M")]
)
def test_short_size(size_bytes, expected):
    assert format_short_size(size_bytes) == expected


def test_compact_straggler_mark_leaves_space_for_the_escaped_last_line():
    row = build_running_row(0, "a\x07", straggler_text="4× its usual time")
    assert join_spans(format_activity(row)) == "▲ 4× its usual time  a\\x07"
    assert join_spans(format_activity(row, is_compact=True)) == "▲ 4× a\\x07"


async def test_subjob_table_shows_usage_and_filters_by_last_line(fake_engine):
    fake_engine.update_rows(4, build_running_row(71, "deadlock found"))
    async with run_console(fake_engine) as pilot:
        await wait_for_text(pilot, "STORE001", "LAST LINE")
        await type_keys(pilot, "enter", "/", *"deadlock", "enter")
        await wait_for_text(pilot, "1 of 240", "STORE072", "197%", "1.5G", "deadlock found")

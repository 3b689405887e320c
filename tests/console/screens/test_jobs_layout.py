"""The Jobs screen's panel heights, map, columns, sorting and notifications."""

import math
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gridtui.console.screens.jobs.job_map import JobMap
from gridtui.console.screens.jobs.layout import PanelContents, compute_panel_heights
from gridtui.console.screens.jobs.subjob_model import FAILURES_QUERY, SubjobTableModel
from gridtui.console.text.formatting import format_job_counts
from gridtui.core.reporting.views import FailureGroup
from gridtui.core.states import SubjobState
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)
from tests.support.fake_engine import build_subjob_row


def draw_map(step_sizes, width, height):
    job_map = JobMap()
    job_map.model.update_rows(
        build_subjob_row(1, index, SubjobState.QUEUED, step_index=step_index)
        for step_index, size in enumerate(step_sizes)
        for index in range(size)
    )
    lines = [*job_map.draw_body(width, height), job_map.footer_note]
    return ["".join(text for text, _ in line) for line in lines]


def test_map_has_step_boundaries_and_legend():
    assert draw_map([2, 3, 1, 1], 40, 1) == ["○ ○ ┊ ○ ○ ○ ┊ ○ ○", "○ queued  ┊ next step"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=8), st.integers(1, 50), st.integers(1, 3))
def test_map_fits_its_panel(step_sizes, width, height):
    *lines, _ = draw_map(step_sizes, width, height)
    assert 0 < len(lines) <= height
    assert max(map(len, lines)) <= width


@settings(derandomize=True, deadline=None)
@given(st.builds(PanelContents, *[st.integers(0, 40)] * 6), st.booleans())
def test_subjob_table_keeps_a_row_at_80x24(contents, prefers_jobs):
    heights = compute_panel_heights(
        contents, 22, is_wide=False, is_tall=False, prefers_jobs=prefers_jobs
    )
    assert 22 - sum(heights) >= 3 + min(contents.subjob_row_count, 3)


def test_map_and_output_take_only_the_rows_that_they_need():
    contents = PanelContents(2, 1, 1, 0, subjob_row_count=500, output_line_count=2)
    heights = compute_panel_heights(contents, 48, is_wide=True, is_tall=True, prefers_jobs=False)
    assert (heights.map, heights.output) == (3, 4)


def test_failures_filter_lists_unknown_and_blocked_subjobs_first():
    model = SubjobTableModel()
    states = map(SubjobState, ["failed", "queued", "queued", "unknown"])
    model.update_rows(build_subjob_row(1, index, state) for index, state in enumerate(states))
    group = FailureGroup(SubjobState.QUEUED, "n1 is drained", 1, [], [], blocked_ranges=[(0, 2, 3)])
    for groups, expected in [([group], [2, 3, 0]), ([], [3, 0])]:
        model.set_failure_groups(groups)
        keys = model.build_row_keys(FAILURES_QUERY, "", False, set())
        assert [key.subjob_index for key in keys] == expected


async def test_active_jobs_stay_in_view_while_cursor_is_on_old_job(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "G", "enter")
        names = [fake_engine.job_names[job_id] for job_id in (4, 3, 1)]
        await wait_for_text(pilot, "Subjobs of 1", *names)


async def test_sort_column_is_chosen_by_name_and_arrow_means_ascending(fake_engine):
    async with run_console(fake_engine) as pilot:
        table = pilot.app.screen.subjob_table
        await type_keys(pilot, "enter", "s", *"ti", "enter")
        await wait_for_text(pilot, "TIME↓")
        assert table.current_subjob.ended_at - table.current_subjob.started_at == 39
        await type_keys(pilot, "3", "s", *"node", "enter", "S")
        await wait_for_text(pilot, "NODE↓")
        assert pilot.app.screen.table.current_key == "node5"


async def test_notification_covers_no_panel_and_stays_on_its_screen(fake_engine):
    async with run_console(fake_engine) as pilot:
        pilot.app.notify("first message", timeout=600)

        def is_below_panels():
            *_, border, message, _ = get_screen_text(pilot.app).splitlines()
            return border.startswith("╰") and "first message" in message

        await wait_until(pilot, is_below_panels)
        await type_keys(pilot, "3")
        await wait_for_text(pilot, "CONNECTION")
        await wait_until(pilot, lambda: "first message" not in get_screen_text(pilot.app))


async def test_unknown_variable_is_rejected(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "v", *"pdi", "enter")
        await wait_for_text(pilot, '"pdi" is not a pseudo-variable')
        assert pilot.app.screen.subjob_table.variable_names == []


async def test_cancel_is_not_offered_for_succeeded_subjob(fake_engine):
    async with run_console(fake_engine) as pilot:
        assert "x" in pilot.app.screen.active_bindings
        await type_keys(pilot, "enter", "x")
        await wait_for_text(pilot, "Cancel applies to no subjob here.")
        assert "x" not in pilot.app.screen.active_bindings


async def test_subjob_screen_opens_on_state_and_placement_line(fake_engine):
    inspect_subjobs = fake_engine.inspect_subjobs
    fields = {"placement_line": "STORE003,node3;a", "data_variables": {"UGPSM_DATAINFO": "a"}}
    fake_engine.inspect_subjobs = lambda *subjob_ids, **options: [
        structs.replace(detail, **fields) for detail in inspect_subjobs(*subjob_ids, **options)
    ]
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "f", "enter")
        await wait_for_text(pilot, "State: failed")
        await type_keys(pilot, "v")
        await wait_for_text(pilot, "STORE003,node3;a", "UGPSM_DATAINFO")


async def test_narrow_subjob_row_starts_with_the_last_line_of_a_failure(fake_engine):
    fields = {"reason": "exit status 3", "exit_status": 3, "last_line": "disk quota exceeded"}
    fake_engine.update_rows(4, build_subjob_row(4, 2, SubjobState.FAILED, **fields))
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "f")
        await wait_for_text(pilot, "disk quota exceeded (exit")


async def test_nodes_screen_offers_resume_only_for_a_drained_or_failed_node(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "3")
        await wait_for_text(pilot, "CONNECTION", "d Drain")
        assert "u" not in pilot.app.screen.active_bindings


async def test_job_row_and_step_heading_count_blocked_subjobs_apart(fake_engine):
    fake_engine.rows_by_job[4] = [
        build_subjob_row(4, index, SubjobState.QUEUED, f"s{step}-{index}", step_index=step)
        for step in range(2)
        for index in range(5)
    ]
    group = FailureGroup(SubjobState.QUEUED, "n1 is drained", 2, [], [], blocked_ranges=[(0, 0, 2)])
    detail = fake_engine.get_job("4")
    steps = [structs.replace(step, state_counts={SubjobState.QUEUED: 5}) for step in detail.steps]
    fake_engine.get_job = lambda _: structs.replace(detail, steps=steps, failure_groups=[group])
    async with run_console(fake_engine, size=(160, 50), initial_texts=()) as pilot:
        await wait_for_text(pilot, "▼ 2  ○ 8", "step1  ▼ 2  ○ 3", "step2  ○ 5")


def test_queued_subjobs_of_a_blocked_job_count_as_blocked_without_its_details(fake_engine):
    job = structs.replace(fake_engine.build_job_view(4), remedy="Resume the node")
    text = "".join(text for text, _ in format_job_counts(job))
    assert "▼ 160" in text
    assert "○" not in text


async def test_last_of_continuous_changes_is_shown_in_a_sorted_table(fake_engine):
    async with run_console(fake_engine, size=(160, 50)) as pilot:
        await wait_for_text(pilot, "STORE001")
        await type_keys(pilot, "enter", "s", *"exit", "enter")
        await wait_for_text(pilot, "EXIT↓")
        table = pilot.app.screen.subjob_table
        for index in range(100, 130):
            fake_engine.update_rows(
                4, build_subjob_row(4, index, SubjobState.FAILED, exit_status=index + 100)
            )
        await wait_until(pilot, lambda: table.row_keys[0].subjob_index == 129)
        await wait_for_text(pilot, "✘ 33")


async def test_syncs_before_a_rebuild_share_one_timer(fake_engine):
    async with run_console(fake_engine) as pilot:
        await wait_for_text(pilot, "STORE001")
        screen = pilot.app.screen
        table = screen.subjob_table
        table.select_sort_column("EXIT")
        screen.sync_widgets()
        table._next_rebuild_at = math.inf
        table.model.update_rows([build_subjob_row(4, 100, SubjobState.FAILED)])
        with (
            mock.patch.object(screen, "set_timer") as set_timer,
            mock.patch.object(table, "set_timer", set_timer),
        ):
            for _ in range(10):
                table.update_rows()
        assert set_timer.call_count == 1

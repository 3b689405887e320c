"""The Jobs screen, on a fake engine."""

import os

import pytest
from msgspec import structs

from gridtui.core.operations.request import OperationRequest
from gridtui.core.reporting.views import FailureGroup, normalize_failure_reason
from gridtui.core.states import SubjobState
from gridtui.errors import EngineUnavailableError
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)
from tests.support.fake_engine import build_subjob_row

FAILED_IDS = ("4.STORE003", "4.STORE005", "4.STORE007", "4.STORE015")


@pytest.mark.parametrize(
    ("keys", "expected_request"),
    [
        ("x o o p s enter", OperationRequest("cancel", ("4",), note="oops")),
        ("enter G X enter", OperationRequest("cancel", ("4.STORE240",), is_immediate=True)),
        ("enter space G space h enter", OperationRequest("hold", ("4.STORE240",))),
        ("f r tab n 1 enter", OperationRequest("rerun", FAILED_IDS[:1], node_name="n1")),
        ("f r ctrl+a enter", OperationRequest("rerun", FAILED_IDS)),
        ("f * a enter", OperationRequest("accept", FAILED_IDS)),
        ("tab j r enter", OperationRequest("rerun", ("4.STORE005",))),
        ("enter P 9 9 9 enter backspace enter", OperationRequest("priority", ("4",), priority=99)),
        ("x escape G D enter", OperationRequest("forget", ("1",))),
    ],
)
async def test_operation_targets_cursor_row_marks_filter_or_cause(
    fake_engine, keys, expected_request
):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, *keys.split())
        await wait_until(pilot, lambda: fake_engine.recorded_requests)
    assert fake_engine.recorded_requests == [expected_request]


async def test_operation_lists_targets_before_sending_request(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "*", "x")
        await wait_for_text(pilot, "Cancel 170 subjobs?", "4.STORE071, 4.STORE072", "163 more")
        assert not fake_engine.recorded_requests


async def test_cursor_follows_subjob_when_sort_order_changes(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "s", *"state", "enter", "g", "j")
        table = pilot.app.screen.subjob_table
        assert (table.cursor_index, table.current_subjob.name) == (1, "STORE007")
        fake_engine.update_rows(
            4,
            build_subjob_row(4, 0, SubjobState.FAILED),
            build_subjob_row(4, 1, SubjobState.FAILED),
        )
        await wait_until(pilot, lambda: table.cursor_index == 3)
        assert table.current_subjob.name == "STORE007"


async def test_filter_tracks_updates_and_escape_clears_it(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "/", *"state:failed node3", "enter")
        await wait_for_text(pilot, "3 of 240")
        fake_engine.update_rows(4, build_subjob_row(4, 2, SubjobState.SUCCEEDED))
        await wait_for_text(pilot, "2 of 240")
        await type_keys(pilot, "escape")
        await wait_for_text(pilot, "STORE008")


async def test_visible_rows_show_pending_reason_and_variables(fake_engine):
    async with run_console(fake_engine, (120, 30)) as pilot:
        await type_keys(pilot, "enter", "G", "v", *"out", "enter")
        await wait_for_text(
            pilot, "every slot on node[1-4]", "$out", "/data/gridtui-4/STORE240.out"
        )


async def test_step_heading_collapses_and_selects_its_subjobs(fake_engine):
    fake_engine.rows_by_job[4] = [
        build_subjob_row(
            4, index, SubjobState.QUEUED, f"STORE00{index + 1}", step, id=f"4.s{step}:{index}"
        )
        for step in (0, 1)
        for index in (0, 1)
    ]
    async with run_console(fake_engine, initial_texts=["▾ step1"]) as pilot:
        await type_keys(pilot, "enter", "enter")
        await wait_for_text(pilot, "▸ step1", "▾ step2")
        assert get_screen_text(pilot.app).count("STORE001") == 1
        await type_keys(pilot, "h", "enter")
        await wait_until(
            pilot,
            lambda: (
                fake_engine.recorded_requests == [OperationRequest("hold", ("4.s0:0", "4.s0:1"))]
            ),
        )


async def test_mouse_selects_in_map_sorts_and_confirms(fake_engine):
    async with run_console(fake_engine, (160, 50)) as pilot:
        table = pilot.app.screen.subjob_table
        await pilot.click("#map", offset=(2 + 14, 1))
        await wait_until(pilot, lambda: table.current_subjob.name == "STORE015")
        await pilot.click("#subjobs", offset=(16, 1))
        await wait_for_text(pilot, "STATE↓")
        await type_keys(pilot, "j", "j", "r")
        await wait_for_text(pilot, "Yes, rerun")
        lines = get_screen_text(pilot.app).splitlines()
        y = next(y for y, line in enumerate(lines) if "Yes, rerun" in line)
        await pilot.click(offset=(lines[y].index("Yes, rerun"), y))
        await wait_until(
            pilot,
            lambda: fake_engine.recorded_requests == [OperationRequest("rerun", ("4.STORE015",))],
        )


async def test_markup_and_escape_sequences_in_names_are_shown_literally(fake_engine):
    name = "[/a][b]\x1b[2J"
    fake_engine.job_names[4] = name
    fake_engine.rows_by_job[4][0] = structs.replace(
        fake_engine.rows_by_job[4][2], index=0, id=f"4.{name}", name=name, reason=name
    )
    async with run_console(fake_engine, initial_texts=["STORE002", "─ Failures"]) as pilot:
        for keys, expected_text in [
            ("enter", "STORE002"),
            ("enter", "─ Timeline"),
            ("r", "Yes, rerun"),
        ]:
            await type_keys(pilot, keys)
            await wait_for_text(pilot, expected_text, r"[/a][b]\x1b[2J")
            assert "\x1b" not in get_screen_text(pilot.app)


async def test_every_screen_renders_in_tiny_terminal(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "p")
        await pilot.resize_terminal(12, 5)
        await type_keys(pilot, "enter", "2", "3", "4", "5", "?", "escape", "1", "1")
        await pilot.resize_terminal(80, 24)
        await wait_for_text(pilot, "STORE001 ◆")


async def test_failure_cause_matches_its_subjobs_on_every_node(fake_engine):
    reasons = ["x cannot be run on node1: absent", "x cannot be run on node2: absent", "", "other"]
    rows = [
        build_subjob_row(4, index, SubjobState.LOST, reason=reason)
        for index, reason in enumerate(reasons)
    ]
    fake_engine.update_rows(4, *rows)
    # Failures lists STORE001 as an example, possibly before the subjobs have loaded.
    async with run_console(fake_engine) as pilot:
        await wait_until(pilot, lambda: pilot.app.screen.subjob_table.model.subjob_count)
        cause_table = pilot.app.screen.cause_table
        model = pilot.app.screen.subjob_table.model
        for members in (rows[:2], rows[2:3]):
            cause = FailureGroup(
                state=SubjobState.LOST,
                reason=normalize_failure_reason(members[0].reason, members[0].node_name),
                subjob_count=len(members),
                example_ids=[],
                node_names=[],
            )
            cause_table.set_causes([cause])
            assert model.find_matching_rows([0], cause_table.filter_query) == members
        cause_table.set_causes([])
        assert model.find_matching_rows([0], cause_table.filter_query) == []


async def test_operation_without_targets_shows_message(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "slash", *"zzz", "enter", "x")
        await wait_for_text(pilot, "Cancel applies to no subjob here.")


async def test_columns_are_resized_when_terminal_shrinks(fake_engine):
    narrow_header = "PROGRESS        TIME   LEFT  SUBJOBS"
    async with run_console(fake_engine) as pilot:
        await wait_for_text(pilot, narrow_header)
        await pilot.resize_terminal(160, 50)
        await wait_for_text(pilot, "SUBMITTED")
        await pilot.resize_terminal(80, 24)
        await wait_for_text(pilot, narrow_header)


async def test_uneditable_file_is_rejected_without_exiting(fake_engine, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "e", *"pipe", "enter")
        await wait_for_text(pilot, "pipe cannot be opened", "STORE001")


async def test_engine_start_is_retried_if_exiting_engine_accepts_first_request(fake_engine):
    requests = []

    def get_engine_status():
        requests.append("status")
        fake_engine.is_stopped = len(requests) == 1
        if fake_engine.is_stopped:
            raise EngineUnavailableError("closed")

    fake_engine.get_engine_status = get_engine_status
    async with run_console(fake_engine):
        assert len(requests) == 2


async def test_filter_prompt_is_editable_and_escape_restores_previous_query(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "/", *"re00", "home", *"sto", "enter")
        await wait_for_text(pilot, "/store00  9 of 240", "enter Open")
        await type_keys(pilot, "/", "ctrl+w", *"q" * 90, *" 売上x", "backspace")
        await wait_for_text(pilot, "No subjob matches", "qqq 売上 ")
        await type_keys(pilot, "escape")
        await wait_for_text(pilot, "/store00  9 of 240", "enter Open")


async def test_arrow_keys_move_cursor_while_filter_prompt_is_open(fake_engine):
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "/", *"store01")
        await wait_for_text(pilot, "10 of 240")
        assert get_screen_text(pilot.app).splitlines()[-1].strip() == "/ store01"
        await type_keys(pilot, "down", "down", "enter", "r")
        await wait_for_text(pilot, "Rerun subjob 4.STORE012?")


async def test_blocked_job_shows_its_cause_and_remedy_until_it_continues(fake_engine):
    job = fake_engine.build_job_view(4)
    blocked = structs.replace(job, reason="node2 is unreachable", remedy="Run a command")
    node_names = [node.name for node in fake_engine.node_views]
    async with run_console(fake_engine) as pilot:
        fake_engine.publish_changes(jobs=[blocked])
        banner = "Job 4 is blocked: node2 is unreachable. Run a command."
        await wait_for_text(pilot, banner, "▼ blocked")
        fake_engine.publish_changes(jobs=[job], dropped_node_names=node_names)
        await wait_until(pilot, lambda: "▼" not in get_screen_text(pilot.app))
        assert "blocked" not in get_screen_text(pilot.app)

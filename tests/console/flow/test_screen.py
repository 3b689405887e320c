"""The flow screen's edit view and job view, against a fake engine."""

import asyncio
import contextlib
import json

import pytest
from msgspec import structs
from textual import events

from gridtui.console.navigation import ShowJob, ShowSubjob
from gridtui.console.screens.flow.draft_store import FlowDraftStore
from gridtui.console.screens.flow.text_area import MAX_TEXT_LENGTH
from gridtui.core.states import SubjobState
from gridtui.errors import InvalidInputError
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)
from tests.support.fake_flow_engine import FakeFlowEngine
from tests.support.flow_examples import EXAMPLE_FLOW

ORDERS = json.dumps({"A": {"class": "a.sh", "kv": {"k": "x y"}}, "B": {"class": "b", "exec": "go"}})


@pytest.fixture
def engine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return FakeFlowEngine(tmp_path)


@contextlib.asynccontextmanager
async def open_flow_screen(engine, job_id=None, text=""):
    """Open the flow screen. `app.shown_ids` records the jobs and subjobs that it navigates to."""

    def record_navigation(message):
        match message:
            case ShowJob(target_id, open_flow_tree=True) | ShowSubjob(target_id):
                pilot.app.shown_ids.append(target_id)
                return True
        return post_message(message)

    async with run_console(engine, size=(100, 30), initial_texts=["close"]) as pilot:
        post_message = pilot.app.post_message
        pilot.app.post_message = record_navigation
        pilot.app.shown_ids = []
        await pilot.app.action_flow(job_id)
        await wait_for_text(pilot, "3 ┬ E" if job_id == 5 else "Order")
        if text:
            await paste_text(pilot, text)
        yield pilot


async def paste_text(pilot, text):
    text_area = pilot.app.screen.query_one("FlowTextArea")
    pilot.app.post_message(events.Paste(text))
    await wait_until(pilot, lambda: text in text_area.text)


def find_row(pilot, text):
    return next(row for row in get_screen_text(pilot.app).split("\n") if text in row)


async def test_tree_updates_on_each_key_without_order_definitions(engine):
    async with open_flow_screen(engine) as pilot:
        await type_keys(pilot, *"q>")
        await wait_for_text(pilot, "1 ─ q", "the notation ends here")
        await type_keys(pilot, *"1,n")
        await wait_for_text(pilot, "2 ┬ 1", "└ n", "3 orders")
        assert "Problems" not in get_screen_text(pilot.app)


async def test_overflowing_paste_can_be_undone_and_redone(engine):
    async with open_flow_screen(engine, text="A" + "\n>B" * 40) as pilot:
        await wait_for_text(pilot, "2 orders")
        await type_keys(pilot, "ctrl+z")
        await wait_for_text(pilot, "0 orders")
        await type_keys(pilot, "ctrl+y")
        await wait_for_text(pilot, "2 orders")


async def test_file_name_in_same_burst_as_save_goes_to_prompt(engine, tmp_path):
    async with open_flow_screen(engine, text="A>B") as pilot:
        for key in ("ctrl+s", "x", "enter"):
            pilot.app.post_message(events.Key(key, key if len(key) == 1 else None))
        await wait_until(pilot, (tmp_path / "new.flowx").exists)
    assert (tmp_path / "new.flowx").read_text() == "A>B\n"


async def test_caret_marks_each_diagnostic_column(engine):
    async with open_flow_screen(engine, text="売上>>B C") as pilot:
        await wait_for_text(pilot, "│      ^  ^ ", '1:4 expected an order, not ">"', "1:7 expected")
        await type_keys(pilot, "ctrl+n", "delete", "ctrl+n", "backspace", ",")
        await wait_for_text(pilot, "2 ┬ B", "└ C")


async def test_diagnostic_in_long_line_is_scrolled_into_view(engine):
    async with open_flow_screen(
        engine, text=">".join(f"n{n}" for n in range(200)) + ">>end"
    ) as pilot:
        await wait_for_text(pilot, "expected an order")
        rows = get_screen_text(pilot.app).split("\n")
        caret_row = next(index for index, row in enumerate(rows) if " ^ " in row)
        assert rows[caret_row - 1][rows[caret_row].index("^") :].startswith(">end")


async def test_selected_order_shows_command_and_values(engine):
    async with open_flow_screen(engine, text=f"A>B(A:k:p){ORDERS}") as pilot:
        await type_keys(pilot, "tab", "home")
        await wait_for_text(pilot, "a.sh -k 'x y'", "k = x y")
        await type_keys(pilot, "j")
        await wait_for_text(pilot, "b go -p '<A:k>'")


async def test_markup_and_escape_sequences_are_shown_literally(engine):
    async with open_flow_screen(engine, text="[/a/b]>\x1b[31m>>") as pilot:
        await wait_for_text(pilot, "1 ─ [/a/b]", "2 ─ \\x1b[31m")
        assert "\x1b" not in get_screen_text(pilot.app)


async def test_valid_flow_is_submitted_once(engine, tmp_path):
    async with open_flow_screen(engine, text=f"A>B{ORDERS}") as pilot:
        pilot.app.screen.flow_view.action_run()
        pilot.app.screen.flow_view.action_run()
        await wait_until(pilot, lambda: pilot.app.shown_ids == [3])
        (plan,) = engine.recorded_requests
        assert ([step.name for step in plan.steps], plan.steps[0].working_directory) == (
            ["A", "B"],
            str(tmp_path),
        )


async def test_run_inserts_missing_orders_and_then_reports_engine_error(engine):
    def reject_job(plan, supersede):
        raise InvalidInputError("The disk is full.")

    engine.submit_job = reject_job
    async with open_flow_screen(engine, text="A>B") as pilot:
        await type_keys(pilot, "ctrl+r")
        await wait_for_text(pilot, '"B": {"class": ""}', "needs a class")
        await type_keys(pilot, "a", "ctrl+r", "b")
        await wait_for_text(pilot, '"A": {"class": "a"},', '"B": {"class": "b"}')
        await type_keys(pilot, "f5")
        await wait_for_text(pilot, "The disk is full.")
        assert pilot.app.shown_ids == []


async def test_save_does_not_overwrite_existing_file(engine, tmp_path):
    (file := tmp_path / "new.flow").write_text("mine")
    async with open_flow_screen(engine, text="A>B") as pilot:
        for expected_message, text in (("already exists", "mine"), ("Saved new.flow", "A>B\n")):
            await type_keys(pilot, "ctrl+s")
            await wait_for_text(pilot, "Save as")
            await type_keys(pilot, "enter")
            await wait_for_text(pilot, expected_message)
            assert file.read_text() == text
            file.unlink()


async def test_second_save_overwrites_unless_file_changed_externally(engine, tmp_path):
    async def type_and_save(key):
        await type_keys(pilot, key, "ctrl+s")
        await wait_for_text(pilot, "Save as")
        await type_keys(pilot, "enter")

    file = tmp_path / "new.flow"
    async with open_flow_screen(engine) as pilot:
        for text in ("a", "ab"):
            await type_and_save(text[-1])
            await wait_until(
                pilot, lambda text=text: file.exists() and file.read_text() == text + "\n"
            )
        file.write_text("theirs")
        await type_and_save("c")
        await wait_for_text(pilot, "already exists")
        assert file.read_text() == "theirs"


async def test_draft_is_restored_when_screen_reopens(engine):
    async with run_console(engine, initial_texts="close") as pilot:
        await type_keys(pilot, "F")
        await wait_for_text(pilot, "side by side")
        await type_keys(pilot, *"A>B", "escape")
        await wait_for_text(pilot, "stubborn")
        await type_keys(pilot, "F")
        await wait_for_text(pilot, "2 ─ B")


async def test_clear_discards_draft_and_can_be_undone(engine):
    async with open_flow_screen(engine, text="A>B") as pilot:
        await type_keys(pilot, "ctrl+o")
        await wait_for_text(pilot, "side by side")
        await type_keys(pilot, "ctrl+z")
        await wait_for_text(pilot, "2 ─ B")
        await type_keys(pilot, "ctrl+o")
        await wait_for_text(pilot, "side by side")
    assert not list((engine.state_directory.path / "drafts").iterdir())


async def test_oversized_paste_is_rejected_and_oversized_draft_opens(engine):
    drafts = FlowDraftStore(engine.state_directory, pytest.fail)
    drafts.save_text(text := "A" + " " * MAX_TEXT_LENGTH + ">B>C")
    drafts.close()
    async with open_flow_screen(engine) as pilot:
        await wait_for_text(pilot, "3 orders")
        pilot.app.post_message(events.Paste("x" * 2**20))
        await wait_for_text(pilot, "Nothing was inserted")
        await type_keys(pilot, "backspace", "backspace")
        await wait_for_text(pilot, "2 orders")
        assert pilot.app.screen.query_one("FlowTextArea").text == text[:-2]


async def test_empty_screen_survives_zero_text_width(engine):
    async with open_flow_screen(engine) as pilot:
        await pilot.resize_terminal(4, 24)
        await wait_for_text(pilot, "╭──╮")
        await pilot.resize_terminal(100, 30)
        await wait_for_text(pilot, "fetch > clean")


async def test_job_view_shows_output_of_failed_order(engine):
    async with open_flow_screen(engine, 5) as pilot:
        await wait_for_text(pilot, "Output of 5.J", "receipts_south is locked")
        rows = engine.rows_by_job[5]
        engine.update_rows(5, structs.replace(rows[13], state=SubjobState.TIMED_OUT))
        await wait_for_text(pilot, "timed_out")
        await type_keys(pilot, "f", "down")
        await wait_for_text(pilot, "Output of 5.STORE003")
        engine.update_rows(5, *(structs.replace(row, state=SubjobState.SUCCEEDED) for row in rows))
        await wait_until(pilot, lambda: "Output of" not in get_screen_text(pilot.app))


async def test_alt_d_deletes_the_next_word(engine):
    async with open_flow_screen(engine, text="first second>last") as pilot:
        await type_keys(pilot, "home", "alt+d")
        assert pilot.app.focused.text.strip() == "second>last"


async def test_draft_write_failure_is_reported(engine):
    engine.state_directory.path.touch()
    async with open_flow_screen(engine, text="A>B") as pilot:
        await wait_for_text(pilot, "The draft cannot be written")


async def test_notification_from_a_thread_expires(engine):
    async with open_flow_screen(engine) as pilot:
        await asyncio.to_thread(pilot.app.notify, "short", timeout=0.01)
        await asyncio.to_thread(pilot.app.notify, "long", timeout=600)
        notifications = pilot.app.context.notifications
        await wait_until(pilot, lambda: [item.text for item in notifications.items] == ["long"])


async def test_job_view_updates_state_node_and_values(engine):
    async with open_flow_screen(engine, 5) as pilot:
        await wait_for_text(pilot, "4 nodes", "exit status 3", "a = 2027-01")
        assert find_row(pilot, "3 ┬ E").split()[4:7] == ["●", "running", "node1"]
        await type_keys(pilot, *"jjjjjjj")
        await wait_for_text(pilot, "─ E ─")
        engine.step_values["E"] = {"total": "1207"}
        engine.update_rows(
            5, structs.replace(engine.rows_by_job[5][4], state=SubjobState.SUCCEEDED)
        )
        await wait_for_text(pilot, "total = 1207")
        assert "✔ succeeded" in find_row(pilot, "3 ┬ E")


async def test_enter_opens_most_severe_subjob_of_order(engine):
    async with open_flow_screen(engine, 5) as pilot:
        engine.update_rows(
            5, structs.replace(engine.rows_by_job[5][13], state=SubjobState.TIMED_OUT)
        )
        await wait_for_text(pilot, "timed_out")
        await type_keys(pilot, "f", "enter", "down", "enter")
        await wait_until(pilot, lambda: pilot.app.shown_ids == ["5.J", "5.STORE003"])


@pytest.mark.parametrize(
    ("key", "operation", "ids"), [("x", "cancel", ("5.E",)), ("r", "rerun", ("5",))]
)
async def test_cancel_targets_order_and_rerun_targets_job(engine, key, operation, ids):
    async with open_flow_screen(engine, 5) as pilot:
        await type_keys(pilot, *"jjjjjjj", key)
        await wait_for_text(pilot, f"{ids[0]}?")
        await type_keys(pilot, "enter")
        await wait_until(pilot, lambda: engine.recorded_requests)
        assert [
            (request.operation, request.target_ids) for request in engine.recorded_requests
        ] == [(operation, ids)]


async def test_key_bar_offers_cancel_only_for_unfinished_order(engine):
    async with open_flow_screen(engine, 5) as pilot:
        await type_keys(pilot, *"jjjjjjj")
        await wait_for_text(pilot, "x Cancel")
        await type_keys(pilot, "g")
        await wait_until(pilot, lambda: "x Cancel" not in get_screen_text(pilot.app))


async def test_non_flow_job_shows_message(engine):
    async with open_flow_screen(engine, 4) as pilot:
        await wait_for_text(pilot, "This job is not a flow.")


@pytest.mark.parametrize(
    ("theme", "size"), [("dark", (80, 24)), ("light", (160, 50))], ids=["dark", "light"]
)
@pytest.mark.parametrize("job_id", [None, 5], ids=["edit", "job"])
def test_flow_screen_matches_snapshot(assert_screenshot, tmp_path, job_id, theme, size):
    async def open_flow(pilot):
        await wait_for_text(pilot, "stubborn")
        await pilot.app.action_flow(job_id)
        if job_id:
            await wait_for_text(pilot, "a = 2027-01", "./total.sh", "is locked")
        else:
            await paste_text(pilot, EXAMPLE_FLOW)
            await wait_for_text(pilot, "only in a wait", "all others", "╭─ Z ")

    engine = FakeFlowEngine(tmp_path, config=f'[console]\ntheme = "{theme}"\n')
    assert_screenshot(engine.create_console(), size, prepare_screen=open_flow)

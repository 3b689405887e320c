"""Sorting the subjob table by parameters, pseudo-variables and last lines."""

import gc
import weakref

import pytest
from msgspec import structs

from gridtui.console.screens.jobs import variable_loader
from gridtui.console.screens.jobs.subjob_model import LAST_LINE_TITLE, SubjobTableModel
from gridtui.core.states import SubjobState
from tests.support.console_driver import run_console, type_keys, wait_for_text, wait_until
from tests.support.fake_engine import build_subjob_row


def sort_rows(title, overrides):
    model = SubjobTableModel()
    model.update_rows(
        build_subjob_row(1, index, SubjobState.FAILED, **fields)
        for index, fields in enumerate(overrides)
    )
    return [model[key] for key in model.build_row_keys("", title, False, set())]


@pytest.mark.parametrize(
    "expected", [["-1", "1e-3", "0.01", "0.1", "2", "10"], ["3", "n2", "N10", "nan", ""]]
)
def test_parameter_sorts_numbers_by_value_and_text_naturally(expected):
    rows = sort_rows("lr", [{"parameters": {"lr": value}} for value in reversed(expected)])
    assert [row.parameters["lr"] for row in rows] == expected


def test_parameter_of_another_job_keeps_the_default_order():
    assert [row.index for row in sort_rows("lr", [{}, {}, {}])] == [0, 1, 2]


def test_last_line_column_sorts_ended_subjobs():
    rows = sort_rows(LAST_LINE_TITLE, [{"last_line": line} for line in ("", "b", "A")])
    assert [row.last_line for row in rows] == ["A", "b", ""]


async def test_pseudo_variable_sorts_rows_that_were_never_visible(fake_engine):
    inspect_subjobs = fake_engine.inspect_subjobs
    fake_engine.inspect_subjobs = lambda *subjob_ids, **options: [
        structs.replace(detail, variables={"pid": str(1100 - detail.subjob.index)})
        for detail in inspect_subjobs(*subjob_ids, **options)
    ]
    async with run_console(fake_engine) as pilot:
        table = pilot.app.screen.subjob_table
        await type_keys(pilot, "enter", "v", *"pid", "enter", "s", *"pid", "enter")
        expected = list(reversed(range(240)))

        def list_indexes():
            keys = table.row_keys
            return [key.subjob_index for key in keys if key.step_index == 0 and not key.is_heading]

        await wait_until(pilot, lambda: list_indexes() == expected)


async def test_job_above_the_limit_is_reported_as_not_sorted(fake_engine, monkeypatch):
    monkeypatch.setattr(variable_loader, "MAX_SUBJOB_COUNT", 100)
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "enter", "v", *"pid", "enter", "s", *"pid", "enter")
        await wait_for_text(pilot, "not sorted: over 100 subjobs")


async def test_previous_job_is_freed_without_a_garbage_collection(fake_engine):
    async with run_console(fake_engine) as pilot:
        table = pilot.app.screen.subjob_table
        await wait_until(pilot, lambda: table.model.subjob_count > 0)
        previous_model = weakref.ref(table.model)
        gc.disable()
        try:
            await type_keys(pilot, "down")
            await wait_until(pilot, lambda: previous_model() is None)
        finally:
            gc.enable()

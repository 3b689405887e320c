"""The columns of the results table, and its CSV."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.api.results import BUILT_IN_COLUMNS, ResultTable
from gridtui.core.states import SubjobState
from gridtui.errors import InvalidInputError
from gridtui.formats.csv_rows import format_csv_row
from gridtui.protocol.responses import ResultView

KEYS = st.lists(
    st.builds(
        str.__add__,
        st.sampled_from(["", "param_", "output_", "param_param_", "output_param_"]),
        st.sampled_from(["name", "time", "lr"]),
    ),
    unique=True,
)


def build_result(parameters=(), output_values=()):
    return ResultView(
        name="A",
        state=SubjobState.SUCCEEDED,
        node_name="n1",
        parameters=dict(parameters),
        output_values=dict(output_values),
    )


def test_only_a_repeated_name_gets_a_prefix():
    parameters = dict.fromkeys(["time", "param_time", "lr"], "p")
    table = ResultTable([build_result(parameters, dict.fromkeys(["lr", "state", "loss"], "o"))])
    assert table.columns[len(BUILT_IN_COLUMNS) :] == [
        *("param_param_time", "param_time", "lr"),
        *("output_lr", "output_state", "loss"),
    ]


@settings(derandomize=True, deadline=None)
@given(KEYS, KEYS)
def test_no_value_is_lost_to_a_column_collision(names, keys):
    parameters = {name: f"parameter {name}" for name in names}
    output_values = {key: f"output {key}" for key in keys}
    (row,) = ResultTable([build_result(parameters, output_values)]).iter_rows()
    built_in_cells = ["A", "succeeded", "n1", None, None, None, None]
    assert list(row.values()) == [*built_in_cells, *parameters.values(), *output_values.values()]


def test_table_with_a_key_for_each_subjob_is_rejected():
    with pytest.raises(InvalidInputError, match="4,000 subjobs wrote 4,000 different keys"):
        ResultTable(build_result(output_values={str(number): ""}) for number in range(4000))


@pytest.mark.parametrize(
    "text", ["=1+1", "+A1", "-1+1", "@SUM(A1)", " =1", "\t1", "\r1", "\n=1", "＝1", "-", "-1e5x"]
)
def test_formula_becomes_text(text):
    assert next(csv.reader(io.StringIO(format_csv_row([text]), newline=""))) == [f"'{text}"]


def test_numbers_and_plain_text_are_unchanged():
    cells = ["-1", "+2.5", "-.5", "-1.5e-07", -3, None, "a=b", "0.10", "a;=b"]
    assert format_csv_row(cells) == '-1,+2.5,-.5,-1.5e-07,-3,,a=b,0.10,"a;=b"'


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text('a1 ,;"\r\n\t=-'), min_size=2))
def test_csv_reader_recovers_every_cell(cells):
    (record,) = csv.reader(io.StringIO(format_csv_row(cells) + "\n", newline=""))
    assert [cell.removeprefix("'") for cell in record] == cells

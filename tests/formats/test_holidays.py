"""Holiday files, as people and spreadsheets save them."""

from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.formats.holidays import parse_holidays

EXPECTED = [date(2027, 1, 1), date(2027, 12, 25)]


@pytest.mark.parametrize(
    "data",
    [
        b"2027-01-01\n2027-12-25",
        b"\xef\xbb\xbfDate,Name\r\n2027/1/1,New Year\r\n\r\n2027/12/25,Christmas\r\n,\r\n",
        b'Holidays 2027\n# closed\n"2027-12-25";"25 December"\n  2027.01.01 - New Year\n',
        b"2027 holidays\r20270101\r25/12/2027\r12/25/2027\r1/1/2027",
        "祝日月日,名称\r\n2027/1/1,元日\r\n2027/12/25,休日\r\n".encode("shift_jis"),
        "2027年1月1日\t元日\n\uff12\uff10\uff12\uff17/12/25\n".encode("utf-16"),
        b"sep=;\nBank holidays\n\nDate;Name\n2027-01-01;New Year\n2027-12-25;Christmas\n",
        b"2027-01-01 00:00:00\n2027-12-25T00:00:00\n",
    ],
)
def test_saved_variants_give_same_dates(data):
    assert parse_holidays(data) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("3/4/2027", "ambiguous: write 2027-03-04 or 2027-04-03"),
        ("2027-02-30", "not a date of the calendar"),
        ("27-01-01", "does not start with a date"),
        ("Jan 1, 2027", "does not start with a date"),
        ("2027-12-29 - 2028-01-03", "range"),
        ("2027-12-29,2027-12-30", "several dates"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "2027-01-01\n"])
def test_bad_date_is_error_with_position_even_on_first_line(prefix, line, expected_message):
    _, (diagnostic,) = parse_holidays(f"{prefix} {line}\n".encode())
    assert (diagnostic.line, diagnostic.column) == (prefix.count("\n") + 1, 2)
    assert expected_message in diagnostic.message


def test_file_without_dates_needs_a_comment():
    for data in b"", b"Date,Name\r\n":
        assert [item.code for item in parse_holidays(data)[1]] == ["no-dates"]
    assert parse_holidays(b"# none\n") == ([], [])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.sets(st.dates(date(1970, 1, 1), date(2200, 1, 1)), min_size=1),
    st.sampled_from(["{0:%Y-%m-%d}", "{0.year}/{0.month}/{0.day}", "{0:%Y%m%d}"]),
    st.text("abc ,;é", max_size=8),
)
def test_formatted_dates_round_trip(dates, template, comment):
    text = "".join(f"{template.format(day)} {comment}\n" for day in dates)
    assert parse_holidays(text.encode()) == (sorted(dates), [])

"""Parses a holiday file: a date at the start of each line, and any text after it."""

import re
import unicodedata
from datetime import date

from gridtui.formats.diagnostics import Diagnostic, Severity
from gridtui.formats.text import UTF16_BOMS

MAX_HOLIDAY_FILE_BYTES = 1024 * 1024

_DATE_PATTERN = re.compile(
    r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)(?!\d)日?"
    r"|(?P<first>\d\d?)[-/.](?P<second>\d\d?)[-/.](?P<last>\d{4})(?!\d)"
    r"|(?P<compact>\d{8})(?!\d)",
    re.ASCII,
)
_RANGE_PATTERN = re.compile(r"\s*(-|\u2013|~|\.\.+|to)\s*\d", re.ASCII)
_SECOND_DATE_PATTERN = re.compile(r"[\s,;\"]+(\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d{4})")
# A line that has a day number or starts with a digit is a misspelled date, not a heading.
_DATE_LIKE_PATTERN = re.compile(r"^\d(?!\d{3}\s+[^\d\s])|(?<!\d)\d\d?(?!\d)")


def parse_holidays(data: bytes) -> tuple[list[date], list[Diagnostic]]:
    """Return the sorted dates in `data`, and an error for each line that is not a date.

    Blank lines, `#` comments and the headings before the first date are ignored. The text may be
    in any encoding. A file with no date and no comment, as a failed export leaves, is an error.
    """
    if len(data) > MAX_HOLIDAY_FILE_BYTES:
        message = f"the file is over the limit of {MAX_HOLIDAY_FILE_BYTES:,} bytes"
        return [], [Diagnostic(Severity.ERROR, "too-large", message)]
    text = data.decode("utf-16" if data.startswith(UTF16_BOMS) else "utf-8-sig", "replace")
    dates: set[date] = set()
    diagnostics = []
    has_comment = False
    for number, raw_line in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = unicodedata.normalize("NFKC", raw_line)
        content = line.lstrip(" \t\"',;\ufeff\u200b")
        has_comment |= content.startswith("#")
        if not content.strip() or content.startswith("#"):
            continue
        try:
            dates.add(_parse_date(content))
        except ValueError as error:
            if dates or _DATE_LIKE_PATTERN.search(content):
                diagnostic = Diagnostic(
                    Severity.ERROR,
                    "bad-date",
                    str(error),
                    line=number,
                    column=len(line) - len(content) + 1,
                    length=len(content.split()[0]),
                )
                diagnostics.append(diagnostic)
    if not (dates or diagnostics or has_comment):
        message = 'the file has no dates. If there are no holidays, write the line "# none"'
        diagnostics.append(Diagnostic(Severity.ERROR, "no-dates", message))
    return sorted(dates), diagnostics


def _parse_date(text: str) -> date:
    """Return the date that `text` starts with, or raise ValueError."""
    if not (match := _DATE_PATTERN.match(text)):
        raise ValueError("the line does not start with a date, such as 2027-01-31")
    if _RANGE_PATTERN.match(text, match.end()) or _SECOND_DATE_PATTERN.match(text, match.end()):
        raise ValueError("the line has a range or several dates: put each day on its own line")
    if compact := match["compact"]:
        year, month, day = int(compact[:4]), int(compact[4:6]), int(compact[6:])
    elif match["year"]:
        year, month, day = int(match["year"]), int(match["month"]), int(match["day"])
    else:
        year = int(match["last"])
        month, day = sorted((int(match["first"]), int(match["second"])))
        if month != day <= 12:
            raise ValueError(
                f"{match[0]} is ambiguous: write {year}-{month:02}-{day:02} "
                f"or {year}-{day:02}-{month:02}"
            )
    try:
        return date(year, month, day)
    except ValueError:
        raise ValueError(f"{match[0]} is not a date of the calendar") from None

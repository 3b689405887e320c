"""Schedules on a simulated clock: calendars, daylight-saving changes, outages and crashes."""

from collections import Counter
from datetime import date, datetime, timedelta
from itertools import islice, takewhile
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from gridtui.config.settings import DEFAULT_SETTINGS
from gridtui.core.plan import JobKind, JobPlan, Submitter
from gridtui.core.schedules.calendar import BusinessCalendar
from gridtui.core.schedules.schedule import Schedule, ScheduleDefinition
from gridtui.formats.json_records import decode_record, encode_record

WEEKEND = frozenset({5, 6})
DAY_SECONDS = 86400
START = datetime(2027, 1, 1, tzinfo=ZoneInfo("UTC")).timestamp()


def list_runs(calendar, start, count):
    after = datetime.fromisoformat(start).replace(tzinfo=ZoneInfo(calendar.timezone)).timestamp()
    return [
        f"{calendar.to_local_time(run.time):%m-%d %H:%M%z} {run.business_date:%m-%d}"
        for run in islice(calendar.iter_occurrences(after), count)
    ]


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-14", ["03-14 03:00-0400 03-14", "03-15 02:30-0400 03-15"]),
        ("0,30 2,3 * * *", "2027-03-14", ["03-14 03:00-0400 03-14", "03-14 03:30-0400 03-14"]),
        ("30 1 * * *", "2027-11-07", ["11-07 01:30-0400 11-07", "11-08 01:30-0500 11-08"]),
        ("0 * * * *", "2027-11-07", ["11-07 01:00-0400 11-07", "11-07 02:00-0500 11-07"]),
    ],
)
def test_skipped_or_repeated_time_fires_once(cron, start, expected):
    assert list_runs(BusinessCalendar(cron, "America/New_York"), start, 2) == expected


@pytest.mark.parametrize(
    ("cron", "rules", "expected"),
    [
        # Saturday's 02:00 belongs to Friday. Monday 11 January is a holiday.
        ("0 2 * * *", {}, ["01-09 02:00+0900 01-08", "01-13 02:00+0900 01-12"]),
        ("0 6 10 * *", {}, ["02-10 06:00+0900 02-10", "03-10 06:00+0900 03-10"]),
        ("0 6 10 * *", {"on_closed_day": "next"}, ["01-12 06:00+0900 01-12"]),
        ("0 23 10 * *", {"on_closed_day": "previous"}, ["01-08 23:00+0900 01-08"]),
        (
            "0 6 * * *",
            {"on_closed_day": "next"},
            ["01-12 06:00+0900 01-12", "01-13 06:00+0900 01-13"],
        ),
        ("0 2 * * *", {"business_day": -1}, ["01-30 02:00+0900 01-29", "02-27 02:00+0900 02-26"]),
        ("0 6 * * *", {"business_day": 7}, ["01-12 06:00+0900 01-12", "02-09 06:00+0900 02-09"]),
    ],
)
def test_closed_days_are_judged_on_business_date(cron, rules, expected):
    holidays = frozenset({date(2027, 1, 11)})
    calendar = BusinessCalendar(cron, "Asia/Tokyo", 5 * 3600, WEEKEND, holidays, **rules)
    assert list_runs(calendar, "2027-01-08 12:00", len(expected)) == expected


def test_schedule_that_matches_only_closed_days_has_no_occurrence():
    calendar = BusinessCalendar("* * * * sun", "UTC", closed_weekdays=WEEKEND)
    assert list_runs(calendar, "2027-01-01", 1) == []


@st.composite
def calendars(draw):
    """Draw a calendar, and a predicate and times of day that restate its cron expression."""
    hours = sorted(draw(st.sets(st.sampled_from([0, 1, 2, 3, 23]), min_size=1, max_size=2)))
    minute = draw(st.sampled_from([0, 30]))
    days, is_match = draw(
        st.sampled_from(
            [
                ("* * *", lambda day: True),
                ("* * sun", lambda day: day.weekday() == 6),
                ("1,15 * *", lambda day: day.day in (1, 15)),
            ]
        )
    )
    offsets = draw(st.sets(st.integers(0, 730), max_size=40))
    calendar = BusinessCalendar(
        cron=f"{minute} {','.join(map(str, hours))} {days}",
        timezone=draw(
            st.sampled_from(["America/New_York", "Australia/Lord_Howe", "America/Havana"])
        ),
        day_start_seconds=draw(st.sampled_from([0, 2 * 3600, 5 * 3600])),
        closed_weekdays=draw(st.frozensets(st.integers(0, 6), max_size=3)),
        holidays=frozenset(date(2027, 1, 1) + timedelta(offset) for offset in offsets),
        on_closed_day=draw(st.sampled_from(["skip", "next", "previous"])),
        business_day=draw(st.sampled_from([None, None, 1, -1, 3])),
    )
    return calendar, is_match, [(hour, minute) for hour in hours]


def list_expected_runs(calendar, is_match, clock_times, end):
    """Return the runs from START to `end`, by applying the manual's rules to one day at a time."""

    def is_open(day):
        return day.weekday() not in calendar.closed_weekdays and day not in calendar.holidays

    runs = {}
    zone = ZoneInfo(calendar.timezone)
    for offset in range(-40, int((end - START) / DAY_SECONDS) + 40):
        day = date(2027, 1, 1) + timedelta(offset)
        for hour, minute in clock_times if is_match(day) else ():
            local = datetime(day.year, day.month, day.day, hour, minute)
            business_date = (local - timedelta(seconds=calendar.day_start_seconds)).date()
            step = timedelta({"skip": 0, "next": 1, "previous": -1}[calendar.on_closed_day])
            while step and not is_open(business_date):
                business_date, local = business_date + step, local + step
            month = (business_date.replace(day=1) + timedelta(index) for index in range(31))
            open_days = [d for d in month if d.month == business_date.month and is_open(d)]
            if number := calendar.business_day:
                open_days = [open_days[number - (number > 0)]]
            # The first half hour at which the clock has reached `local`.
            instant = local.replace(tzinfo=zone).timestamp() - 7200
            while datetime.fromtimestamp(instant, zone).replace(tzinfo=None) < local:
                instant += 1800
            if business_date in open_days and START < instant <= end:
                runs[instant] = min(business_date, runs.get(instant, date.max))
    return sorted(runs.items())


def create_schedule(calendar, catch_up="latest"):
    header = JobPlan(JobKind.TASK, "close", DEFAULT_SETTINGS, (), "/")
    definition = ScheduleDefinition("/close.toml", calendar, catch_up, "wait", {}, header)
    schedule = Schedule("close", definition, Submitter("", {}, 0), examined_until=START)
    return schedule.replace_definition(definition, START)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(calendars(), st.sampled_from(["latest", "all", "none"]), st.randoms(use_true_random=True))
def test_each_occurrence_fires_once_or_is_reported_over_two_years(drawn, catch_up, generator):
    calendar, is_match, clock_times = drawn
    end = START + 730 * DAY_SECONDS
    stored = encode_record(create_schedule(calendar, catch_up))
    fired, omitted = [], []
    now = START
    while now < end:
        schedule = decode_record(stored, Schedule)
        now = max(now, schedule.next_run.time if schedule.next_run else end)
        is_outage = generator.random() < 0.1
        now = min(end, now + (generator.uniform(0, 20 * DAY_SECONDS) if is_outage else 1))
        schedule, omissions = schedule.advance_time(now)
        if generator.random() < 0.1 and now < end:
            continue  # a crash before the commit
        omitted += [run for omission in omissions for run in omission.occurrences]
        # The engine may crash after any job, or wait for the previous one.
        while schedule.pending and (generator.random() < 0.9 or now == end):
            fired.append(schedule.pending[0])
            schedule = schedule.remove_pending(schedule.pending[0])
        stored = encode_record(schedule)
    assert Counter(fired + omitted) == Counter(
        list_expected_runs(calendar, is_match, clock_times, end)
    )
    assert fired == sorted(fired)
    assert not (catch_up == "all" and omitted)


@pytest.mark.parametrize(
    ("catch_up", "expected_days"), [("latest", [3]), ("all", [1, 2, 3]), ("none", [])]
)
def test_catch_up_selects_runs_after_outage(catch_up, expected_days):
    schedule = create_schedule(BusinessCalendar("0 2 * * *", "UTC"), catch_up)
    schedule, omissions = schedule.advance_time(START + 2.5 * DAY_SECONDS)
    assert [run.business_date.day for run in schedule.pending] == expected_days
    assert sum(len(omission.occurrences) for omission in omissions) == 3 - len(expected_days)


def test_long_outage_of_frequent_schedule_runs_only_latest():
    schedule = create_schedule(BusinessCalendar("* * * * *", "UTC"))
    now, missed_count = START + 10 * DAY_SECONDS, 0
    while schedule.is_due(now):
        schedule, omissions = schedule.advance_time(now)
        missed_count += sum(len(omission.occurrences) for omission in omissions)
    assert ([run.time for run in schedule.pending], missed_count) == ([now], 14399)


def test_clock_that_steps_back_repeats_no_run_and_does_not_disable_schedule():
    calendar = BusinessCalendar("0 2 * * *", "UTC")
    schedule, _ = create_schedule(calendar).advance_time(START + 7201)
    schedule = structs.replace(schedule, pending=())
    assert not schedule.advance_time(START + 3600)[0].advance_time(START + 7201)[0].pending
    schedule, _ = schedule.advance_time(START + 365 * DAY_SECONDS)
    schedule, _ = schedule.advance_time(START + 9000)
    (expected,) = takewhile(
        lambda run: run.time < START + 2 * DAY_SECONDS, calendar.iter_occurrences(START + 9000)
    )
    assert schedule.next_run == expected

"""Computes a schedule's occurrences from its cron expression, time zone and business calendar."""

__lazy_modules__ = ["cronsim", "zoneinfo"]

import heapq
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from cronsim import CronSim
from msgspec import Struct, field

ClosedDayRule = Literal["skip", "next", "previous"]

_DAY = timedelta(days=1)
_SECOND = timedelta(seconds=1)
_SEARCH_HORIZON = timedelta(days=29 * 366)
"""Weekdays and leap days repeat after 28 years."""


class Occurrence(NamedTuple):
    """One scheduled run. It is stored by position."""

    time: float
    business_date: date


class BusinessCalendar(Struct, frozen=True, omit_defaults=True):
    """The rules that decide when a schedule runs. Each field declares its stored key."""

    cron: str = field(name="cron")
    timezone: str = field(name="timezone")
    day_start_seconds: int = field(name="day_start", default=0)
    """Local times before this belong to the previous business date."""
    closed_weekdays: frozenset[int] = field(name="closed_days", default=frozenset())
    """0 is Monday. At least one weekday is open."""
    holidays: frozenset[date] = field(name="holidays", default=frozenset())
    on_closed_day: ClosedDayRule = field(name="on_closed_day", default="skip")
    business_day: int | None = field(name="business_day", default=None)
    """The only business day of each month that runs: 1 is the first, and -1 the last."""

    def to_local_time(self, timestamp: float) -> datetime:
        return datetime.fromtimestamp(timestamp, ZoneInfo(self.timezone))

    def format_time(self, timestamp: float) -> str:
        """Return `timestamp` in the schedule's time zone, such as "Fri 2027-01-08 02:00 JST"."""
        local_time = self.to_local_time(timestamp)
        return local_time.strftime(f"%a %Y-%m-%d %H:%M{':%S' if local_time.second else ''} %Z")

    def get_business_date(self, timestamp: float) -> date:
        return self._get_local_business_date(self.to_local_time(timestamp).replace(tzinfo=None))

    def is_run_date(self, day: date) -> bool:
        """Return whether business date `day` is open, and is the `business_day` if that is set."""
        if self._is_closed(day) or not self.business_day:
            return not self._is_closed(day)
        # Count the business days from `day` to the first or the last day of its month.
        step = -_DAY if self.business_day > 0 else _DAY
        open_count, other = 0, day
        while other.month == day.month:
            open_count += not self._is_closed(other)
            other += step
        return open_count == abs(self.business_day)

    def iter_occurrences(self, after: float) -> Iterator[Occurrence]:
        """Yield the occurrences later than the Unix time `after`, in order, each time once."""
        local_after = self.to_local_time(after).replace(tzinfo=None, microsecond=0)
        for run_date, source_dates in self._iter_run_dates(
            self._get_local_business_date(local_after)
        ):
            start = max(local_after, self._get_day_start(run_date))
            streams = (self._iter_moved_times(day, run_date, start) for day in source_dates)
            for local_time in heapq.merge(*streams):
                if (timestamp := self._to_timestamp(local_time)) > after:
                    after = timestamp
                    yield Occurrence(timestamp, run_date)

    def _iter_run_dates(self, first_date: date) -> Iterator[tuple[date, list[date]]]:
        """Yield each date that may run, with the dates whose cron times it takes."""
        day = first_date
        while self.on_closed_day == "next" and self._is_closed(day - _DAY):
            day -= _DAY
        horizon = first_date + _SEARCH_HORIZON
        while day < horizon and (
            match := next(self._iter_cron_times(self._get_day_start(day)), None)
        ):
            day = self._get_local_business_date(match)
            run_date = self._move_date(day)
            source_dates = []
            while self._move_date(day) == run_date:
                source_dates.append(day)
                day += _DAY
            if run_date >= first_date and self.is_run_date(run_date):
                horizon = run_date + _SEARCH_HORIZON
                yield run_date, source_dates

    def _iter_moved_times(self, day: date, run_date: date, start: datetime) -> Iterator[datetime]:
        """Yield the cron times of business date `day` as times of `run_date`, from `start`."""
        shift = run_date - day
        for local_time in self._iter_cron_times(start - shift):
            if self._get_local_business_date(local_time) != day:
                return
            yield local_time + shift

    def _iter_cron_times(self, start: datetime) -> Iterator[datetime]:
        return CronSim(self.cron, start - _SECOND)

    def _move_date(self, day: date) -> date:
        """Return the date to which `on_closed_day` moves the runs of `day`."""
        while self.on_closed_day != "skip" and self._is_closed(day):
            day += _DAY if self.on_closed_day == "next" else -_DAY
        return day

    def _is_closed(self, day: date) -> bool:
        return day.weekday() in self.closed_weekdays or day in self.holidays

    def _get_day_start(self, day: date) -> datetime:
        return datetime(day.year, day.month, day.day) + self.day_start_seconds * _SECOND

    def _get_local_business_date(self, local_time: datetime) -> date:
        return (local_time - self.day_start_seconds * _SECOND).date()

    def _to_timestamp(self, local_time: datetime) -> float:
        """Return the first instant at which the clock reads `local_time`, or jumps past it."""
        zone = ZoneInfo(self.timezone)
        while True:
            timestamp = local_time.replace(tzinfo=zone).timestamp()
            if self.to_local_time(timestamp).replace(tzinfo=None) == local_time:
                return timestamp
            local_time = local_time.replace(second=0) + 60 * _SECOND

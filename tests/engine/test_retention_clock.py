"""The retention clock never passes the end time of a job that has only just ended."""

from contextlib import closing

from gridtui.engine import clock
from gridtui.engine.clock_sync import ClockSynchronizer
from gridtui.engine.storage.store import Store
from tests.support.system_shim import YEAR_SECONDS


def test_engine_that_started_with_a_wrong_date_sets_the_next_retention_time(tmp_path, monkeypatch):
    correct_time = 2e9
    wrong_time = correct_time - YEAR_SECONDS
    monkeypatch.setattr(clock, "get_uptime", lambda: 100.0)
    with closing(Store(tmp_path / "store")) as store:
        for engine_time in (correct_time, wrong_time, correct_time):
            monkeypatch.setattr(clock, "get_engine_time", lambda now=engine_time: now)
            retention_time = ClockSynchronizer(store).get_retention_time()
    assert retention_time == wrong_time

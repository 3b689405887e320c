"""Steps of the system clock change no duration, delay no timer and delete no history."""

from pathlib import Path

import pytest

from gridtui.config.schema import Config, ConfigFile
from gridtui.core.scheduler import Scheduler
from gridtui.engine import clock
from gridtui.engine.clock_sync import ClockSynchronizer
from gridtui.engine.storage.store import Store
from gridtui.protocol.requests import ListEventsRequest
from tests.support import blocking_job
from tests.support.polling import wait_until
from tests.support.system_shim import HOUR_SECONDS, YEAR_SECONDS, SystemShim

# This is far longer than any stall of the machine, and shorter than any step.
MAX_DURATION_SECONDS = HOUR_SECONDS / 2


@pytest.fixture
def shim(cli_env):
    shim = SystemShim(cli_env.root_directory / "shim")
    cli_env.env |= shim.env
    return shim


def wait_for_step_event(cli_env, direction):
    text = f"the system clock stepped {direction}"
    wait_until(lambda: text in str(cli_env.client.list_events(ListEventsRequest())))


def test_only_the_clock_module_reads_the_system_clock():
    paths = Path(clock.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if "time.time()" in path.read_text()] == ["clock.py"]


def test_timers_and_durations_ignore_a_step_back_even_across_a_restart(cli_env, shim):
    cli_env.write_config(nodes={"local": {"slots": 3}})
    running = blocking_job.submit_job(cli_env, "A,local")
    blocking_job.wait_until_running(cli_env, running, "A")
    overdue = cli_env.submit_detached("run", "--deadline=4", "--", "sleep", "1000")
    retried = cli_env.submit_detached("run", "--retries=1", "--retry-delay=3", "--", "false")
    shim.set_clock_offset(-HOUR_SECONDS)
    wait_for_step_event(cli_env, "back")
    cli_env.kill_engine()
    cli_env.run_cli("wait", overdue, expected_exit_code=3)
    cli_env.run_cli("wait", retried, expected_exit_code=1)
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", running)
    views = [*cli_env.client.list_jobs(), *cli_env.get_subjob_rows(running).values()]
    durations = [view.ended_at - view.started_at for view in views if view.started_at]
    assert len(durations) >= 3
    assert all(0 <= seconds < MAX_DURATION_SECONDS for seconds in durations)


def test_jump_of_a_year_deletes_no_history_and_expires_no_deadline(cli_env, shim):
    cli_env.run_cli("run", "--", "true")
    job = blocking_job.submit_job(cli_env, "A,local", options=["--deadline=1h"])
    blocking_job.wait_until_running(cli_env, job, "A")
    shim.set_clock_offset(YEAR_SECONDS)
    wait_for_step_event(cli_env, "forward")
    assert "365d" not in cli_env.run_cli("status").stdout
    assert "submit" in cli_env.run_cli("events", "--since=1h").stdout
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job)
    # An engine with no unfinished job starts on the system clock.
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli("run", "--", "true")
    assert [job.id for job in cli_env.client.list_jobs()] == [1, 2, 3]


def test_idle_engine_follows_a_lasting_step_and_retention_catches_up(tmp_path, monkeypatch):
    uptime, system_boot_time = 0, 1e9
    monkeypatch.setattr(clock, "_boot_time", system_boot_time)
    monkeypatch.setattr(clock, "_calendar_boot_time", system_boot_time)
    monkeypatch.setattr(clock, "get_uptime", lambda: uptime)
    monkeypatch.setattr(clock, "read_system_boot_time", lambda: system_boot_time)
    monkeypatch.setattr(clock, "get_engine_time", lambda: clock.get_boot_time() + uptime)
    store = Store(tmp_path / "store.sqlite")
    synchronizer = ClockSynchronizer(store)
    scheduler = Scheduler(Config(ConfigFile("", b""), ConfigFile("", b"")), 1e9)
    scheduler.state.schedule_timer(1e9 + 100, lambda: None)
    system_boot_time += HOUR_SECONDS
    observations = []
    for uptime in (1, 12, 40, HOUR_SECONDS):  # noqa: B007
        synchronizer.synchronize_clock(scheduler)
        retention_lag = clock.get_engine_time() - synchronizer.get_retention_time()
        observations.append((clock.get_system_clock_offset(), retention_lag))
    store.close()
    assert observations == [(HOUR_SECONDS, 0), (HOUR_SECONDS, 0), (0, HOUR_SECONDS), (0, 0)]
    assert clock.get_calendar_time() == clock.get_engine_time()
    assert scheduler.state.next_timer_at == 1e9 + 100 + HOUR_SECONDS

"""The Timeline and Stats screens."""

import threading

import pytest

from gridtui.client.timing_reader import TimingReader
from gridtui.console.screens.timing.time_window import format_offset
from gridtui.core.timing.outline import StepOutline
from gridtui.core.wait_periods import WaitKind
from tests.support.console_driver import (
    get_screen_text,
    run_console,
    type_keys,
    wait_for_text,
    wait_until,
)
from tests.support.fake_engine import DEFAULT_CONFIG_TEXT
from tests.support.timings import AttemptRow, serve_timings

SLOW_NODE_TEXT = "node2 is 3.0× slower than the others"


def build_sales_attempts(slow_factor):
    """Return two steps on three nodes, with a failure that is retried after a blockage."""
    rows = []
    slot_times = {(f"node{node}", slot): 4.0 + slot for node in (1, 2, 3) for slot in range(3)}
    for step, base_seconds in (("load", 16), ("total", 9)):
        for index in range(18):
            key = list(slot_times)[index % 9]
            seconds = (base_seconds + index * 7 % 6) * (slow_factor if key[0] == "node2" else 1)
            start, slot_times[key] = slot_times[key], slot_times[key] + seconds
            usage = {"cpu_seconds": 0.8 * seconds, "peak_memory_bytes": (200 + 9 * index) << 20}
            rows.append(
                AttemptRow(
                    f"{step}:S{index:02}", key[0], start, start + seconds, step=step, **usage
                )
            )
    rows[-1] = rows[-1]._replace(state="failed")
    end = max(row.end for row in rows)
    rows.append(rows[-1]._replace(start=end + 30, end=end + 55, state="succeeded", number=2))
    waits = [(WaitKind.BLOCKED, "node3 is drained (disk swap)", end, end + 30)]
    return rows, {"waits": waits, "steps": [StepOutline("load"), StepOutline("total", (), "load")]}


@pytest.fixture
def jobs(fake_engine):
    rows, fields = build_sales_attempts(3)
    jobs = {4: (rows, fields | {"previous_job_id": 2}), 2: build_sales_attempts(1), 1: ([], {})}
    serve_timings(fake_engine, jobs)
    return jobs


@pytest.mark.parametrize(
    ("key", "theme", "size"),
    [
        ("T", "dark", (80, 24)),
        ("T", "light", (160, 50)),
        ("T", "16-colour", (80, 24)),
        ("i", "dark", (160, 24)),
    ],
    ids=["timeline", "timeline-large", "timeline-16-colour", "stats"],
)
def test_screen_matches_snapshot(assert_screenshot, fake_engine, jobs, key, theme, size):
    config = f'{DEFAULT_CONFIG_TEXT}[console]\ntheme = "{theme}"\n'
    fake_engine.state_directory.user_config_path.write_text(config)

    async def prepare_screen(pilot):
        await wait_for_text(pilot, "STORE001", "─ Failures")
        await type_keys(pilot, key)
        await wait_for_text(pilot, SLOW_NODE_TEXT, "job 2", "? Help")

    assert_screenshot(fake_engine.create_console(), size, prepare_screen=prepare_screen)


async def test_keys_and_mouse_reach_bars_gaps_phases_and_stats(fake_engine, jobs):
    async with run_console(fake_engine) as pilot:

        async def press_and_wait(keys, *texts):
            await type_keys(pilot, *keys.split())
            await wait_for_text(pilot, *texts)

        await press_and_wait(
            "T", "4.total:S17  ✔ succeeded  attempt 2", "its earlier attempt", SLOW_NODE_TEXT
        )
        await press_and_wait("left", "node3 slot 0  idle", "blocked for 30s: node3 is drained")
        await press_and_wait("f", "4.total:S17  ✘ failed")
        await press_and_wait("c", "waited for the slot of")
        await type_keys(pilot, "+", "+", "+")
        await wait_until(pilot, lambda: "▏0s" not in get_screen_text(pilot.app))
        await press_and_wait("escape", "▏0s")
        await press_and_wait("v home right", "of 3 slots in use")
        await press_and_wait("v pageup pageup home", "Queued  4s")
        await press_and_wait("down right", "Step load")
        await pilot.click("#chart", offset=(15, 10))
        await wait_for_text(pilot, "4.load:S")
        await press_and_wait("i", "against 2 sales", "WALL TIME")
        await press_and_wait("c 1 enter", "against 1 sales")
        await press_and_wait("escape", "STORE001")


async def test_live_job_is_followed_and_enter_opens_the_attempt(fake_engine, jobs):
    rows = [AttemptRow("STORE003", "node3", 1, 3, "running")]
    jobs[4] = rows, {"is_live": True}
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "T")
        await wait_for_text(pilot, "4.STORE003  ● running")
        failed = rows[0]._replace(state="failed")
        jobs[4] = [failed, rows[0]._replace(start=5, end=9, number=2)], {"is_live": True}
        await wait_for_text(pilot, "4.STORE003  ✘ failed")
        await type_keys(pilot, "enter")
        await wait_for_text(pilot, "attempt 1 of 2")


@pytest.mark.parametrize("row_count", [0, 3000])
async def test_empty_and_dense_jobs_are_drawn_at_any_size(fake_engine, jobs, row_count):
    rows = [AttemptRow(str(n), f"n{n % 3}", n / 3, n / 3 + 0.9) for n in range(row_count)]
    rows[1530:1531] = [row._replace(state="failed") for row in rows[1530:1531]]
    jobs[4] = rows, {}
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "T")
        await wait_for_text(pilot, "busy")
        for size in (1, 1), (6, 7), (9, 9), (80, 24):
            await pilot.resize_terminal(*size)
            await type_keys(pilot, "+", "right", "v", "down", "c", "0")
        # One failure among thousands of narrow bars is visible, as well as the legend's.
        expected_count = 1 + bool(rows)
        await wait_until(
            pilot,
            lambda: get_screen_text(pilot.app).partition("\n")[2].count("✘") == expected_count,
        )


def test_axis_labels_are_exact():
    offsets = 0, 0.005, 1.5, 120, 61.25, 3600, 3630
    assert list(map(format_offset, offsets)) == [
        "0s",
        "0.005s",
        "1.5s",
        "2m",
        "1m01.25s",
        "1h",
        "1h00m30s",
    ]


async def test_zoom_during_loading_leaves_the_whole_job_in_view(fake_engine, jobs, monkeypatch):
    may_read = threading.Event()
    read_timings = TimingReader.read_timings

    def read_after_event(reader):
        may_read.wait(60)
        return read_timings(reader)

    monkeypatch.setattr(TimingReader, "read_timings", read_after_event)
    async with run_console(fake_engine) as pilot:
        await type_keys(pilot, "T")
        await wait_for_text(pilot, "Loading…", "critical path")
        await type_keys(pilot, "+")
        may_read.set()
        await wait_for_text(pilot, "▏0s", "4.total:S17  ✔ succeeded  attempt 2")

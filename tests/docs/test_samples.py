"""Every file in sample_configs/ is checked or run."""

import subprocess
import sys

import pytest

from tests.support.cli_environment import wait_until
from tests.support.sample_configs import copy_samples, list_sample_names

CHECKED_SAMPLES = [
    name for name in list_sample_names() if name.endswith((".toml", ".placement", ".flow"))
]
BROKEN_SAMPLE = "demo/broken.placement"
# Programs and their inputs, by the tests that run them.
RUN_SAMPLES_BY_SUITE = {
    "tests/batch": ["array/collatz.c", "array/primes.py", "array/squares.sh"],
    "tests/docs": [
        "demo/forecast.sh",
        "demo/stubborn.sh",
        "demo/total.sh",
        "python/refine.py",
        *("nightly/extract.sh", "nightly/holidays.txt", "nightly/merge.sh"),
        *("nightly/notify.sh", "nightly/total.sh"),
    ],
    "tests/engine": [
        *("each/count.sh", "each/texts/rain.txt", "each/texts/tides.txt"),
        *("primes/merge.sh", "primes/sieve.sh", "primes/split.sh"),
        *("weblog/weblog.py", "weblog/weblog.sh"),
    ],
}


@pytest.fixture
def demo_env(cli_env):
    copy_samples(cli_env.work_directory)
    cli_env.state_directory.user_config_path.write_text(
        (cli_env.work_directory / "demo/config.toml").read_text()
    )
    return cli_env


def test_every_sample_is_checked_or_run():
    run_samples = [name for names in RUN_SAMPLES_BY_SUITE.values() for name in names]
    assert sorted(CHECKED_SAMPLES + run_samples) == list_sample_names()


def test_only_broken_placement_has_diagnostics_and_has_documented_five(demo_env):
    demo_env.state_directory.site_config_path.write_text('[nodes."Node[1-4]"]')
    entries = demo_env.run_cli_json("check", *CHECKED_SAMPLES, expected_exit_code=1)
    codes_by_file = {e["file"]: [d["code"] for d in e["diagnostics"]] for e in entries}
    expected = [
        "lookalike",
        "duplicate-node",
        "indented-comment",
        "duplicate-data-id",
        "bad-data-id",
    ]
    assert codes_by_file == {name: [] for name in CHECKED_SAMPLES} | {BROKEN_SAMPLE: expected}


def test_demo_subjob_fails_once_and_rerun_succeeds(demo_env):
    cli_env = demo_env
    # The sample sleeps only so that viewers can follow it, so disable sleep.
    cli_env.write_script("sleep", "")
    cli_env.env["PATH"] = f"{cli_env.work_directory}:{cli_env.env['PATH']}"
    placement = cli_env.write_placement(
        "S1,node1;east,100,locked", "S2,node2;west,100", format_id="0201"
    )
    cli_env.run_cli("grid", "--dir", "demo", placement, "--", "./total.sh", expected_exit_code=1)
    assert cli_env.get_subjob_states(1) == {"S1": "failed", "S2": "succeeded"}
    cli_env.run_cli("rerun", 1)
    assert cli_env.run_cli("logs", "1.S1").stdout.endswith("closed the week for S1\n")


def test_demo_stubborn_task_ends_only_by_sigkill(demo_env):
    cli_env = demo_env
    job_id = cli_env.submit_detached("submit", "--cancel-wait-time", 0.2, "demo/stubborn.toml")
    wait_until(lambda: cli_env.read_lines("demo/gridtui-1/stubborn.out"), "its trap to be set")
    cli_env.run_cli("cancel", job_id)
    cli_env.run_cli("wait", job_id, expected_exit_code=3)
    assert "stubborn is gone at last, by signal 9" in cli_env.run_cli("events", job_id).stdout


def test_python_sample_finds_the_minimum(demo_env):
    output = subprocess.check_output(
        [sys.executable, "python/refine.py"], env=demo_env.env, cwd=demo_env.work_directory
    )
    assert output.splitlines()[-1] == b"step 0.01: x = 0.37"


def test_nightly_extract_notifies_of_a_missing_sales_file(demo_env):
    cli_env = demo_env
    cli_env.run_cli("schedule", "add", "nightly/extract.toml")
    job_id = cli_env.run_cli("schedule", "run", "extract", "--date", "2026-01-30").stdout.strip()
    entry = f"== failure: job {job_id} for 2026-01-30"
    wait_until(lambda: entry in cli_env.read_lines("nightly/notifications.log"), "the notification")

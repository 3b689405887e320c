"""Times jobs on nodes that are a round trip of 100 ms away."""

import subprocess

from benchmarks.measurement import (
    measure_medians,
    open_distant_environment,
    report_row,
    report_under,
    time_call,
)
from tests.support.cli_environment import CliEnvironment

NODES = ("--nodes", "n[1-4]")
SLOT_COUNT = 8
RUN_COUNT = 3
SLEEP_SECONDS = 0.3
SLEEP_SUBJOB_COUNT = 320
SHORT_SUBJOB_COUNT = 2000
FILE_COUNT = 100


def time_job(cli_env: CliEnvironment, command: str, *arguments: object) -> float:
    return time_call(
        lambda: cli_env.run_cli(command, *NODES, *arguments, stdout=subprocess.DEVNULL)
    )


def measure_slot_usage(cli_env: CliEnvironment) -> None:
    arguments = ("--count", SLEEP_SUBJOB_COUNT, "sleep", SLEEP_SECONDS)
    seconds = measure_medians({"": lambda: time_job(cli_env, "array", *arguments)}, RUN_COUNT)[""]
    usage = SLEEP_SUBJOB_COUNT * SLEEP_SECONDS / SLOT_COUNT / seconds
    report_row("100 ms: slots busy with 0.3 s subjobs", f"{usage:.1%}", "90%", usage >= 0.9)


def measure_failure_limit(cli_env: CliEnvironment) -> None:
    arguments = ("--count", SHORT_SUBJOB_COUNT, "/bin/true")
    cases = {
        "limit": lambda: time_job(cli_env, "array", "--max-failures", 10, *arguments),
        "none": lambda: time_job(cli_env, "array", *arguments),
    }
    durations = measure_medians(cases, RUN_COUNT)
    label = "100 ms: short subjobs with max_failures, against none"
    report_under(label, durations["limit"] / durations["none"], 1.5, "times as long")


def measure_small_files(cli_env: CliEnvironment) -> None:
    names = [cli_env.write_file(f"{index}.txt", "text\n" * 200).name for index in range(FILE_COUNT)]
    cases = {"": lambda: time_job(cli_env, "each", *names, "--", "wc", "-l")}
    seconds = measure_medians(cases, RUN_COUNT)[""]
    report_under(f"100 ms: each of {FILE_COUNT} small files", seconds, 1.5, "s")


def main() -> None:
    with open_distant_environment() as cli_env:
        cli_env.write_config(nodes={"n[1-4]": {"slots": SLOT_COUNT // 4}})
        time_job(cli_env, "array", "--count", SLOT_COUNT, "true")
        measure_slot_usage(cli_env)
        measure_failure_limit(cli_env)
        measure_small_files(cli_env)

"""Bulk data through `run`'s standard input and output, and `logs` on a slow link, against ssh.

An optional argument is the number of megabytes to pass through `run`.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.measurement import (
    ROUND_TRIP_SECONDS,
    measure_medians,
    open_control_masters,
    open_distant_environment,
    open_ssh_environment,
    read_memory_megabytes,
    report_speedup,
    report_under,
    write_random_file,
)
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment

PIPED_MEGABYTES = 1000
LOG_MEGABYTES = 30
RUN_COUNT = 3
MAX_GROWTH_MEGABYTES = 64


def time_pipeline(
    cli_env: CliEnvironment, command: list[str], input_path: Path | str, expected_bytes: int
) -> tuple[float, float]:
    """Run `cat input_path | command | wc -c`. Return its seconds, and the command's peak MB."""
    options = {"cwd": cli_env.work_directory, "env": cli_env.env, "stdout": subprocess.PIPE}
    started_at = time.perf_counter()
    with (
        subprocess.Popen(["cat", input_path], **options) as source,
        subprocess.Popen(
            command, stdin=source.stdout, stderr=subprocess.DEVNULL, **options
        ) as process,
        subprocess.Popen(["wc", "-c"], stdin=process.stdout, **options) as counter,
    ):
        _, status, usage = os.wait4(process.pid, 0)
        assert (status, int(counter.stdout.read())) == (0, expected_bytes)
    return time.perf_counter() - started_at, usage.ru_maxrss / 1024


def measure_piped_data(cli_env: CliEnvironment, megabytes: int) -> None:
    path = cli_env.work_directory / "large"
    write_random_file(path, megabytes)
    size_bytes = path.stat().st_size
    run = [GRIDTUI_EXECUTABLE, "run", "--nodes", "n1", "--"]
    client_peaks = []

    def time_gridtui(command: list[str], input_path: Path | str, expected_bytes: int) -> float:
        seconds, peak_megabytes = time_pipeline(cli_env, run + command, input_path, expected_bytes)
        client_peaks.append(peak_megabytes)
        for directory in cli_env.work_directory.glob("gridtui-*"):
            shutil.rmtree(directory)
        return seconds

    small_path = cli_env.write_file("small", "x")
    time_gridtui(["cat"], small_path, 1)
    pids = {"engine": cli_env.get_engine_pid(), "runner": cli_env.get_runner_pid("n1")}
    initial_peaks = {name: read_memory_megabytes(pid, "VmHWM") for name, pid in pids.items()}
    cases = {
        "standard input": (["wc", "-c"], path, len(f"{size_bytes}\n")),
        "standard output": (["cat", str(path)], os.devnull, size_bytes),
        "input and output": (["cat"], path, size_bytes),
    }
    with open_control_masters(cli_env, ["n1"]) as options:
        for name, (command, *streams) in cases.items():
            ssh_command = ["ssh", *options, "n1", *command]
            durations = measure_medians(
                {
                    "ours": lambda: time_gridtui(command, *streams),  # noqa: B023
                    "ssh": lambda: time_pipeline(cli_env, ssh_command, *streams)[0],  # noqa: B023
                },
                RUN_COUNT,
            )
            label = f"{megabytes / 1000:g} GB through run's {name}, against ssh"
            report_rates(label, megabytes, durations)
    growths = {"client": max(client_peaks) - client_peaks[0]} | {
        name: read_memory_megabytes(pid, "VmHWM") - initial_peaks[name]
        for name, pid in pids.items()
    }
    for name, growth in growths.items():
        report_under(f"  growth of the {name}'s peak memory", growth, MAX_GROWTH_MEGABYTES, "MB")


def measure_distant_logs(cli_env: CliEnvironment) -> None:
    path = cli_env.work_directory / "log"
    write_random_file(path, LOG_MEGABYTES)
    job_id = cli_env.submit_detached("run", "--nodes", "n1", "--", "cat", path)
    cli_env.run_cli("wait", job_id)

    def time_download(*command: str) -> float:
        return time_pipeline(cli_env, list(command), os.devnull, path.stat().st_size)[0]

    with open_control_masters(cli_env, ["n1"]) as options:
        durations = measure_medians(
            {
                "ours": lambda: time_download(GRIDTUI_EXECUTABLE, "logs", job_id),
                "ssh": lambda: time_download("ssh", *options, "n1", "cat", str(path)),
            },
            RUN_COUNT,
        )
    label = f"logs of {LOG_MEGABYTES} MB at {ROUND_TRIP_SECONDS * 1000:g} ms, against ssh cat"
    report_rates(label, LOG_MEGABYTES, durations)


def report_rates(label: str, megabytes: int, durations: dict[str, float]) -> None:
    note = f"({megabytes / durations['ours']:.0f} MB/s, {megabytes / durations['ssh']:.0f} MB/s)"
    report_speedup(label, durations["ours"], durations["ssh"], 0.5, note)


def main(megabytes: int = PIPED_MEGABYTES) -> None:
    with open_ssh_environment() as cli_env:
        measure_piped_data(cli_env, megabytes)
    with open_distant_environment() as cli_env:
        measure_distant_logs(cli_env)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

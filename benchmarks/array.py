"""Large local arrays, and packed arrays compared with plain `sbatch --array` on a private Slurm.

Slurm requires root. Command-line arguments select parts: local, million, slurm.
"""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measurement import (
    measure_stall,
    open_local_environment,
    read_memory_megabytes,
    report_row,
    report_speedup,
    report_under,
    run_parts,
    time_call,
    time_command,
)
from gridtui.formats.array_protocol import MAX_ARRAY_TASKS
from gridtui.specs.array import MAX_SUBMITTED_TASKS
from tests.support.batch_schedulers import BatchCliEnvironment, FakePbsScheduler, RealScheduler
from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until

RUN_COUNT = 3
SMALL_TASK_COUNT = 4000
LARGE_TASK_COUNT = 100_000
SLURM_TASK_COUNT = 2000
CLIENT_SCRIPT = 'echo TUTHPCLIB4D:submit:$1; read i; [ $i -lt 0 ] || echo "task $i"'


def run_local_array(task_count: int) -> tuple[float, float]:
    """Return the tasks per second and the engine's peak memory in MB.

    Output files are disabled at every size, to match the default for a large array.
    """
    with open_local_environment() as cli_env:
        cli_env.write_config(nodes={"local": {"slots": 8}})
        cli_env.run_cli("run", "--", "true")
        options = "--local", "--out", "none", "--rep", "none", "--count", task_count
        submitter = cli_env.start_cli("array", *options, "true")
        elapsed = time_call(submitter.communicate)
        assert not submitter.returncode
        return task_count / elapsed, read_memory_megabytes(cli_env.get_engine_pid(), "VmHWM")


def measure_local_rate() -> None:
    small_rate = statistics.median(run_local_array(SMALL_TASK_COUNT)[0] for _ in range(RUN_COUNT))
    large_rate, peak_megabytes = run_local_array(LARGE_TASK_COUNT)
    title = f"Local array of {LARGE_TASK_COUNT:,} tasks"
    rates = f"({large_rate:,.0f} and {small_rate:,.0f} per second)"
    report_speedup(
        f"{title}: rate against {SMALL_TASK_COUNT:,}", 1 / large_rate, 1 / small_rate, 0.8, rates
    )
    report_under(f"{title}: engine peak memory", peak_megabytes, 300, "MB")


def time_operations(cli_env: CliEnvironment, task_count: int) -> tuple[dict[str, float], float]:
    """Return another client's longest wait for each command, and the engine's peak memory in MB."""
    cli_env.run_cli("engine", "start")
    commands = {
        "submit": ("array", "--detach", "--count", task_count, "sleep", 600),
        **{name: (name, 1) for name in ("why", "hold", "release", "cancel")},
        "rerun": ("rerun", "--detach", 1),
    }
    stalls = {name: measure_stall(cli_env, *arguments) for name, arguments in commands.items()}
    return stalls, read_memory_megabytes(cli_env.get_engine_pid(), "VmHWM")


@contextmanager
def open_paused_batch_environment() -> Iterator[CliEnvironment]:
    """Yield an environment whose default queue is a fake PBS Pro that starts no job."""
    with tempfile.TemporaryDirectory() as directory:
        scheduler = FakePbsScheduler("pbspro", Path(directory, "pbs"))
        with BatchCliEnvironment(Path(directory), scheduler) as cli_env:
            (scheduler.directory / "paused").touch()
            cli_env.configure_queue(max_array_size=1000)
            yield cli_env


def measure_largest_array() -> None:
    for label, open_environment, task_count, run_count in (
        ("local", open_local_environment, MAX_ARRAY_TASKS, RUN_COUNT),
        ("batch", open_paused_batch_environment, MAX_ARRAY_TASKS, RUN_COUNT),
        ("batch", open_paused_batch_environment, MAX_SUBMITTED_TASKS, 1),
    ):
        runs = []
        for _ in range(run_count):
            with open_environment() as cli_env:
                runs.append(time_operations(cli_env, task_count))
        all_stalls, peaks = zip(*runs, strict=True)
        title = f"{task_count:,} {label} tasks"
        for name in all_stalls[0]:
            seconds = statistics.median(stalls[name] for stalls in all_stalls)
            report_under(f"{title}: {name} stalls other clients", seconds, 0.25, "s")
        report_under(f"{title}: engine peak memory", statistics.median(peaks), 100, "MB")


def measure_slurm_packing() -> None:
    title = f"{SLURM_TASK_COUNT:,} tasks on Slurm"
    if os.geteuid():
        report_row(title, "not run: only root can start Slurm")
        return
    with (
        RealScheduler("slurm", EXTRA_CONF=f"MaxArraySize={SLURM_TASK_COUNT}") as cluster,
        tempfile.TemporaryDirectory() as directory,
        BatchCliEnvironment(Path(directory), cluster) as cli_env,
    ):
        cli_env.write_config()
        client_script = cli_env.write_script("client", CLIENT_SCRIPT)

        def run_plain_array() -> None:
            script = f"#!/bin/sh\necho $SLURM_ARRAY_TASK_ID | {client_script} {SLURM_TASK_COUNT}\n"
            array = f"--array=0-{SLURM_TASK_COUNT - 1}"
            cluster.run_command(
                "sbatch", array, f"--chdir={cli_env.work_directory}", stdin_text=script
            )
            # Poll the output files, because squeue queries would slow the controller.
            while len(list(cli_env.work_directory.glob("slurm-*.out"))) < SLURM_TASK_COUNT:
                time.sleep(0.5)

        def time_packed_array(*options: str) -> float:
            wait_until(lambda: not cluster.list_active_jobs())
            return time_command(
                cli_env, "array", *options, client_script, SLURM_TASK_COUNT, run_count=1
            )

        baseline = time_call(run_plain_array)
        for label, options, target in [("default packing", (), 4), ("m=10", ("--th:m=10",), 10)]:
            elapsed = statistics.median(time_packed_array(*options) for _ in range(RUN_COUNT))
            note = f"({elapsed:.1f} s and {baseline:.1f} s)"
            report_speedup(f"{title}, {label}, against sbatch", elapsed, baseline, target, note)


def main(part_names: Sequence[str] = ()) -> None:
    parts = {
        "local": measure_local_rate,
        "million": measure_largest_array,
        "slurm": measure_slurm_packing,
    }
    run_parts(parts, part_names)


if __name__ == "__main__":
    main(sys.argv[1:])

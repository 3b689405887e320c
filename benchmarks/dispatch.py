"""Uneven tasks on a private Slurm, against the ideal schedule and against fixed assignment.

Slurm requires root. Command-line arguments select parts: uneven, pending.
"""

import heapq
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.measurement import report_row, report_speedup, report_under, run_parts
from tests.support.batch_schedulers import BatchCliEnvironment, RealScheduler
from tests.support.polling import wait_until
from tests.support.process_stats import read_cpu_seconds

TASK_COUNT = 2000
BATCH_JOB_COUNT = 20
SHORT_TASK_SECONDS = 0.2
PENDING_JOB_COUNT = 300
IDLE_SECONDS = 60
# It appends the times at which the task starts and ends.
TASK_SCRIPT = 'start=$EPOCHREALTIME; sleep $(<"durations/$1"); echo $start $EPOCHREALTIME >> times'


def compute_ideal_seconds(durations: Sequence[float]) -> float:
    """Return the time in which free batch jobs run the tasks in order, with no overhead."""
    end_times = [0.0] * BATCH_JOB_COUNT
    for duration in durations:
        heapq.heapreplace(end_times, end_times[0] + duration)
    return max(end_times)


def take_elapsed_seconds(cli_env: BatchCliEnvironment) -> float:
    """Return the time from the first task's start to the last one's end, and clear the record."""
    wait_until(lambda: not cli_env.scheduler.list_active_jobs())
    times = [list(map(float, line.split())) for line in cli_env.read_lines("times")]
    assert len(times) == TASK_COUNT
    (cli_env.work_directory / "times").unlink()
    return max(end for _, end in times) - min(start for start, _ in times)


def write_durations(cli_env: BatchCliEnvironment, durations: Sequence[float]) -> None:
    (cli_env.work_directory / "durations").mkdir(exist_ok=True)
    for index, duration in enumerate(durations):
        cli_env.write_file(f"durations/{index}", f"{duration:.3f}")


def time_dynamic_dispatch(cli_env: BatchCliEnvironment) -> float:
    options = "--count", TASK_COUNT, "--max-jobs", BATCH_JOB_COUNT
    script = TASK_SCRIPT.replace("$1", "$GRIDTUI_INDEX")
    cli_env.start_cli("array", *options, "bash", "-c", script).communicate()
    return take_elapsed_seconds(cli_env)


def time_fixed_assignment(cli_env: BatchCliEnvironment) -> float:
    """Run task t in batch job t mod BATCH_JOB_COUNT, with a shell loop and no other overhead."""
    script = (
        f"#!/bin/bash\nrun_task() {{ {TASK_SCRIPT}; }}\n"
        f"for i in $(seq $SLURM_ARRAY_TASK_ID {BATCH_JOB_COUNT} {TASK_COUNT - 1})\n"
        "do run_task $i; done\n"
    )
    options = f"--array=0-{BATCH_JOB_COUNT - 1}", f"--chdir={cli_env.work_directory}"
    cli_env.scheduler.run_command("sbatch", "--wait", *options, stdin_text=script)
    return take_elapsed_seconds(cli_env)


def measure_uneven_tasks(cli_env: BatchCliEnvironment) -> None:
    title = f"{TASK_COUNT:,} tasks on {BATCH_JOB_COUNT} Slurm jobs"
    generator = random.Random(1)
    durations = [SHORT_TASK_SECONDS * generator.paretovariate(1.8) for _ in range(TASK_COUNT)]
    write_durations(cli_env, durations)
    elapsed, ideal = time_dynamic_dispatch(cli_env), compute_ideal_seconds(durations)
    note = f"({elapsed:.1f} s and {ideal:.1f} s)"
    report_under(f"{title}, Pareto, against the ideal", elapsed / ideal, 1.15, "times", note)

    # Every 20th task is long, as when one parameter of a sweep decides the duration.
    durations = [SHORT_TASK_SECONDS / 4 * (1 if index % 20 else 30) for index in range(TASK_COUNT)]
    for label, min_ratio in [("each 20th", 2), ("a random 5%", 1)]:
        write_durations(cli_env, durations)
        elapsed, fixed = time_dynamic_dispatch(cli_env), time_fixed_assignment(cli_env)
        note = f"({elapsed:.1f} s and {fixed:.1f} s)"
        report_speedup(f"{title}, {label} long, against fixed", elapsed, fixed, min_ratio, note)
        generator.shuffle(durations)


def measure_pending_jobs(cli_env: BatchCliEnvironment) -> None:
    cli_env.write_config(
        defaults={"queue": "held"},
        queues={"held": {"scheduler": "slurm", "directives": ["--hold"]}},
    )
    job_ids = [cli_env.submit_detached("run", "--", "true") for _ in range(PENDING_JOB_COUNT)]
    wait_until(lambda: len(cli_env.scheduler.list_active_jobs()) == PENDING_JOB_COUNT)
    time.sleep(10)
    pid = cli_env.get_engine_pid()
    cpu_seconds = read_cpu_seconds(pid)
    time.sleep(IDLE_SECONDS)
    percent = 100 * (read_cpu_seconds(pid) - cpu_seconds) / IDLE_SECONDS
    usage = subprocess.check_output(["du", "-sm", cli_env.state_directory.path / "batch"])
    note = f"(spool {int(usage.split()[0])} MB)"
    report_under(f"Engine CPU with {PENDING_JOB_COUNT} pending Slurm jobs", percent, 2, "%", note)
    cli_env.run_cli("cancel", *job_ids)


def main(part_names: Sequence[str] = ()) -> None:
    if os.geteuid():
        report_row("Dispatch to Slurm jobs", "not run: only root can start Slurm")
        return
    with (
        RealScheduler("slurm") as cluster,
        tempfile.TemporaryDirectory() as directory,
        BatchCliEnvironment(Path(directory), cluster) as cli_env,
    ):
        cli_env.write_config()
        parts = {
            "uneven": lambda: measure_uneven_tasks(cli_env),
            "pending": lambda: measure_pending_jobs(cli_env),
        }
        run_parts(parts, part_names)


if __name__ == "__main__":
    main(sys.argv[1:])

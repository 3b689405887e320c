"""The error and the cost of the time left, and the terminal traffic of live usage."""

import time
from itertools import pairwise

from benchmarks.console import measure_traffic, open_console
from benchmarks.measurement import open_local_environment, report_row, report_under
from gridtui.core.monitoring.time_left import predict_job
from gridtui.specs.sweep import SweepSpec
from tests.support.core_simulator import CoreSimulator
from tests.support.job_replay import (
    CHECKPOINTS,
    SCENARIOS,
    build_step_history,
    compute_mean_error,
    replay_scenario,
)

SEED_COUNT = 50
SUBJOB_COUNT = 100_000
BUSY_SUBJOB_COUNT = 64
BUSY_SCRIPT = "while date +%N | sha256sum; do sleep 1; done"


def measure_errors(noise: float) -> None:
    """Report the mean error of the time left at each checkpoint, over all scenarios."""
    runs = [
        replay_scenario(scenario, seed, noise)
        for scenario in SCENARIOS.values()
        for seed in range(SEED_COUNT)
    ]
    for part, predictions in zip(CHECKPOINTS, zip(*runs, strict=True), strict=True):
        report_under(
            f"time left: mean error at {part:.0%}, {noise:.0%} noise",
            100 * compute_mean_error(predictions, "predicted_seconds"),
            15,
            "%",
            f"(elapsed / done * left: {compute_mean_error(predictions, 'throughput_seconds'):.0%})",
        )


def measure_forecast_cost() -> None:
    simulator = CoreSimulator({f"n{index}": 8 for index in range(16)})
    spec = SweepSpec(command=("work",), params={"n": f"1..{SUBJOB_COUNT}"})
    job = simulator.submit_plan(simulator.build_plan(spec))
    times = {subjob.name: 1.0 + subjob.index % 7 for subjob in job.subjobs}
    history = {step.name: build_step_history(times) for step in job.steps}
    marks = [time.thread_time()]
    marks += (time.thread_time() for _ in predict_job(simulator.state, job, history, simulator.now))
    marks.append(time.thread_time())
    label = f"time left: one forecast of {SUBJOB_COUNT:,} subjobs"
    report_row(label, f"{1000 * (marks[-1] - marks[0]):.0f} ms of CPU")
    longest_seconds = max(end - start for start, end in pairwise(marks))
    report_under("time left: its longest slice", 1000 * longest_seconds, 20, "ms")


def measure_console_traffic() -> None:
    with open_local_environment() as cli_env:
        cli_env.write_config(nodes={"local": {"slots": BUSY_SUBJOB_COUNT}})
        parameter = f"n=1..{BUSY_SUBJOB_COUNT}"
        job_id = cli_env.submit_detached(
            "sweep", "--param", parameter, "--", "sh", "-c", BUSY_SCRIPT
        )
        with open_console(cli_env, "LAST LINE") as terminal:
            label = f"live usage: traffic, {BUSY_SUBJOB_COUNT} subjobs that print"
            report_under(label, measure_traffic(terminal, 8) / 1000, 20, "KB/s")
        cli_env.run_cli("cancel", "--now", job_id)


def main() -> None:
    for noise in (0.05, 0.1):
        measure_errors(noise)
    measure_forecast_cost()
    measure_console_traffic()


if __name__ == "__main__":
    main()

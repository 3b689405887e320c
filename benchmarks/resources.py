"""The scheduler with mixed requests, and the cost of sampling the memory of running subjobs."""

import gc
import random
import time

from benchmarks.measurement import measure_medians, open_local_environment, report_under
from benchmarks.nodes import list_runner_pids
from gridtui.runner.process.usage import sample_process_tree
from tests.support.cli_environment import wait_until
from tests.support.resource_simulator import NodeSize, ResourceSimulator

MEASURED_SUBJOB_COUNT = 2000
SUBJOBS_PER_JOB = 20
SAMPLED_SUBJOB_COUNT = 256
SAMPLING_SECONDS = 20


def measure_cost_per_subjob(queued_count: int) -> float:
    """Keep `queued_count` subjobs queued on 16 nodes. Each job draws its own request."""
    rng = random.Random(0)
    sizes = {f"cpu{number}": NodeSize(16, 128) for number in range(12)}
    sizes |= {f"gpu{number}": NodeSize(16, 256, ("0", "1", "2", "3")) for number in range(4)}
    simulator = ResourceSimulator(sizes, resources={"licence": 8})

    def submit_job() -> None:
        simulator.submit_array(
            SUBJOBS_PER_JOB,
            cpus=rng.choice([1, 1, 2, 4, 8]),
            memory=f"{rng.randint(1, 64)}G",
            gpus=rng.choice([0, 0, 0, 0, 0, 0, 1, 2]),
            resources=rng.choice([()] * 18 + [("licence",), ("licence=2",)]),
        )

    for _ in range(queued_count // SUBJOBS_PER_JOB):
        submit_job()
    cpu_seconds = 0.0
    gc.collect()
    for number in range(MEASURED_SUBJOB_COUNT):
        if number % SUBJOBS_PER_JOB == 0:
            submit_job()
        subjob_id = rng.choice(list(simulator.active_subjob_nodes))
        started_at = time.process_time()
        simulator.end_attempt(subjob_id)
        cpu_seconds += time.process_time() - started_at
    return cpu_seconds / MEASURED_SUBJOB_COUNT


def measure_mixed_requests() -> None:
    cases = {
        "few": lambda: measure_cost_per_subjob(1000),
        "many": lambda: measure_cost_per_subjob(100_000),
    }
    cost = measure_medians(cases, 3)
    note = f"({cost['many'] * 1e6:.0f} µs, {cost['few'] * 1e6:.0f} µs)"
    label = "scheduler's cost, 100,000 mixed requests against 1,000"
    report_under(label, cost["many"] / cost["few"], 2, "times", note)


def measure_sampling() -> None:
    """Measure the CPU time of the whole runner, while each subjob is a shell with one child."""
    with open_local_environment() as cli_env:
        cli_env.write_config(nodes={"local": {"slots": SAMPLED_SUBJOB_COUNT, "memory": "1T"}})
        options = "--detach", "--local", f"--count={SAMPLED_SUBJOB_COUNT}", "--memory=1G"
        cli_env.run_cli("array", *options, "sh", "-c", "sleep 600; true")
        wait_until(lambda: set(cli_env.get_subjob_states(1).values()) == {"running"})
        pids = list_runner_pids(cli_env)
        time.sleep(2)
        started_at, initial_seconds = time.monotonic(), sample_process_tree(pids).cpu_seconds
        time.sleep(SAMPLING_SECONDS)
        cpu_seconds = sample_process_tree(pids).cpu_seconds - initial_seconds
        percentage = 100 * cpu_seconds / (time.monotonic() - started_at)
        report_under(
            f"sampling {SAMPLED_SUBJOB_COUNT} running subjobs", percentage, 2, "% of a core"
        )
        cli_env.run_cli("cancel", "--now", 1)


def main() -> None:
    measure_mixed_requests()
    measure_sampling()

"""The scheduler with a long queue, slots under short work, and commands with a long history."""

import gc
import statistics
import time

from benchmarks.measurement import (
    measure_medians,
    open_ssh_environment,
    report_row,
    report_under,
    time_call,
    time_command,
)
from tests.support.cli_environment import CliEnvironment
from tests.support.core_simulator import CoreSimulator

MEASURED_SUBJOB_COUNT = 2000


def measure_cost_per_subjob(queued_count: int) -> float:
    """Nine in ten wait for a busy node, a node that is down or a held resource, and rank first."""
    nodes = [f"n{number}" for number in range(16)]
    simulator = CoreSimulator(
        dict.fromkeys([*nodes, "down"], 2) | {"busy": 16}, unreachable=["down"]
    )
    blocked_fields = [",busy", ",down", *(f"r{number},{node}" for number, node in enumerate(nodes))]
    simulator.submit_grid(*(f"H{index},,r{index},busy" for index in range(16)))
    holder_ids = set(simulator.active_subjob_nodes)
    for _ in range(queued_count // 1000):
        lines = (f"D{index},,{blocked_fields[index % len(blocked_fields)]}" for index in range(900))
        simulator.submit_grid(*lines, priority=50, node_wait_time=10**6)
    runnable_lines = [f"D{index},,,{nodes[index % 16]}" for index in range(100)]
    for _ in range(queued_count // 1000):
        simulator.submit_grid(*runnable_lines)
    cpu_seconds = 0.0
    gc.collect()
    for number in range(MEASURED_SUBJOB_COUNT):
        if number % 100 == 50:
            simulator.submit_grid(*runnable_lines)
        subjob_id = next(
            subjob_id for subjob_id in simulator.active_subjob_nodes if subjob_id not in holder_ids
        )
        started_at = time.process_time()
        simulator.end_attempt(subjob_id)
        cpu_seconds += time.process_time() - started_at
    assert sum(job.state_counts["queued"] for job in simulator.jobs.values()) > 0.9 * queued_count
    return cpu_seconds / MEASURED_SUBJOB_COUNT


def measure_long_queue() -> None:
    cost = measure_medians(
        {
            "few": lambda: measure_cost_per_subjob(1000),
            "many": lambda: measure_cost_per_subjob(100_000),
        },
        3,
    )
    note = f"({cost['many'] * 1e6:.0f} µs, {cost['few'] * 1e6:.0f} µs)"
    report_under(
        "scheduler's cost, 100,000 queued against 1,000",
        cost["many"] / cost["few"],
        2,
        "times",
        note,
    )


def measure_slot_utilization(cli_env: CliEnvironment) -> None:
    placement = cli_env.write_placement(*(f"D{index},n1,n2,n3,n4" for index in range(4095)))
    cli_env.run_cli("nodes", "check", "n[1-4]")
    utilizations = []
    for job in range(1, 4):
        available_seconds = 32 * time_call(
            lambda: cli_env.run_cli("grid", placement, "--", "sleep", "0.05")
        )
        used_seconds = sum(
            row.ended_at - row.started_at for row in cli_env.get_subjob_rows(job).values()
        )
        utilizations.append((used_seconds / available_seconds, 4095 * 0.05 / available_seconds))
    busy, sleeping = map(statistics.median, zip(*utilizations, strict=True))
    report_row("4,095 subjobs of 50 ms on 32 slots: slots busy", f"{busy:.1%}", "93%", busy >= 0.93)
    report_row("  counting only the 50 ms of each", f"{sleeping:.1%}", "93%", sleeping >= 0.93)


def measure_long_history(cli_env: CliEnvironment) -> None:
    placement = cli_env.write_placement(*(f"D{index},n1,n2,n3,n4" for index in range(4000)))
    while sum(job.subjob_count for job in cli_env.client.list_jobs()) < 100_000:
        cli_env.run_cli("grid", "--out=none", "--rep=none", placement, "--", "/bin/true")
    for command in (["status"], ["run", "--detach", "--", "/bin/true"]):
        duration = time_command(cli_env, *command, run_count=11)
        report_under(
            f"{' '.join(command[:2])}, with 100,000 subjobs in the history", duration, 0.1, "s"
        )


def main() -> None:
    measure_long_queue()
    with open_ssh_environment() as cli_env:
        cli_env.write_config(nodes={"n[1-4]": {"slots": 8}})
        measure_slot_utilization(cli_env)
        measure_long_history(cli_env)


if __name__ == "__main__":
    main()

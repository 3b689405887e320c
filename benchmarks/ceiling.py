"""The engine's own cost for each subjob: with simulated runners, and against a bare spawn.

Command-line arguments select parts: prefetched, unprefetched, spawn.
"""

import os
import resource
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from benchmarks.measurement import (
    open_local_environment,
    open_ssh_environment,
    report_row,
    report_under,
    run_parts,
    time_call,
)
from benchmarks.simulated_runners import SLOT_COUNT, write_node_interpreter
from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until
from tests.support.process_stats import read_cpu_seconds

NODE_COUNT = 128
SIMULATED_NODES = f"n[1-{NODE_COUNT}]"
SIMULATED_SUBJOB_COUNT = 200_000
TARGET_RATE = 25_000
SSH_NODES = "n[1-4]"
SSH_SUBJOB_COUNT = 20_000
SPAWN_COUNT = 2000


class JobCost(NamedTuple):
    """The throughput of one job, from its submit to the command's exit, and the engine's CPU."""

    subjobs_per_second: float
    cpu_seconds_per_subjob: float

    def format_figures(self) -> str:
        microseconds = self.cpu_seconds_per_subjob * 1e6
        return f"{self.subjobs_per_second:,.0f}/s, {microseconds:.0f} µs of engine CPU each"


def measure_job(cli_env: CliEnvironment, nodes: str, subjob_count: int) -> JobCost:
    """Connect `nodes`, and then measure a job that runs /bin/true `subjob_count` times on them."""
    cli_env.run_cli("array", "--count", 1, "--nodes", nodes, "/bin/true")
    wait_until(lambda: "connecting" not in cli_env.run_cli("nodes").stdout)
    engine_pid = cli_env.get_engine_pid()
    initial_cpu_seconds = read_cpu_seconds(engine_pid)
    seconds = time_call(
        lambda: cli_env.run_cli("array", "--count", subjob_count, "--nodes", nodes, "/bin/true")
    )
    cpu_seconds = read_cpu_seconds(engine_pid) - initial_cpu_seconds
    return JobCost(subjob_count / seconds, cpu_seconds / subjob_count)


@contextmanager
def open_simulated_cluster(subjob_seconds: float) -> Iterator[CliEnvironment]:
    """Yield an environment in which one process simulates the runners of SIMULATED_NODES."""
    with open_local_environment() as cli_env:
        socket_path = cli_env.root_directory / "simulator.sock"
        interpreter_path = cli_env.root_directory / "interpreter"
        write_node_interpreter(interpreter_path, socket_path)
        cli_env.write_config(
            nodes={SIMULATED_NODES: {"transport": "local", "python": str(interpreter_path)}}
        )
        arguments = "-m", "benchmarks.simulated_runners", socket_path, str(subjob_seconds)
        with subprocess.Popen([sys.executable, *arguments]) as simulator:
            try:
                wait_until(socket_path.exists)
                yield cli_env
            finally:
                simulator.kill()


def measure_prefetched_subjobs() -> None:
    with open_simulated_cluster(subjob_seconds=0.001) as cli_env:
        cost = measure_job(cli_env, SIMULATED_NODES, SIMULATED_SUBJOB_COUNT)
    report_row(
        f"{SIMULATED_SUBJOB_COUNT:,} subjobs on {NODE_COUNT} simulated nodes of {SLOT_COUNT} slots",
        cost.format_figures(),
        f"{TARGET_RATE:,}/s",
        cost.subjobs_per_second >= TARGET_RATE,
    )


def measure_unprefetched_subjobs() -> None:
    subjob_count = SIMULATED_SUBJOB_COUNT // 4
    with open_simulated_cluster(subjob_seconds=10) as cli_env:
        cost = measure_job(cli_env, SIMULATED_NODES, subjob_count)
    report_row(
        f"  {subjob_count:,} that are reported as too long to prefetch", cost.format_figures()
    )


def measure_spawn_cpu_seconds() -> float:
    """Return the CPU time, in parent and child, of one posix_spawn of /bin/true and its wait."""

    def read_total_cpu_seconds() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    initial_cpu_seconds = read_total_cpu_seconds()
    for _ in range(SPAWN_COUNT):
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
    return (read_total_cpu_seconds() - initial_cpu_seconds) / SPAWN_COUNT


def measure_against_spawn() -> None:
    with open_ssh_environment() as cli_env:
        cli_env.write_config(nodes={SSH_NODES: {"slots": 2}})
        engine_seconds = measure_job(cli_env, SSH_NODES, SSH_SUBJOB_COUNT).cpu_seconds_per_subjob
    spawn_seconds = measure_spawn_cpu_seconds()
    report_under(
        f"Engine CPU for each of {SSH_SUBJOB_COUNT:,} SSH subjobs, against a spawn",
        engine_seconds / spawn_seconds,
        0.10,
        "times",
        f"({engine_seconds * 1e6:.0f} µs and {spawn_seconds * 1e6:.0f} µs)",
    )


def main(part_names: Sequence[str] = ()) -> None:
    parts = {
        "prefetched": measure_prefetched_subjobs,
        "unprefetched": measure_unprefetched_subjobs,
        "spawn": measure_against_spawn,
    }
    run_parts(parts, part_names)


if __name__ == "__main__":
    main(sys.argv[1:])

"""Throughput of /bin/true on 4 SSH nodes of 2 slots, compared with other schedulers."""

import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.measurement import (
    measure_medians,
    open_control_masters,
    open_ssh_environment,
    report_row,
    report_speedup,
    time_call,
)
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.process_stats import read_cpu_seconds
from tests.support.pseudo_terminal import PseudoTerminal

SUBJOB_COUNT = 4095
PARALLEL_SUBJOB_COUNT = 256
RUN_COUNT = 5
NODES = ["n1", "n2", "n3", "n4"]


@contextmanager
def start_hyperqueue(cli_env: CliEnvironment) -> Iterator[Callable[[], float]]:
    """Start HyperQueue in a private network namespace; yield a function that times one job."""
    directory = cli_env.root_directory / "hq"
    directory.mkdir()
    setup = 'ip link set lo up && hostname localhost && exec "$@"'
    script_path = Path(__file__).with_name("hyperqueue_peer.py")
    peer = [sys.executable, script_path, directory, SUBJOB_COUNT, 8]
    command = ["unshare", "-rnu", "sh", "-c", setup, "sh", *map(str, peer)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=cli_env.env, text=True, **pipes) as process:

        def time_job() -> float:
            print(file=process.stdin, flush=True)
            return next(
                float(line.split()[1]) for line in process.stdout if line.startswith("seconds ")
            )

        yield time_job


def time_shell_command(cli_env: CliEnvironment, command: str) -> float:
    return time_call(lambda: subprocess.run(command, shell=True, check=True, env=cli_env.env))


def time_with_console(cli_env: CliEnvironment, time_job: Callable[[], float]) -> float:
    with PseudoTerminal(
        [GRIDTUI_EXECUTABLE], cli_env.env, cli_env.work_directory, (160, 50)
    ) as terminal:
        terminal.wait_for_text("succeeded")
        # The console's output is discarded, because emulating a terminal would use CPU time.
        with subprocess.Popen(
            ["cat"], stdin=terminal.master_fd, stdout=subprocess.DEVNULL
        ) as reader:
            try:
                return time_job()
            finally:
                reader.kill()


def main() -> None:
    with (
        open_ssh_environment() as cli_env,
        start_hyperqueue(cli_env) as time_hyperqueue,
        open_control_masters(cli_env, NODES) as options,
    ):
        cli_env.write_config(nodes={"n[1-4]": {"slots": 2}})
        # The data ids use every available line, leaving none for a group, so each lists all nodes.
        placement = cli_env.write_placement(
            *(f"D{index},{','.join(NODES)}" for index in range(SUBJOB_COUNT))
        )

        def time_grid() -> float:
            return time_call(lambda: cli_env.run_cli("grid", placement, "--", "/bin/true"))

        ssh = shlex.quote(shlex.join(["ssh", *options]))
        logins = ",".join(f"2/{node}" for node in NODES)
        parallel_command = (
            f"seq {PARALLEL_SUBJOB_COUNT} | parallel --will-cite --ssh {ssh} -S {logins} /bin/true"
        )
        time_grid()
        engine_pid = cli_env.get_engine_pid()
        initial_cpu_seconds = read_cpu_seconds(engine_pid)
        time_grid()
        cpu_per_subjob = (read_cpu_seconds(engine_pid) - initial_cpu_seconds) / SUBJOB_COUNT
        durations = measure_medians(
            {
                "gridtui": time_grid,
                "console": lambda: time_with_console(cli_env, time_grid),
                "hq": time_hyperqueue,
                "parallel": lambda: (
                    time_shell_command(cli_env, parallel_command)
                    * SUBJOB_COUNT
                    / PARALLEL_SUBJOB_COUNT
                ),
                "xargs": lambda: time_shell_command(
                    cli_env, f"seq {SUBJOB_COUNT} | env -i xargs -P8 -n1 /bin/true"
                ),
            },
            RUN_COUNT,
        )
    rates = {name: f"{SUBJOB_COUNT / duration:,.0f}/s" for name, duration in durations.items()}
    our_seconds = durations["gridtui"]
    report_row(
        f"{SUBJOB_COUNT:,} subjobs of /bin/true over SSH",
        f"{rates['gridtui']}, {cpu_per_subjob * 1e6:.0f} µs of engine CPU each",
    )
    report_speedup("  against HyperQueue", our_seconds, durations["hq"], 3, f"({rates['hq']})")
    label = f"  against GNU parallel's rate on {PARALLEL_SUBJOB_COUNT}"
    report_speedup(label, our_seconds, durations["parallel"], 18, f"({rates['parallel']})")
    report_row(
        "  share of local xargs -P8", f"{durations['xargs'] / our_seconds:.0%} ({rates['xargs']})"
    )
    slowdown = 1 - our_seconds / durations["console"]
    report_row(
        "  with a console attached",
        f"{slowdown:.0%} lower ({rates['console']})",
        "within 15%",
        slowdown <= 0.15,
    )


if __name__ == "__main__":
    main()

"""128 SSH nodes: one command on each compared with clush, idle cost, and a large cancel."""

import shlex
import subprocess
import time
from pathlib import Path

from benchmarks.measurement import (
    measure_medians,
    open_control_masters,
    open_ssh_environment,
    read_memory_megabytes,
    report_speedup,
    report_under,
    time_call,
)
from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until
from tests.support.process_stats import read_counter, read_cpu_seconds

NODE_COUNT = 128
SLOTS_PER_NODE = 8
SUBJOB_COUNT = NODE_COUNT * SLOTS_PER_NODE
NODES = [f"n{number}" for number in range(1, NODE_COUNT + 1)]
NODE_SET = f"n[1-{NODE_COUNT}]"
IDLE_SECONDS = 15


def list_runner_pids(cli_env: CliEnvironment) -> list[int]:
    def is_runner(pid: int) -> bool:
        return Path(f"/proc/{pid}/exe").resolve().name.startswith("python")

    engine_pid = cli_env.run_cli_json("engine", "status").get("pid")
    return [pid for pid in cli_env.list_process_ids() if pid != engine_pid and is_runner(pid)]


def measure_one_command(cli_env: CliEnvironment) -> None:
    placement = cli_env.write_placement(*(f"D{node},{node}" for node in NODES))

    def time_grid() -> float:
        return time_call(lambda: cli_env.run_cli("grid", placement, "--", "/bin/true"))

    def time_cold_grid() -> float:
        elapsed = time_grid()
        cli_env.run_cli("engine", "stop")
        wait_until(lambda: not list_runner_pids(cli_env), "the runners to exit")
        return elapsed

    def time_clush(options: list[str]) -> float:
        command = ["clush", "-nS", "-o", shlex.join(options), "-w", NODE_SET, "/bin/true"]
        return time_call(lambda: subprocess.run(command, check=True))

    cold = measure_medians(
        {
            "ours": time_cold_grid,
            "clush": lambda: time_clush(["-F", str(cli_env.sshd.ssh_config_path)]),
        },
        3,
    )
    note = "({ours:.2f} s, {clush:.2f} s)"
    report_speedup(
        f"one command on {NODE_COUNT} nodes, cold, against clush",
        *cold.values(),
        2,
        note.format(**cold),
    )
    time_grid()
    with open_control_masters(cli_env, NODES) as options:
        warm = measure_medians({"ours": time_grid, "clush": lambda: time_clush(options)})
    report_speedup(
        "  connected, against clush with ControlMaster", *warm.values(), 2, note.format(**warm)
    )


def measure_idle_cost(cli_env: CliEnvironment) -> None:
    engine_pid = cli_env.get_engine_pid()
    initial_cpu_seconds = read_cpu_seconds(engine_pid)
    time.sleep(IDLE_SECONDS)
    cpu_percent = 100 * (read_cpu_seconds(engine_pid) - initial_cpu_seconds) / IDLE_SECONDS
    report_under(f"{NODE_COUNT} idle nodes: engine CPU", cpu_percent, 3, "%")
    report_under("  engine memory", read_memory_megabytes(engine_pid), 150, "MB")
    node_sizes = (read_node_memory_megabytes(cli_env.get_runner_pid(node)) for node in NODES[::16])
    report_under("  all of a node's processes", max(node_sizes), 20, "MB")


def read_node_memory_megabytes(supervisor_pid: int) -> float:
    """Return a supervisor's resident memory, plus what its children and its connection add."""
    children = Path(f"/proc/{supervisor_pid}/task/{supervisor_pid}/children").read_text().split()
    directory = Path(f"/proc/{supervisor_pid}/fd/2").resolve().parent
    # The process that keeps the SSH session open has the runner's directory as its own.
    session_pids = [
        path.parent.name for path in Path("/proc").glob("[0-9]*/cwd") if path.resolve() == directory
    ]
    private_kilobytes = sum(
        read_counter(int(pid), "smaps_rollup", "Private_Dirty")
        for pid in [*children, *session_pids]
    )
    return read_memory_megabytes(supervisor_pid) + private_kilobytes / 1024


def time_cancel(cli_env: CliEnvironment) -> float:
    """Return the seconds from starting `gridtui cancel` to the last subjob's SIGTERM.

    Each subjob creates a file on SIGTERM, in a trap that starts no process.
    """
    placement = cli_env.write_placement(
        *(f"D{index},{NODES[index % NODE_COUNT]}" for index in range(SUBJOB_COUNT))
    )
    script = 'trap ": >term-$GRIDTUI_ID; exit" TERM; : >up-$GRIDTUI_ID; sleep 600 & wait'
    job_id = cli_env.submit_detached("grid", placement, "--", "sh", "-c", script)
    wait_until(lambda: len(list(cli_env.work_directory.glob(f"up-{job_id}.*"))) == SUBJOB_COUNT)
    cli_env.wait_for_state(job_id, "running")
    started_at = time.time()
    cli_env.run_cli("cancel", job_id)
    # Starting another command now would take a core from the nodes.
    time.sleep(1)
    cli_env.run_cli("wait", job_id, expected_exit_code=3)
    signal_times = [
        path.stat().st_mtime for path in cli_env.work_directory.glob(f"term-{job_id}.*")
    ]
    assert len(signal_times) == SUBJOB_COUNT
    return max(signal_times) - started_at


def main() -> None:
    # One sshd serves all nodes, so it must accept as many concurrent logins as 128 servers would.
    with open_ssh_environment("MaxStartups 1280") as cli_env:
        cli_env.write_config(nodes={NODE_SET: {"slots": SLOTS_PER_NODE}})
        measure_one_command(cli_env)
        measure_idle_cost(cli_env)
        elapsed = measure_medians({"cancel": lambda: time_cancel(cli_env)}, 3)["cancel"]
        report_under(f"cancel of {SUBJOB_COUNT:,} subjobs, to the last SIGTERM", elapsed, 0.5, "s")


if __name__ == "__main__":
    main()

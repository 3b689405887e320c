"""Timing, test environments and the result table that the benchmarks share."""

import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from tests.support.cli_environment import CliEnvironment
from tests.support.delay_proxy import DelayProxy
from tests.support.process_stats import read_counter, read_cpu_seconds
from tests.support.ssh_server import SshServer

RUN_COUNT = 5
ROUND_TRIP_SECONDS = 0.1


def report_row(label: str, measured: str, target: str = "", is_met: bool | None = None) -> None:
    """Print one row of the table. `is_met` is None for a measurement without a target."""
    status = {True: "met", False: "MISSED", None: ""}[is_met]
    print(f"{label:58} {measured:40} {target:16} {status}".rstrip(), flush=True)


def report_under(label: str, value: float, limit: float, unit: str, note: str = "") -> None:
    """Print a row whose target is `value` < `limit`."""
    report_row(label, f"{value:.3g} {unit} {note}", f"under {limit:g} {unit}", value < limit)


def report_p95_under(label: str, durations: Sequence[float], limit_milliseconds: float) -> None:
    """Print a row for the 95th percentile of `durations`, which are in seconds."""
    median = 1000 * statistics.median(durations)
    p95 = 1000 * statistics.quantiles(durations, n=20, method="inclusive")[-1]
    report_under(label, p95, limit_milliseconds, "ms", f"at p95, median {median:.3g}")


def report_speedup(
    label: str, our_seconds: float, peer_seconds: float, min_ratio: float, note: str = ""
) -> None:
    """Print a row whose target is `peer_seconds` / `our_seconds` >= `min_ratio`."""
    ratio = peer_seconds / our_seconds
    report_row(label, f"{ratio:.2f} times {note}", f"{min_ratio:g} times", ratio >= min_ratio)


def run_parts(parts: Mapping[str, Callable[[], None]], selected_names: Sequence[str]) -> None:
    """Call the `parts` that have one of `selected_names`, or all of them if that is empty."""
    for name in selected_names or parts:
        parts[name]()


def time_call(action: Callable[[], object]) -> float:
    """Call `action`, and return its wall time in seconds."""
    started_at = time.perf_counter()
    action()
    return time.perf_counter() - started_at


def time_command(
    cli_env: CliEnvironment,
    *arguments: object,
    expected_exit_code: int = 0,
    run_count: int = RUN_COUNT,
) -> float:
    """Return the median wall time of the gridtui command `arguments`, including its startup."""

    def run_command() -> None:
        cli_env.run_cli(
            *arguments, expected_exit_code=expected_exit_code, stdout=subprocess.DEVNULL
        )

    return statistics.median(time_call(run_command) for _ in range(run_count))


def measure_stall(cli_env: CliEnvironment, *arguments: object) -> float:
    """Return another client's longest wait during a gridtui command, and until the engine idles."""
    engine_pid = cli_env.get_engine_pid()
    process = cli_env.start_cli(*arguments, stdout=subprocess.DEVNULL)
    max_wait_seconds = 0.0
    is_busy = True
    while is_busy:
        is_running = process.poll() is None
        previous_cpu_seconds = read_cpu_seconds(engine_pid)
        for _ in range(20):
            max_wait_seconds = max(max_wait_seconds, time_call(cli_env.client.read_engine_time))
            time.sleep(0.01)
        is_busy = is_running or read_cpu_seconds(engine_pid) > previous_cpu_seconds + 0.05
    assert not process.returncode, process.stderr.read()
    return max_wait_seconds


def wait_for_job(cli_env: CliEnvironment, job_id: object, expected_exit_code: int = 0) -> None:
    """Wait for a job to end, which may take longer than the timeout of `run_cli`."""
    process = cli_env.start_cli("wait", job_id)
    _, stderr = process.communicate()
    assert process.returncode == expected_exit_code, stderr


def measure_medians(
    cases: Mapping[str, Callable[[], float]], run_count: int = RUN_COUNT
) -> dict[str, float]:
    """Return each case's median result. Runs are interleaved, so load affects all cases alike."""
    rounds = [{name: case() for name, case in cases.items()} for _ in range(run_count)]
    return {name: statistics.median(durations[name] for durations in rounds) for name in cases}


@contextmanager
def open_local_environment() -> Iterator[CliEnvironment]:
    """Yield a temporary environment whose jobs run on this machine."""
    with tempfile.TemporaryDirectory() as directory, CliEnvironment(Path(directory)) as cli_env:
        yield cli_env


@contextmanager
def open_ssh_environment(*options: str) -> Iterator[CliEnvironment]:
    """Yield a temporary environment whose nodes are a loopback sshd with extra `options`."""
    with (
        tempfile.TemporaryDirectory() as directory,
        SshServer(Path(directory, "sshd"), options=options) as sshd,
        CliEnvironment(Path(directory), sshd) as cli_env,
    ):
        yield cli_env


@contextmanager
def open_distant_environment() -> Iterator[CliEnvironment]:
    """Yield an SSH environment whose connections have a round trip of ROUND_TRIP_SECONDS."""
    with open_ssh_environment() as cli_env:
        sshd = cli_env.sshd
        with DelayProxy(sshd.port, ROUND_TRIP_SECONDS) as proxy:
            for config_path in (sshd.ssh_config_path, sshd.known_hosts_path):
                text = config_path.read_text().replace(f"Port {sshd.port}", f"Port {proxy.port}")
                config_path.write_text(text.replace(f"]:{sshd.port}", f"]:{proxy.port}"))
            yield cli_env


@contextmanager
def open_control_masters(cli_env: CliEnvironment, nodes: Sequence[str]) -> Iterator[list[str]]:
    """Open a ControlMaster connection to each of `nodes`; yield the ssh options that use them."""
    # ControlPath is set in a file, because clush would expand %n in a command-line option.
    config_path = cli_env.root_directory / "ssh_config"
    config_path.write_text(
        f"ControlPath {cli_env.root_directory}/%n\n{cli_env.sshd.ssh_config_path.read_text()}"
    )
    options = ["-F", str(config_path)]
    try:
        for node in nodes:
            subprocess.run(["ssh", *options, "-fNM", node], check=True)
        yield options
    finally:
        for node in nodes:
            subprocess.run(["ssh", *options, "-qO", "exit", node], check=False)


def read_memory_megabytes(pid: int, key: str = "VmRSS") -> float:
    """Return the resident memory of process `pid`, or its peak if `key` is "VmHWM"."""
    return read_counter(pid, "status", key) / 1024


def write_random_file(path: Path, megabytes: int) -> None:
    """Write the file and sync it, so that its writeback does not slow the first timed run."""
    block = os.urandom(10**6)
    with path.open("wb") as file:
        file.writelines(block for _ in range(megabytes))
        file.flush()
        os.fsync(file.fileno())

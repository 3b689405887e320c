"""`sweep --print` and `split` on four SSH nodes, against GNU parallel with ControlMaster.

The optional arguments are the number of values to sweep, and the megabytes to split.
"""

import shlex
import shutil
import sys
from pathlib import Path

from benchmarks.measurement import (
    measure_medians,
    open_control_masters,
    open_ssh_environment,
    read_memory_megabytes,
    report_speedup,
    report_under,
    write_random_file,
)
from benchmarks.streams import MAX_GROWTH_MEGABYTES, time_pipeline
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment

NODES = ["n1", "n2", "n3", "n4"]
VALUE_COUNT = 4000
PARALLEL_VALUE_COUNT = 256
SPLIT_MEGABYTES = 1000
BLOCK = "16M"
RUN_COUNT = 3


def compare_commands(
    cli_env: CliEnvironment, ours: list[str], our_path: Path, peer: list[str], peer_path: Path
) -> tuple[float, float, float]:
    """Time two commands that copy their input. Return their seconds, and our client's peak MB."""
    our_bytes = our_path.stat().st_size
    peer_bytes = peer_path.stat().st_size
    peaks = []

    def time_gridtui() -> float:
        command = [GRIDTUI_EXECUTABLE, ours[0], "--nodes", ",".join(NODES), *ours[1:]]
        seconds, peak_megabytes = time_pipeline(cli_env, command, our_path, our_bytes)
        peaks.append(peak_megabytes)
        for directory in cli_env.work_directory.glob("gridtui-*"):
            shutil.rmtree(directory)
        return seconds

    durations = measure_medians(
        {
            "ours": time_gridtui,
            "peer": lambda: time_pipeline(cli_env, peer, peer_path, peer_bytes)[0],
        },
        RUN_COUNT,
    )
    return durations["ours"], durations["peer"], max(peaks)


def measure_sweep(cli_env: CliEnvironment, parallel: list[str], value_count: int) -> None:
    lines = [f"{value}\n" for value in range(value_count)]
    sample_lines = lines[:PARALLEL_VALUE_COUNT]
    path = cli_env.write_file("values", "".join(lines))
    sample_path = cli_env.write_file("sample", "".join(sample_lines))
    sweep = ["sweep", "--print", "--param", "n=@-", "--", "echo", "{n}"]
    ours, peer, _ = compare_commands(cli_env, sweep, path, [*parallel, "echo"], sample_path)
    our_rate = value_count / ours
    peer_rate = len(sample_lines) / peer
    label = f"sweep --print of {value_count:,}, against parallel -k on {len(sample_lines)}"
    report_speedup(label, 1 / our_rate, 1 / peer_rate, 15, f"({our_rate:.0f}/s, {peer_rate:.0f}/s)")


def measure_split(cli_env: CliEnvironment, parallel: list[str], megabytes: int) -> None:
    split = ["split", "--block", BLOCK, "--", "cat"]
    pipe = [*parallel, "--pipe", "--block", BLOCK, "cat"]
    small_path = cli_env.write_file("small", "x\n")
    *_, initial_peak = compare_commands(cli_env, split, small_path, pipe, small_path)
    pids = {"engine": cli_env.get_engine_pid(), "runner": cli_env.get_runner_pid("n1")}
    initial_peaks = {name: read_memory_megabytes(pid, "VmHWM") for name, pid in pids.items()}
    path = cli_env.work_directory / "large"
    write_random_file(path, megabytes)
    ours, peer, peak = compare_commands(cli_env, split, path, pipe, path)
    label = f"split of {megabytes / 1000:g} GB, against parallel --pipe -k"
    report_speedup(label, ours, peer, 2, f"({ours:.1f} s, {peer:.1f} s)")
    growths = {"client": peak - initial_peak} | {
        name: read_memory_megabytes(pid, "VmHWM") - initial_peaks[name]
        for name, pid in pids.items()
    }
    for name, growth in growths.items():
        report_under(f"  growth of the {name}'s peak memory", growth, MAX_GROWTH_MEGABYTES, "MB")


def main(value_count: int = VALUE_COUNT, megabytes: int = SPLIT_MEGABYTES) -> None:
    with open_ssh_environment() as cli_env, open_control_masters(cli_env, NODES) as options:
        cli_env.write_config(nodes={"n[1-4]": {"slots": 2}})
        cli_env.run_cli("sweep", "--nodes", ",".join(NODES), "--param", "n=1..8", "--", "true")
        logins = ",".join(f"2/{node}" for node in NODES)
        ssh = shlex.join(["ssh", *options])
        parallel = ["parallel", "--will-cite", "-k", "--ssh", ssh, "-S", logins]
        measure_sweep(cli_env, parallel, value_count)
        measure_split(cli_env, parallel, megabytes)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

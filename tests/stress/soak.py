"""A leak test with 128 busy nodes under `ulimit -n 1024`: python -m tests.stress.soak [SECONDS].

Each round runs a job on every node, kills some connections and reads output. Resource usage is
sampled between rounds.
"""

import random
import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from gridtui.protocol.requests import ReadOutputRequest
from tests.support.cli_environment import CliEnvironment
from tests.support.process_stats import ResourceUsage, read_resource_usage, signal_processes
from tests.support.ssh_server import FAST_KEX_OPTION, SshServer

NODES = [f"n{number}" for number in range(1, 129)]
SUBJOBS_PER_NODE = 4


@contextmanager
def open_128_node_environment(directory: Path):
    """Yield an environment with 128 SSH nodes, half on each transport, and 1,024 descriptors."""
    with (
        SshServer(directory / "sshd", options=[FAST_KEX_OPTION]) as sshd,
        CliEnvironment(directory, sshd, ["prlimit", "--nofile=1024"]) as cli_env,
    ):
        transports = {"n[1-64]": {"transport": "paramiko"}, "n[65-128]": {"transport": "openssh"}}
        cli_env.write_config(
            nodes=transports | {"n[1-128]": {"slots": 2}}, defaults={"node_wait_time": 600}
        )
        yield cli_env


def submit_to_all_nodes(cli_env, subjobs_per_node: int) -> str:
    placement = cli_env.write_placement(
        *(f"{node}_{index},{node}" for index in range(subjobs_per_node) for node in NODES)
    )
    return cli_env.submit_detached("grid", placement, "--", "echo", "done")


def run_round(cli_env, generator):
    job_id = submit_to_all_nodes(cli_env, SUBJOBS_PER_NODE)
    signal_processes(generator.sample(cli_env.sshd.list_session_pids(), 4), signal.SIGKILL)
    cli_env.run_cli("wait", job_id)
    cli_env.run_cli("nodes", "check", "n[1-128]", expected_exit_code=None)
    for node in generator.sample(NODES, 16):
        assert (
            cli_env.client.read_output(ReadOutputRequest(f"{job_id}.{node}_0", 0)).data == b"done\n"
        )


def list_leaks(name: str, samples: list[ResourceUsage]) -> list[str]:
    """Return a message for each resource of process `name` that grew over `samples`.

    The last quarter of the samples is compared with the second, as caches fill during the first.
    """
    quarter = len(samples) // 4
    before, after = (
        ResourceUsage(*map(median, zip(*part, strict=True)))
        for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"{name}: {before} -> {after}")
    limits = ResourceUsage(
        before.resident_kilobytes * 1.05, before.thread_count + 2, before.descriptor_count + 2
    )
    rows = zip(ResourceUsage._fields, after, limits, strict=True)
    return [f"The {name}'s {resource} grew." for resource, value, limit in rows if value > limit]


def main(duration_seconds="600"):
    generator = random.Random(1)
    samples = {"engine": [], "runner": []}
    with (
        tempfile.TemporaryDirectory() as directory,
        open_128_node_environment(Path(directory)) as cli_env,
    ):
        cli_env.run_cli("wait", submit_to_all_nodes(cli_env, 1))
        engine_pid = cli_env.get_engine_pid()
        deadline = time.monotonic() + float(duration_seconds)
        while time.monotonic() < deadline:
            run_round(cli_env, generator)
            samples["engine"].append(read_resource_usage(engine_pid))
            # A runner exits when its connection closes, so sample the largest of several.
            runner_pids = filter(None, map(cli_env.get_runner_pid, NODES[::32]))
            samples["runner"].append(max(map(read_resource_usage, runner_pids)))
            print(f"{deadline - time.monotonic():4.0f} s left: {samples['engine'][-1]}", flush=True)
    print(f"{len(samples['engine'])} rounds of {SUBJOBS_PER_NODE * len(NODES)} subjobs")
    leaks = [leak for name, series in samples.items() for leak in list_leaks(name, series)]
    print("\n".join(leaks) or "Memory, threads and descriptors did not grow.")
    sys.exit(bool(leaks))


if __name__ == "__main__":
    main(*sys.argv[1:])

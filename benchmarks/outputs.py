"""`nodes run` against `clush -b`, and `logs` of many outputs, over SSH.

The optional arguments are the number of nodes, and the number of outputs to search.
"""

import shlex
import subprocess
import sys

from benchmarks.measurement import (
    measure_medians,
    open_control_masters,
    open_distant_environment,
    open_ssh_environment,
    report_speedup,
    report_under,
    time_call,
    time_command,
)

NODE_COUNT = 128
OUTPUT_COUNT = 4000
LARGE_OUTPUT_COUNT = 30


def measure_nodes_run(node_count: int) -> None:
    node_set = f"n[1-{node_count}]"
    nodes = [f"n{number}" for number in range(1, node_count + 1)]
    with (
        open_ssh_environment("MaxStartups 1280") as cli_env,
        open_control_masters(cli_env, nodes) as options,
    ):
        clush = ["clush", "-bnS", "-o", shlex.join(options), "-w", node_set, "uname"]

        def run_gridtui() -> str:
            return cli_env.run_cli("nodes", "run", "--nodes", node_set, "--", "uname").stdout

        def run_clush() -> str:
            return subprocess.check_output(clush, text=True)

        assert run_gridtui() == run_clush()
        cases = {"ours": lambda: time_call(run_gridtui), "clush": lambda: time_call(run_clush)}
        ours, peer = measure_medians(cases).values()
    label = f"nodes run on {node_count} connected nodes, against clush -b"
    report_speedup(label, ours, peer, 2, f"({ours:.2f} s, {peer:.2f} s)")


def measure_search(output_count: int) -> None:
    with open_ssh_environment() as cli_env:
        options = ["--nodes", "n[1-4]", "--param", f"n=1..{output_count}"]
        cli_env.run_cli("sweep", *options, "--", "seq", "-f", "line %g of {n}", "100")
        search = ["logs", "--grep", "^line 7 of .*00$", "1"]
        assert cli_env.run_cli(*search).stdout.count("\n") == output_count // 100
        seconds = time_command(cli_env, *search)
    report_under(f"logs --grep over {output_count:,} outputs", seconds, 1, "s")


def measure_distant_reads() -> None:
    with open_distant_environment() as cli_env:
        for count, size_bytes in (50, 10**5), (LARGE_OUTPUT_COUNT, 10**6):
            options = ["--nodes", "n1", "--param", f"n=1..{count}"]
            cli_env.run_cli("sweep", *options, "--", "head", "-c", size_bytes, "/dev/urandom")
        seconds = time_command(cli_env, "logs", "1")
        report_under("logs of 50 outputs of 100 KB, 100 ms away", seconds, 1.5, "s")
        paths = [str(entry.output_path) for entry in cli_env.client.list_subjobs("2")]
        cat = ["ssh", "-nF", str(cli_env.sshd.ssh_config_path), "n1", shlex.join(["cat", *paths])]
        cases = {
            "ours": lambda: time_command(cli_env, "logs", "2", run_count=1),
            "ssh": lambda: time_call(
                lambda: subprocess.run(cat, stdout=subprocess.DEVNULL, check=True)
            ),
        }
        ours, peer = measure_medians(cases, 3).values()
    label = f"  {LARGE_OUTPUT_COUNT} outputs of 1 MB, against ssh cat"
    report_under(label, ours / peer, 1.2, "times", f"({ours:.2f} s, {peer:.2f} s)")


def main(node_count: int = NODE_COUNT, output_count: int = OUTPUT_COUNT) -> None:
    measure_nodes_run(node_count)
    measure_search(output_count)
    measure_distant_reads()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

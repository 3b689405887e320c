"""`nodes run` over a real sshd, with clush as the reference for its groups."""

import json
import re
import signal
import subprocess
import sys

from gridtui.console.screens.submit.form import JobForm
from tests.support.polling import wait_until

RULE = "-" * 15


def parse_groups(text):
    parts = re.split(rf"{RULE}\n(.*)\n{RULE}\n", text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def test_groups_equal_those_of_clush(ssh_env):
    script = ssh_env.work_directory / ssh_env.write_script(
        "work.sh",
        "case $1 in n[137]) echo a; echo;; n2) printf 'b\\nc';; n[45]) echo b; echo c;;\n"
        "n6) echo $1 failed; echo why >&2; exit 3;; esac",
    )
    # Only the exec worker passes each node its name, which one sshd cannot tell.
    command = [sys.executable, "-m", "ClusterShell.CLI.Clush", "-bn", "-w", "n[1-8]"]
    command += ["-R", "exec", f"ssh -F {ssh_env.sshd.ssh_config_path} %h {script} %h"]
    expected = subprocess.run(command, env=ssh_env.env, capture_output=True, text=True, check=True)
    run = ["nodes", "run", "--nodes", "n[1-8]", "--", "sh", "-c", f"{script} $GRIDTUI_NODE"]
    result = ssh_env.run_cli(*run, expected_exit_code=1)
    assert len(parse_groups(expected.stdout)) == 3
    assert parse_groups(result.stdout) == parse_groups(expected.stdout)
    assert result.stderr == f"{RULE}\nn6\n{RULE}\nwhy\nn6: exit status 3\n"


def test_diff_masking_down_nodes_and_interrupts(ssh_env):
    ssh_env.write_config(nodes={"n4": {"python": "/missing"}})
    script = 'echo "$GRIDTUI_NODE.x n10"; [ $GRIDTUI_NODE != n3 ] || echo extra'
    options = ["nodes", "run", "--nodes", "n[1-4]", "--diff", "--mask-names"]
    result = ssh_env.run_cli(*options, "--", "sh", "-c", script, expected_exit_code=1)
    assert result.stdout == "--- n1,n2 (2)\n+++ n3\n@@ -1 +1,2 @@\n {node}.x n10\n+extra\n"
    assert result.stderr.startswith("n4: unreachable: ")
    for option in ("--diff", "--grep=n10"):
        result = ssh_env.run_cli("logs", option, "1")
        assert result.stderr == "No output file for 1 of 4 subjobs: 1 skipped.\n"

    def start_sleep(name, *options):
        command = ["sh", "-c", f"echo early; : > {name}; exec sleep 600"]
        process = ssh_env.start_cli("nodes", "run", "--nodes", "n1", *options, "--", *command)
        wait_until((ssh_env.work_directory / name).exists, "the command to start")
        return process

    process = start_sleep("first")
    process.send_signal(signal.SIGINT)
    assert parse_groups(process.communicate()[0]) == {"n1": "early\n"}
    assert process.returncode == 3

    process = start_sleep("second", "--node-wait-time", "0.1")
    waiting_process = start_sleep("third", "--node-wait-time", "1h")
    ssh_env.sshd.stop()
    assert "n1: n1 is unreachable" in process.communicate()[1]
    assert process.returncode == 1
    waiting_process.send_signal(signal.SIGINT)
    assert "still waits for those nodes" in waiting_process.communicate()[1]
    assert waiting_process.returncode == 3


def test_a_job_file_and_a_flow_order_run_on_each_node(cli_env):
    cli_env.write_file("job.toml", 'kind = "nodes"\ncommand = "echo hello"\n')
    assert parse_groups(cli_env.run_cli("submit", "job.toml").stdout) == {"local": "hello\n"}
    orders = {"A": {"type": "nodes", "command": "echo hello > greeting"}}
    cli_env.write_file("job.flow", f"A\n{json.dumps(orders)}")
    cli_env.run_cli("flow", "job.flow")
    assert cli_env.read_lines("greeting") == ["hello"]
    result = cli_env.run_cli("nodes", "run", "--", "./missing", expected_exit_code=1)
    assert "missing" in result.stderr
    assert "could not be read" not in result.stderr


def test_the_form_builds_a_nodes_job():
    spec = JobForm(command="uname -r", extra_settings="kind=nodes nodes=n[1-2]").to_spec()
    assert (spec.kind, spec.nodes, spec.command) == ("nodes", "n[1-2]", ("uname", "-r"))

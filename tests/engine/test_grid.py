"""Grid jobs run through the installed command, over a real sshd."""

import os
import sys

import pytest

from tests.support import blocking_job
from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.polling import wait_until
from tests.support.python36 import find_python36
from tests.support.ssh_server import SshServer


def test_subjobs_run_on_their_nodes_between_start_and_end_programs(ssh_env):
    cli_env = ssh_env
    pre = cli_env.write_script(
        "pre", "echo $UGPSM_GEN >>gens; printf 'FORMATID=0101\\nA,n1\\nB,n2\\n'"
    )
    script = cli_env.write_script(
        "work", 'echo $UGPSM_GEN >>gens; echo "$GRIDTUI_ID ${SSH_CONNECTION:+ssh}"'
    )
    result = cli_env.run_cli(
        "grid", "--pre", pre, "--post", "echo $UGPSM_GEN >>gens; cat", "--", script
    )
    assert result.stdout == "A\tsucceeded\t0\tn1\nB\tsucceeded\t0\tn2\n"
    assert cli_env.run_cli("logs", "1.B").stdout == "1.B ssh\n"
    cli_env.run_cli("grid", "--pre", pre, "--", "true")
    generations = cli_env.read_lines("gens")
    assert generations[:4] == [generations[0]] * 4 and generations[4] != generations[0]

    job = cli_env.run_cli_json("status", "1")
    subjob = job["subjobs"][1]
    assert (job["kind"], job["state"], job["exit_code"]) == ("grid", "succeeded", 0)
    assert subjob.pop("started") <= subjob.pop("ended") <= job["ended"]
    assert subjob.pop("cpu_time") >= 0
    del subjob["peak_memory"]
    assert subjob == {
        "id": "1.A",
        "name": "A",
        "step": "main",
        "state": "succeeded",
        "reason": None,
        "node": "n1",
        "attempt": 1,
        "status": 0,
        "signal": 0,
        "batch_job": None,
        "cpus": 1,
        "memory": None,
        "gpus": 0,
        "gpu_ids": [],
        "suspended": False,
        **dict.fromkeys(("cpu_percent", "last_line", "last_output", "memory_used", "straggler")),
        **{kind: f"{cli_env.work_directory}/gridtui-1/A.{kind}" for kind in ("out", "rep")},
    }
    assert (
        cli_env.run_cli("report", "1.A").stdout
        == (cli_env.work_directory / "gridtui-1/A.rep").read_text()
    )


@pytest.mark.parametrize("python", [None, "3.6"])
def test_info_values_are_passed_byte_for_byte_and_absent_values_are_unset(ssh_env, python):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"python": find_python36()}} if python else {})
    values = ["表示".encode("cp932"), b"", b" $(x) '\\\xff", *[b"%d" % n for n in range(29)]]
    text = b"FORMATID=0201\r\nFULL,n1;%s\r\nNONE,n1\r\n" % b"::".join(values)
    env = {"DATAINFO_DELIMITER": "::"}
    cli_env.run_cli("grid", cli_env.write_file("p", text), "--", "env", "-0", env=env)

    def read_info_values(name):
        pairs = (cli_env.work_directory / f"gridtui-1/{name}.out").read_bytes().split(b"\0")
        return [
            pair.partition(b"=")[2]
            for pair in sorted(pairs, key=lambda pair: pair.partition(b"=")[0])
            if pair.startswith(b"UGPSM_DATAINFO")
        ]

    assert (read_info_values("FULL"), read_info_values("NONE")) == (values, [])
    if python:
        assert "3.6" in cli_env.run_cli("nodes", "check", "n1").stdout


def test_local_subjob_does_not_inherit_info_variables_from_the_submitter(cli_env):
    env = {"UGPSM_DATAINFO02": "stale", "KEPT": "kept"}
    command = ["sh", "-c", "echo ${UGPSM_DATAINFO02-unset} $KEPT"]
    cli_env.run_cli(
        "grid", "--local", "-", "--", *command, input="FORMATID=0201\nA,remote;x\n", env=env
    )
    assert cli_env.read_lines("gridtui-1/A.out") == ["unset kept"]


def test_output_streams_from_a_node_without_a_shared_file_system(tmp_path):
    (hidden_directory := tmp_path / "node-only").mkdir()
    with (
        SshServer(tmp_path / "sshd", hidden_directories=[hidden_directory]) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        flag_path = cli_env.work_directory / "go"
        script = f"echo first; until [ -e {flag_path} ]; do sleep 0.02; done; printf last"
        cli_env.submit_detached(
            "grid",
            "--dir",
            hidden_directory,
            cli_env.write_placement("A,n1"),
            "--",
            "sh",
            "-c",
            script,
        )
        follower = cli_env.start_cli("logs", "-f", "1.A")
        assert follower.stdout.readline() == "first\n"
        cli_env.write_file("go", "")
        assert (follower.stdout.read(), follower.wait()) == ("last", 0)
        assert (
            cli_env.get_subjob_rows(1)["A"].exit_status == 0
            and list(hidden_directory.iterdir()) == []
        )


@pytest.mark.parametrize(
    ("pre", "exit_code", "expected_text"),
    [
        ("echo broken >&2; exit 3", 114, "broken"),
        ("./no-such-program", 114, "not found"),
        ("true", 115, "empty"),
        ("printf 'FORMATID=0101\\nA,n1\\nA,n1\\n'", 116, "line 2"),
        ("yes", 117, "4,096 lines"),
        ("cat /dev/zero", 117, "bytes"),
        ("echo FORMATID=0101; seq -f 'D%g,n1' 4096; sleep 600", 117, "4,096 lines"),
        ("echo FORMATID=0101; for n in $(seq 129); do echo D$n,n$n; done", 117, "128"),
    ],
)
def test_start_program_failure_sets_exit_code_and_releases_the_name(
    cli_env, pre, exit_code, expected_text
):
    arguments = ["grid", "--local", "--name", "close", "--post", "touch ended"]
    assert (
        expected_text
        in cli_env.run_cli(
            *arguments, "--pre", pre, "--", "touch", "ran", expected_exit_code=exit_code
        ).stderr
    )
    cli_env.run_cli("wait", "1", expected_exit_code=exit_code)
    assert (
        not (cli_env.work_directory / "ran").exists()
        and not (cli_env.work_directory / "ended").exists()
    )
    cli_env.run_cli(*arguments, cli_env.write_placement("A,n1"), "--", "true")


@pytest.mark.parametrize(
    ("text", "exit_code"),
    [("", 115), ("FORMATID=0101\nA B,n\n", 116), ("#\n" * 4097, 117)],
    ids=["empty", "invalid", "too long"],
)
def test_invalid_placement_file_is_rejected_before_the_engine_starts(cli_env, text, exit_code):
    cli_env.run_cli(
        "grid", cli_env.write_file("p", text), "--", "true", expected_exit_code=exit_code
    )
    assert cli_env.run_cli_json("engine", "status") == {"running": False}


def test_rerun_keeps_placement_and_generation_and_skips_the_start_program(cli_env):
    pre = "echo pre >>log; printf 'FORMATID=0101\\nA,n\\nB,n\\n'"
    script = cli_env.write_script(
        "work", "echo $UGPSM_DATAID $UGPSM_GEN >>log; [ $UGPSM_DATAID = A -o -e ok ]"
    )
    summary = cli_env.run_cli(
        "grid", "--local", "--pre", pre, "--", script, expected_exit_code=1
    ).stderr
    assert "1 failed on local (1.B): exit status 1" in summary and "gridtui rerun 1" in summary
    cli_env.write_file("ok", "")
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli("rerun", "1")
    generation = cli_env.read_lines("log")[1].split()[1]
    assert sorted(cli_env.read_lines("log")) == [
        *(f"{data_id} {generation}" for data_id in "ABB"),
        "pre",
    ]
    assert "Exit code: 1" in cli_env.run_cli("report", "--attempt", "1", "1.B").stdout
    assert cli_env.get_subjob_rows(1)["B"].attempt_count == 2
    assert (cli_env.work_directory / "gridtui-1/B.out.1").exists()


def test_program_output_is_printed_without_output_files_and_on_rerun(cli_env):
    pre = "[ -e ok ] || { echo disk full >&2; exit 1; }; printf 'FORMATID=0101\\nA,n\\n'"
    options = ["--local", "--out=none", "--rep=none", "--pre", pre, "--post", "echo merged"]
    assert (
        "disk full"
        in cli_env.run_cli("grid", *options, "--", "true", expected_exit_code=114).stderr
    )
    cli_env.write_file("ok", "")
    result = cli_env.run_cli("rerun", "1")
    assert result.stdout == "merged\n" and "disk full" not in result.stderr
    cli_env.run_cli("forget", "1")
    assert not (cli_env.work_directory / "gridtui-1").exists()
    assert not list(cli_env.state_directory.path.rglob("*.out*"))


def test_supersede_cancels_the_name_holder_first_and_its_rerun_requires_force(cli_env):
    grid = ["grid", "--local", "--name", "close", cli_env.write_placement("A,n")]
    old_script = cli_env.write_script(
        "old", "trap 'sleep 0.3; echo old >>log; exit' TERM; touch up; sleep 600 & wait"
    )
    cli_env.submit_detached(*grid, "--", old_script)
    wait_until((cli_env.work_directory / "up").exists)
    assert "held by job 1" in cli_env.run_cli(*grid, "--", "true", expected_exit_code=87).stderr
    cli_env.run_cli(*grid, "--supersede", "--", "sh", "-c", "echo new >>log")
    assert cli_env.read_lines("log") == ["old", "new"]
    cli_env.run_cli("forget", "2")
    assert "--force" in cli_env.run_cli("rerun", "1", expected_exit_code=87).stderr
    cli_env.run_cli("rerun", "--detach", "--force", "1")


def test_unreachable_name_holder_keeps_the_name_until_a_later_supersede(ssh_env):
    cli_env = ssh_env
    old_job = blocking_job.submit_job(
        cli_env, "A,n1", options=["--name=close", "--cancel-wait-time=0"]
    )
    blocking_job.wait_until_running(cli_env, old_job, "A")
    # After a rejected login, the engine would not retry for minutes.
    authorized_keys = cli_env.sshd.authorized_keys_path.read_text()
    cli_env.sshd.authorized_keys_path.write_text("")
    cli_env.sshd.stop()
    cli_env.sshd.start()
    new = "grid", "--local", "--name=close", "--supersede", "job.placement", "--", "true"
    assert "still being cancelled" in cli_env.run_cli(*new, expected_exit_code=87).stderr
    cli_env.sshd.authorized_keys_path.write_text(authorized_keys)
    cli_env.run_cli(*new)


def test_cancel_sends_sigterm_then_sigkill_and_leaves_no_process(ssh_env):
    cli_env = ssh_env
    cli_env.write_file(
        "ignore_sigterm.py",
        "import os, signal, time\n"
        "signal.signal(15, lambda *_: print('TERM', file=open('log', 'a')))\n"
        "print(os.getpid(), file=open('pids', 'a'))\n"
        "time.sleep(600)\n",
    )
    command = f"{sys.executable} ignore_sigterm.py"
    wrapper = cli_env.write_script("wrapper", f"({command} &); setsid {command} & wait")
    cli_env.submit_detached(
        "grid", cli_env.write_placement("A,n1"), "--", wrapper, env={"CANCEL_WAIT_TIME": "3"}
    )
    wait_until(lambda: len(cli_env.read_lines("pids")) == 2)
    cli_env.run_cli("cancel", "-m", "wrong input", "1")
    row = wait_until(lambda: (row := cli_env.get_subjob_rows(1)["A"]).kill_at and row)
    assert row.state == "cancelling"
    cli_env.run_cli("wait", "1", expected_exit_code=3)
    assert cli_env.read_lines("log") == ["TERM", "TERM"]
    assert not any(map(is_process_alive, cli_env.read_lines("pids")))
    assert cli_env.get_subjob_rows(1)["A"].ended_at >= row.kill_at - 1
    assert "Cancelled by operator: wrong input" in cli_env.run_cli("why", "1.A").stdout


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [(["--", "./absent"], "./absent"), (["--dir", "/no/such/directory", "--", "true"], "--dir")],
)
def test_missing_program_or_directory_is_named_in_the_error(ssh_env, arguments, expected_text):
    stderr = ssh_env.run_cli(
        "grid", ssh_env.write_placement("A,n1"), *arguments, expected_exit_code=1
    ).stderr
    assert expected_text in stderr and "n1" in stderr
    assert not os.path.exists("/no/such/directory")


def test_unreachable_node_skips_only_its_own_subjobs(ssh_env):
    cli_env = ssh_env
    with SshServer(cli_env.root_directory / "stopped") as stopped_sshd:
        cli_env.write_config(nodes={"dead": {"port": stopped_sshd.port}})
    cli_env.run_cli("nodes", "check", "n1")
    placement = cli_env.write_placement("A,dead", "B,dead,n1", "C,n1")
    stderr = cli_env.run_cli(
        "grid", "--node-wait-time", "2", placement, "--", "true", expected_exit_code=1
    ).stderr
    assert "dead is unreachable" in stderr and "dead was never reached" in stderr
    assert cli_env.get_subjob_states(1) == {"A": "skipped", "B": "succeeded", "C": "succeeded"}


def test_unknown_host_key_is_rejected_until_accepted_by_nodes_login(ssh_env):
    cli_env = ssh_env
    cli_env.sshd.known_hosts_path.write_text("")
    submitter = cli_env.start_cli("grid", cli_env.write_placement("A,n1"), "--", "true")
    assert any("gridtui nodes login n1" in line for line in submitter.stderr)
    cli_env.run_cli("nodes", "login", "n1", input="no\n", expected_exit_code=1)
    assert cli_env.get_subjob_states(1) == {"A": "queued"}
    assert "SHA256:" in cli_env.run_cli("nodes", "login", "n1", input="yes\n").stderr
    assert submitter.wait() == 0


def test_dry_run_describes_the_job_and_starts_nothing(cli_env):
    cli_env.remove_state_directories()
    placement = cli_env.write_placement("LOW,1,,n1", "HIGH,2,db,n2", format_id="0102")
    text = cli_env.run_cli(
        "grid", "--dry-run", "--retries", "2", placement, "--", "rm", "a b"
    ).stdout
    assert "rm 'a b'" in text and "retries = 2" in text
    assert text.index("HIGH  n2  holding db") < text.index("LOW  n1")
    assert not cli_env.state_directory.path.exists()


def test_operator_recovers_from_node_loss_and_failures_with_give_up_rerun_and_accept(ssh_env):
    cli_env = ssh_env
    with SshServer(cli_env.root_directory / "second-sshd") as second_sshd:
        with cli_env.sshd.known_hosts_path.open("a") as file:
            file.write(second_sshd.known_hosts_path.read_text())
        second_sshd.authorized_keys_path.write_text(cli_env.sshd.authorized_keys_path.read_text())
        nodes = {
            "n1": {"slots": 4},
            "n2": {"port": second_sshd.port, "runner_dir": str(cli_env.root_directory / "n2")},
        }
        cli_env.write_config(
            nodes=nodes, defaults={"notify": "{ echo @$GRIDTUI_EVENT; cat; } >>pager"}
        )
        placement = cli_env.write_placement(
            "HOLDER,9,db,n2,n1", "NEXT,,db,n1", "FLAKY,,,n1", "BROKEN,,,n1", format_id="0102"
        )
        script = cli_env.write_script(
            "work",
            "case $UGPSM_DATAID in\n"
            "HOLDER) [ -e pid ] || { echo $$ >pid; exec sleep 600; } ;;\n"
            "FLAKY) [ -e fixed ] ;;\n"
            "BROKEN) exit 9 ;;\n"
            "esac",
        )
        grid_arguments = [
            "grid",
            "--name",
            "close",
            "--post",
            "cat >>merged",
            placement,
            "--",
            script,
        ]

        def is_name_held():
            return cli_env.run_cli(*grid_arguments, expected_exit_code=None).returncode == 87

        submitter = cli_env.start_cli(*grid_arguments)
        (pid,) = wait_until(lambda: cli_env.read_lines("pid"))
        wait_until(lambda: "@failure" in cli_env.read_lines("pager"))
        second_sshd.stop()
        wait_until(lambda: "@unknown" in cli_env.read_lines("pager"))
        assert "resource db is held by 1.HOLDER on n2" in cli_env.run_cli("why", "1.NEXT").stdout
        assert is_name_held()
        # A waiting command receives updates at intervals, and prints hints for the latest state.
        assert any("gridtui give-up --node n2" in line for line in submitter.stderr)

        assert (
            "may still be running"
            in cli_env.run_cli("give-up", "-m", "no power", "--node", "n2").stderr
        )
        assert "1 lost on n2" in submitter.stderr.read() and submitter.wait() == 1
        assert cli_env.get_subjob_states(1) == {
            "HOLDER": "lost",
            "NEXT": "succeeded",
            "FLAKY": "failed",
            "BROKEN": "failed",
            "end-program": "skipped",
        }
        assert is_name_held()
        empty_fields = ["Work time: ", "Exit code: ", "CPU time: ", "Peak memory: "]
        assert set(empty_fields) <= set(cli_env.run_cli("report", "1.HOLDER").stdout.splitlines())

        cli_env.write_file("fixed", "")
        cli_env.run_cli("rerun", "1", expected_exit_code=1)
        assert is_name_held() and cli_env.read_lines("merged") == []
        cli_env.run_cli(
            "accept", "-m", "loaded by hand", "1.BROKEN", env={"GRIDTUI_OPERATOR": "night"}
        )
        cli_env.run_cli("wait", "1")
        assert cli_env.read_lines("merged") == [
            *(f"{data_id}\tsucceeded\t0\tn1" for data_id in ("HOLDER", "NEXT", "FLAKY")),
            "BROKEN\twarning\t9\tn1",
        ]
        actions = [
            (event["kind"], event["operator"], event["note"])
            for event in cli_env.run_cli_json("events", "1")
            if event["operator"] and event["kind"] != "rejected"
        ]
        assert actions[1:] == [
            ("give-up", "operator", "no power"),
            ("rerun", "operator", ""),
            ("accept", "night", "loaded by hand"),
        ]
        cli_env.run_cli("grid", "--name", "close", cli_env.write_placement("A,n1"), "--", "true")

        assert is_process_alive(pid)
        second_sshd.start()
        cli_env.run_cli("nodes", "check", "n2")
        wait_until(lambda: not is_process_alive(pid), "the orphaned process to be killed")
        cli_env.run_cli("engine", "stop")

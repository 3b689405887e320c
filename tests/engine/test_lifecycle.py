"""Settings, hooks and pseudo-variables, over a real sshd."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import tomllib

import pytest
import tomli_w

from gridtui.runner.shared.variables import PSEUDO_VARIABLE_NAMES
from tests.support.cli_environment import is_process_alive
from tests.support.polling import wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.sample_configs import SAMPLE_CONFIGS_DIRECTORY


def test_hooks_run_in_order_around_the_report_and_the_temporary_directory(ssh_env):
    cli_env = ssh_env
    hooks = {
        "pre-exec": "test -d $temp && cat $file >>log; echo pre_exec >>log",
        "exec-line": "echo exec_line >>log; $task",
        "just-exec": "until grep -q exec_line log; do sleep .01; done; echo just_exec >>log",
        "kill-script": "test -s $rep || echo kill_script >>log; exit 7",
        "post-exec": "grep Exit $rep >>log; echo $TEMP_DIR >temp; echo post_exec >>log",
        "exec-write": "$id began",
        "post-exec-write": "$id ended with $status",
        "use-file": "hosts",
        "file-head": "head",
        "file-tail": "tail",
        "file-line": "$count $node $n",
        "just-exec-delay": "0",
    }
    cli_env.write_config(nodes={"n1": {"slots": 2}, "n2": {"slots": 2, "host": "second"}})
    options = [f"--{name}={text}" for name, text in hooks.items()]
    command = ["sh", "-c", "until grep -q just_exec log; do sleep .01; done; exit 5"]
    stderr = cli_env.run_cli(
        "run", "--nodes", "n[1-2]", "--np", "3", *options, "--", *command, expected_exit_code=5
    ).stderr
    assert cli_env.read_lines("log") == [
        *("head", "1 n1 2", "2 n1 2", "3 second 1", "tail"),
        *("pre_exec", "exec_line", "just_exec", "kill_script", "Exit code: 5", "post_exec"),
    ]
    assert stderr.index("1 began") < stderr.index("kill_script") < stderr.index("1 ended with 5")
    event_kinds = [event["kind"] for event in cli_env.run_cli_json("events", "1")]
    assert event_kinds == ["submit", "message", "hook", "message", "end"]
    assert not os.path.exists(cli_env.read_lines("temp")[0])
    assert not (cli_env.work_directory / "hosts").exists()


def test_failing_pre_exec_prevents_the_command_from_running(ssh_env):
    options = ["--nodes", "n1", "--pre-exec", "exit 4", "--post-exec", "touch after"]
    assert (
        "pre_exec"
        in ssh_env.run_cli("run", *options, "--", "touch", "ran", expected_exit_code=1).stderr
    )
    assert not (ssh_env.work_directory / "ran").exists()
    assert (ssh_env.work_directory / "after").exists()


def test_each_pseudo_variable_has_its_value_on_the_node_and_in_the_engine(ssh_env):
    cli_env = ssh_env
    queue = {"nodes": ["n1", "n2"], "use_file": "$temp/f", "temp": "$dir/t-$id", "time_limit": 1}
    queue["post_exec"] = "; ".join(
        f"echo {name} ${name} >>values" for name in PSEUDO_VARIABLE_NAMES
    )
    cli_env.write_config(queues={"q": queue}, nodes={"n[1-2]": {"slots": 2}})
    executable = cli_env.work_directory / cli_env.write_script(
        "solve", "echo $$ >pid; exec sleep 600"
    )
    cli_env.run_cli(
        "run", "--queue", "q", "--np", "3", "--", executable, "-v", "ab", expected_exit_code=1
    )
    expected = {
        "sexe": "solve",
        "exe": str(executable),
        "path": str(cli_env.work_directory),
        "dir": str(cli_env.work_directory),
        "args": "-v ab",
        "task": f"{executable} -v ab",
        "pid": cli_env.read_lines("pid")[0],
        "user": pwd.getpwuid(os.getuid()).pw_name,
        "home": str(cli_env.sshd.home_directory),
        "np": "3",
        "nodes": "n1,n1,n2",
        "spaced_nodes": "n1 n2",
        "mpi_nodes": "n1:2,n2:1",
        "status": "143",
        "signal": "15",
        "core": "",
        "special": "Time limit exceeded",
        "id": "1",
        "job": "1",
        "name": "solve",
        "queue": "q",
        "node": "n1",
        "attempt": "1",
        "temp": f"{cli_env.work_directory}/t-1",
        "file": f"{cli_env.work_directory}/t-1/f",
        **{kind: f"{cli_env.work_directory}/gridtui-1/solve.{kind}" for kind in ("out", "rep")},
        "outfile": f"{cli_env.work_directory}/gridtui-1/solve.out",
        "repfile": f"{cli_env.work_directory}/gridtui-1/solve.rep",
        "queue_name": "q",
        "uniq_nodes": "n1,n2",
        "spaced_uniq_nodes": "n1 n2",
        "spaced_mpi_nodes": "n1:2 n2:1",
        "gpus": "",
    }
    assert dict(line.partition(" ")[::2] for line in cli_env.read_lines("values")) == expected
    (inspection,) = cli_env.client.inspect_subjobs("1")
    assert (inspection.variables, inspection.subjob.state) == (expected, "timed_out")


def test_each_of_the_seven_setting_levels_overrides_the_lower_levels(ssh_env):
    cli_env = ssh_env
    user_name = pwd.getpwuid(os.getuid()).pw_name

    def build_out_setting(name):
        return {"out": f"$dir/{name}"}

    user = {
        "queues": {"q": build_out_setting("user-queue")},
        "defaults": build_out_setting("user-defaults"),
    }
    site = {
        "users": {user_name: build_out_setting("site-user")},
        "queues": {"q": build_out_setting("site-queue")},
    }
    site["defaults"] = {"queue": "q"} | build_out_setting("site-defaults")
    site["queues"]["q"]["nodes"] = ["n1"]
    step = build_out_setting("step")
    file = build_out_setting("file")
    env = {"QS_OUT": "$dir/environment"}
    options = {"out": "--out=$dir/option"}
    levels = [
        ("step", step, None),
        ("option", options, None),
        ("file", file, None),
        ("environment", env, "environment QS_OUT"),
        ("user-queue", user["queues"]["q"], "user configuration [queues.q]"),
        ("user-defaults", user["defaults"], "user configuration [defaults]"),
        ("site-user", site["users"][user_name], f"site configuration [users.{user_name}]"),
        ("site-queue", site["queues"]["q"], "site configuration [queues.q]"),
        ("site-defaults", site["defaults"], "site configuration [defaults]"),
        ("gridtui-10/A.out", {"out": None}, "default"),
    ]
    for name, table, source in levels:
        cli_env.write_config(**user)
        cli_env.state_directory.site_config_path.write_text(tomli_w.dumps(site))
        steps = [{"command": ["echo", name]} | step]
        job = {"kind": "grid", "placement": cli_env.write_placement("A,n1"), "steps": steps} | file
        cli_env.run_cli(
            "submit", *options.values(), cli_env.write_file("job.toml", tomli_w.dumps(job)), env=env
        )
        assert cli_env.read_lines(name) == [name]
        if source:
            assert cli_env.run_cli_json("config", "show", env=env)["out"]["source"] == source
        del table["QS_OUT" if table is env else "out"]


@pytest.mark.parametrize("line", ["$task", "nice ${exe} $args", 'true && "$exe" $args | cat'])
def test_exec_line_passes_arguments_unchanged(ssh_env, line):
    arguments = [
        "$(touch injected); 'y",
        '"',
        "*",
        "a b\nc",
        "",
        "\\",
        "$dir",
        "`id`",
        "-n",
        "\udcff表",
    ]
    echo_program = "import json, os, sys; print(json.dumps(sys.argv[1:]))"
    options = ["--nodes", "n1", "--exec-line", line, "--env", "PYTHONUTF8=1"]
    result = ssh_env.run_cli("run", *options, "--", sys.executable, "-c", echo_program, *arguments)
    assert (
        json.loads(result.stdout) == arguments
        and not (ssh_env.work_directory / "injected").exists()
    )


def test_ssh_subjob_gets_only_explicit_variables_and_the_umask(ssh_env):
    script = "echo ${SECRET-unset} $GIVEN $(umask) $(readlink /proc/self/fd/0)"
    options = ["--nodes", "n1", "--env", "GIVEN=a=b"]
    result = ssh_env.run_cli(
        "run", *options, "--", "sh", "-c", script, env={"SECRET": "s"}, umask=0o27
    )
    assert result.stdout == "unset a=b 0027 /dev/null\n"


def test_run_shows_the_output_of_each_retry(cli_env):
    command = ["sh", "-c", "echo x >>count; wc -l <count; [ $(wc -l <count) = 3 ]"]
    arguments = ["run", "--retries=5", "--retry-delay=0", "--", *command]
    output = cli_env.start_cli(*arguments, stderr=subprocess.STDOUT).stdout.readlines()
    assert [line for line in output if line.strip().isdigit()] == ["1\n", "2\n", "3\n"]


def test_unknown_variable_in_a_path_is_rejected_at_submission(cli_env):
    assert (
        '"name"'
        in cli_env.run_cli("run", "--out", "$dir/$nmae", "--", "true", expected_exit_code=2).stderr
    )
    assert cli_env.run_cli_json("status") == []


def test_mpi_sample_launches_one_rank_per_slot(ssh_env):
    require_prerequisite(shutil.which("mpirun"), "mpirun (Debian: openmpi-bin)")
    queue = tomllib.loads((SAMPLE_CONFIGS_DIRECTORY / "mpi.toml").read_text())["queues"]["mpi"]
    nodes = {"node[01-04]": {"slots": 2, "host": "localhost"}}
    ssh_env.write_config(queues={"mpi": queue}, nodes=nodes)
    env = ["ALLOW_RUN_AS_ROOT=1", "ALLOW_RUN_AS_ROOT_CONFIRM=1", "MCA_oob_tcp_if_include=lo"]
    rank = ["sh", "-c", "echo $OMPI_COMM_WORLD_RANK/$OMPI_COMM_WORLD_SIZE"]
    result = ssh_env.run_cli(
        "run", "--queue=mpi", "--np=3", *(f"--env=OMPI_{variable}" for variable in env), "--", *rank
    )
    assert sorted(result.stdout.split()) == ["0/3", "1/3", "2/3"]


def test_sample_job_file_runs_in_its_own_directory(ssh_env):
    shutil.copytree(SAMPLE_CONFIGS_DIRECTORY / "primes", ssh_env.work_directory / "primes")
    assert ssh_env.run_cli("submit", "primes/job.toml").stdout == "33860 primes\n"
    assert (ssh_env.work_directory / "primes/gridtui-1/sieve.RANGE0.out").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_to_waiting_submitter_cancels_the_job_except_sighup(cli_env, signal_number):
    submitter = cli_env.start_cli("run", "--", "sh", "-c", "echo $$; exec sleep 600")
    pid = int(submitter.stdout.readline())
    submitter.send_signal(signal_number)
    if signal_number == signal.SIGHUP:
        assert submitter.wait() == -signal_number and is_process_alive(pid)
        assert cli_env.run_cli_json("status", "1")["state"] == "running"
        cli_env.run_cli("cancel", "1")
        cli_env.wait_for_state("1", "cancelled")
    else:
        assert submitter.wait() == 3 and not is_process_alive(pid)


def test_interrupting_logs_cancels_nothing(cli_env):
    cli_env.submit_detached("run", "--", "sh", "-c", "echo up; exec sleep 600")
    follower = cli_env.start_cli("logs", "-f", "1")
    follower.stdout.readline()
    follower.send_signal(signal.SIGINT)
    assert follower.wait() == 130 and cli_env.run_cli_json("status", "1")["state"] == "running"


def test_deadline_ends_the_wait_when_the_node_is_unreachable(ssh_env):
    cli_env = ssh_env
    cli_env.run_cli("nodes", "check", "n1")
    submitter = cli_env.start_cli(
        "run", "--nodes=n1", "--deadline=4", "--", "sh", "-c", "echo $$; exec sleep 600"
    )
    pid = int(submitter.stdout.readline())
    cli_env.sshd.stop()
    assert "Deadline of 4s exceeded" in submitter.communicate()[1] and submitter.returncode == 3
    assert is_process_alive(pid) and cli_env.run_cli_json("status", "1")["state"] == "cancelling"
    cli_env.sshd.start()
    cli_env.run_cli("nodes", "check", "n1")
    cli_env.run_cli("wait", "1", expected_exit_code=3)
    assert not is_process_alive(pid)


def test_saved_configuration_applies_immediately_and_an_invalid_one_is_ignored(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 1}})
    blocking_command = ["sh", "-c", "until [ -e go ]; do sleep 0.02; done"]
    for _ in range(2):
        cli_env.submit_detached("run", "--", *blocking_command)
    cli_env.wait_for_state(1, "running")
    assert "every slot on local is in use" in cli_env.run_cli("why", "2").stdout
    cli_env.write_config(nodes={"local": {"slots": 2}})
    cli_env.wait_for_state(2, "running")

    cli_env.state_directory.user_config_path.write_text("[nodes.local]\nslot = 1\n")
    wait_until(lambda: "slots" in cli_env.run_cli_json("engine", "status")["trouble"])
    assert "config.toml:2:1" in cli_env.run_cli("run", "--", "true", expected_exit_code=2).stderr
    cli_env.run_cli("engine", "stop")
    assert cli_env.run_cli_json("nodes")[0]["slots"] == 2
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", "1", "2")


def test_subjob_with_no_attempt_has_its_slot_count_and_no_nodes(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 2}})
    cli_env.run_cli("nodes", "drain", "local")
    job_id = cli_env.submit_detached("run", "--np", 2, "--", "true")
    (detail,) = cli_env.client.inspect_subjobs(job_id)
    assert [detail.variables[name] for name in ("np", "nodes", "mpi_nodes")] == ["2", "", ""]

"""Repairing a live job: `move`, `note`, and `rerun` with `--reload`, `--env` and `--dir`."""

from tests.support.cli_environment import wait_until

GRID_JOB = """
kind = "grid"
name = "close"
placement = "close.placement"
post = "cut -f1,2 > merged"

[[steps]]
name = "load"
command = 'echo "$UGPSM_DATAID $UGPSM_GEN $DAY" | tee -a runs; test "$UGPSM_DATAINFO" != bad'
"""


def write_placement(cli_env, *lines):
    cli_env.write_file("close.placement", "\n".join(["FORMATID=0101", *lines]))


def test_reload_keeps_what_succeeded_and_runs_the_rest_as_now_defined(ssh_env):
    cli_env = ssh_env
    cli_env.write_file("close.toml", GRID_JOB)
    write_placement(cli_env, "GONE,node1;bad", "A,node1;a", "B,node1;bad")
    cli_env.run_cli("submit", "--env", "DAY=friday", "close.toml", expected_exit_code=1)
    write_placement(cli_env, "B,node2;b", "NEW,node1;n", "A,node2;a")
    result = cli_env.run_cli("rerun", "close", expected_exit_code=1)
    assert "close.placement has changed" in result.stderr

    result = cli_env.run_cli("rerun", "--reload", "close")
    for line in [
        "B: nodes node1 -> node2, info changed",
        "A: nodes node1 -> node2 (it has succeeded, and is kept)",
        "added 1.NEW",
        "removed 1.GONE",
    ]:
        assert f"  {line}\n" in result.stderr
    assert cli_env.read_lines("merged") == ["B\tsucceeded", "NEW\tsucceeded", "A\tsucceeded"]
    runs = [line.split() for line in cli_env.read_lines("runs")]
    assert sorted(run[0] for run in runs) == ["A", "B", "B", "B", "GONE", "GONE", "NEW"]
    assert len({tuple(run[1:]) for run in runs}) == 1 and runs[0][2] == "friday"

    # The attempts follow their subjobs to the new indexes in the store.
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli("engine", "start")
    rows = cli_env.get_subjob_rows(1)
    assert [(rows[name].node_name, rows[name].attempt_count) for name in ("A", "B", "NEW")] == [
        ("node1", 1),
        ("node2", 3),
        ("node1", 1),
    ]
    for name in ("A", "B", "NEW"):
        assert cli_env.run_cli("logs", f"1.{name}").stdout.startswith(f"{name} ")
    assert "has changed" not in cli_env.run_cli("rerun", "1.A").stderr


def test_reload_from_another_directory_and_rejected_reloads(cli_env):
    write_placement(cli_env, "A,n1;bad")
    command = ["--local", "close.placement", "--", "sh", "-c", 'test "$UGPSM_DATAINFO" = good']
    cli_env.run_cli("grid", *command, expected_exit_code=1)
    write_placement(cli_env, "A,n1;good", "A,n2")
    assert "already used" in cli_env.run_cli("rerun", "--reload", 1, expected_exit_code=None).stderr
    write_placement(cli_env, "A,n1;good")
    cli_env.run_cli("rerun", "--reload", 1, command_prefix=["env", "-C", "/"])
    assert (
        "nothing to rerun" in cli_env.run_cli("rerun", "--reload", 1, expected_exit_code=2).stderr
    )
    assert "1.A has ended as succeeded" in cli_env.run_cli("hold", 1, expected_exit_code=2).stderr

    cli_env.run_cli("run", "--", "false", expected_exit_code=1)
    result = cli_env.run_cli("rerun", "--reload", 2, expected_exit_code=2)
    assert "Job 2 cannot be reloaded" in result.stderr


def test_waiting_reload_follows_a_removed_and_an_added_end_program(cli_env):
    header = 'kind = "grid"\nlocal = true\nplacement = "close.placement"\n'
    write_placement(cli_env, "A,n1")
    cli_env.write_file("job.toml", f'{header}command = "false"\npost = "echo old"')
    cli_env.run_cli("submit", "job.toml", expected_exit_code=1)
    cli_env.write_file("job.toml", f'{header}command = "true"')
    assert cli_env.run_cli("rerun", "--reload", 1).stdout == ""
    cli_env.write_file("job.toml", f'{header}command = "true"\npost = "echo new"')
    assert cli_env.run_cli("rerun", "--reload", 1).stdout == "new\n"


def test_reload_of_scheduled_job_keeps_its_business_date_and_dependency(cli_env):
    def write_job(command):
        cli_env.write_file(
            "close.toml",
            f'kind = "task"\ncommand = "{command}"\ndepends_on = "extract"\nname = "close"\n'
            '[schedule]\ncron = "0 0 29 2 *"\n',
        )

    cli_env.submit_detached("run", "--name", "extract", "--hold", "--", "true")
    write_job("false")
    cli_env.run_cli("schedule", "add", "close.toml")
    cli_env.run_cli("schedule", "run", "close", "--date", "2026-01-30")
    write_job("echo $GRIDTUI_BUSINESS_DATE")
    assert "command changed" in cli_env.run_cli("rerun", "--reload", "--detach", "close").stdout
    assert "extract" in cli_env.run_cli("why", "close").stdout
    cli_env.run_cli("release", "extract")
    cli_env.run_cli("wait", "close")
    assert cli_env.run_cli("logs", "close").stdout == "2026-01-30\n"


def test_flow_runs_job_files_and_reloads_them(cli_env):
    def write_array_job(command):
        cli_env.write_file("jobs/array.toml", f'kind = "array"\ncount = 2\ncommand = "{command}"')

    (cli_env.work_directory / "jobs").mkdir()
    cli_env.write_file("jobs/task.toml", 'kind = "task"\ncommand = "echo task $DAY >> ../runs"')
    write_array_job("false")
    cli_env.write_file(
        "jobs/inner.flow",
        'X>Y {"X": {"type": "job", "file": "array.toml"}, "Y": {"class": "y.sh"}}',
    )
    cli_env.write_script("jobs/y.sh", "echo y >> ../runs")
    cli_env.write_script("last.sh", "echo last >> runs")
    cli_env.write_file(
        "night.flow",
        """A>B>C {"A": {"type": "job", "file": "jobs/task.toml", "env": {"DAY": "1"}},
        "B": {"type": "job", "file": "jobs/inner.flow"}, "C": {"class": "last.sh"}}""",
    )
    cli_env.run_cli("flow", "night.flow", expected_exit_code=1)
    write_array_job("echo array >> ../runs")
    cli_env.run_cli("rerun", "--reload", 1)
    assert cli_env.read_lines("runs") == ["task 1", "array", "array", "y", "last"]

    cli_env.write_file("loop.flow", 'A {"A": {"type": "job", "file": "loop.flow"}}')
    assert "includes itself" in cli_env.run_cli("flow", "loop.flow", expected_exit_code=2).stderr


def test_rerun_with_variable_and_directory(cli_env):
    cli_env.write_file("input.txt", "text\n")
    (cli_env.work_directory / "other").mkdir()
    cli_env.write_file("other/ready", "")
    script = 'test -e ready && cat "$1" > "$TARGET"'
    cli_env.run_cli("each", "input.txt", "--", "sh", "-c", script, "sh", "{}", expected_exit_code=1)
    cli_env.run_cli("rerun", "--env", "TARGET=hidden", "--dir", "other", 1)
    assert cli_env.read_lines("other/hidden") == ["text"]
    events = cli_env.run_cli("events", 1).stdout
    assert "$TARGET" in events and "hidden" not in events


def test_blocked_job_names_the_move_that_repairs_it_and_keeps_a_note(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"node1": {"slots": 1}})
    cli_env.run_cli("nodes", "drain", "node1")
    cli_env.submit_detached("grid", cli_env.write_placement("A,node1"), "--", "true")
    wait_until(lambda: cli_env.run_cli_json("status", 1)["blocked"], "the job to be blocked")
    cli_env.run_cli("note", "1.A", "the disk is replaced at 07:00")
    explanation = cli_env.run_cli("why", 1).stdout
    assert '"gridtui move 1 --from node1 --to NODE"' in explanation
    assert explanation.endswith(": the disk is replaced at 07:00\n")
    assert "--to" in cli_env.run_cli("move", 1, expected_exit_code=2).stderr
    result = cli_env.run_cli("move", 1, "--from", "node1", "--to", "node2")
    assert result.stdout == "Job 1: moved 1 subjob to node2.\n"
    cli_env.run_cli("wait", 1)
    assert cli_env.get_subjob_rows(1)["A"].node_name == "node2"

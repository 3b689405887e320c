"""Help, usage errors and output handling, across all commands."""

import re
import subprocess
from pathlib import Path

import click
import pytest

from gridtui import __version__
from gridtui.cli.main import gridtui_command
from gridtui.config.settings import SETTING_DEFINITIONS
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.pseudo_terminal import PseudoTerminal

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "sample_configs"


def iter_commands(group=gridtui_command):
    context = click.Context(group)
    for name in group.list_commands(context):
        yield (command := group.get_command(context, name))
        if isinstance(command, click.Group):
            yield from iter_commands(command)


def test_every_command_has_example_in_help():
    assert [
        c.name for c in iter_commands() if "gridtui " not in c.help.partition("Example")[2]
    ] == []


def test_every_setting_is_submit_option(cli_env):
    text = cli_env.run_cli("run", "--help").stdout
    assert [name for name in SETTING_DEFINITIONS if f"--{name.replace('_', '-')}" not in text] == []


def test_version_and_completion_work(cli_env):
    assert __version__ in cli_env.run_cli("--version").stdout
    env = {"_GRIDTUI_COMPLETE": "bash_complete", "COMP_WORDS": "gridtui re", "COMP_CWORD": "1"}
    assert {"plain,rerun", "plain,release"} <= set(cli_env.run_cli(env=env).stdout.split())


def test_every_sample_passes_check(cli_env):
    suffixes = (".toml", ".placement", ".flow")
    files = [
        p for p in SAMPLE_DIRECTORY.rglob("*") if p.suffix in suffixes and "demo" not in p.parts
    ]
    assert len(files) > 4 and all(entry["valid"] for entry in cli_env.run_cli_json("check", *files))


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["stauts"], 'Did you mean "status"'),
        (["run"], "after --"),
        (["run", "--priority", "257", "--", "true"], "0 to 256"),
        (["run", "--time-limit", "1:30", "--", "true"], "1:30:00"),
        (["run", "--env", "A", "--", "true"], "NAME=VALUE"),
        (["run", "--queue", "nope", "--", "true"], 'no queue "nope"'),
        (["run", "--nodes", "n[1-129]", "--", "true"], "128"),
        (["run", "--nodes", "", "--", "true"], "--nodes must not be empty"),
        (["run", "--nodes", "a", "--local", "--", "true"], "cannot be combined with"),
        (["run", "--dry-run", "--out", "$bogus", "--", "true"], "$bogus"),
        (["grid", "p", "--post", "", "--", "true"], "Post must not be empty"),
        (["grid", "p", "true"], "after --"),
        (["grid", "--", "true"], "placement or a start program"),
        (["grid", "absent", "--", "true"], "absent cannot be read"),
        (["submit", "."], "directory"),
        (["status", "--state", "faild"], '"failed"'),
        (["events", "--since", "yesterday"], "90m"),
        (["give-up"], "--node"),
    ],
)
def test_invalid_usage_exits_2_with_cause_and_starts_no_engine(cli_env, arguments, expected_text):
    result = cli_env.run_cli(*arguments, expected_exit_code=2)
    assert expected_text in result.stderr
    assert result.stdout == ""
    assert not cli_env.state_directory.socket_path.exists()


def test_operations_apply_to_jobs_and_subjobs(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 1}})
    cli_env.run_cli("nodes", "drain", "-m", "disk swap", "local")
    for _ in range(2):
        placement = cli_env.write_placement("A,n", "B,n", "C,n")
        cli_env.submit_detached(
            "grid", "--local", placement, "--", "sh", "-c", "echo $GRIDTUI_ID >>order"
        )
    assert "Drained by operator: disk swap" in cli_env.run_cli("why", "1.A").stdout
    cli_env.run_cli("priority", "11", "2")
    cli_env.run_cli("hold", "-m", "not yet", "1.A")
    cli_env.run_cli("cancel", "2.B")
    assert "has not ended" in cli_env.run_cli("forget", "2", expected_exit_code=2).stderr
    cli_env.run_cli("engine", "stop")

    assert "Held by operator: not yet" in cli_env.run_cli("why", "1.A").stdout
    cli_env.run_cli("nodes", "resume", "local")
    cli_env.run_cli("wait", "1.C")
    assert [job["id"] for job in cli_env.run_cli_json("status", "--state", "held")] == [1]
    cli_env.run_cli("release", "1")
    cli_env.run_cli("wait", "1", "2", expected_exit_code=1)
    assert cli_env.read_lines("order") == ["2.A", "2.C", "1.B", "1.C", "1.A"]
    cancelled = cli_env.run_cli_json("status", "--state", "cancelled", "2")["subjobs"]
    assert [subjob["id"] for subjob in cancelled] == ["2.B"]

    cli_env.run_cli("forget", "2")
    assert "no job 2" in cli_env.run_cli("status", "2", expected_exit_code=2).stderr
    assert (cli_env.work_directory / "gridtui-2/A.out").exists()
    assert cli_env.submit_detached("run", "--", "true") == "3"


@pytest.mark.parametrize("options", [["--dry-run"], []])
def test_unschedulable_task_is_rejected_by_dry_run_and_submit(cli_env, options):
    cli_env.write_config(nodes={"local": {"slots": 2}})
    stderr = cli_env.run_cli("run", *options, "--np=3", "--", "true", expected_exit_code=2).stderr
    assert stderr == "The job can never start: it needs 3 slots, and its nodes have 2 in all.\n"
    array = "array", *options, "--local", "--count=1000000", "--cpus=3", "true"
    assert "no node has more than 2" in cli_env.run_cli(*array, expected_exit_code=2).stderr
    cli_env.run_cli("run", *options, "--np=2", "--", "true")


def test_dry_run_accepts_task_when_node_slots_are_unknown(cli_env):
    cli_env.run_cli("run", "--dry-run", "--np=5000", "--", "true")
    assert not cli_env.state_directory.socket_path.exists()


def test_summary_of_short_job_has_nonzero_duration(cli_env):
    assert re.search(r"succeeded after (?!0s)[0-9.]+s", cli_env.run_cli("run", "--", "true").stderr)


@pytest.mark.parametrize(
    ("node_paths", "topic"),
    [
        ({"runner_dir": "file/runners"}, "folders"),
        ({"runner_dir": "linked"}, "folders"),
        ({"python": "absent"}, "python"),
    ],
)
def test_nodes_check_reports_runner_start_failure_under_its_cause(cli_env, node_paths, topic):
    cli_env.write_file("file", "")
    (cli_env.work_directory / "linked").mkdir()
    (cli_env.work_directory / "linked/code").symlink_to(cli_env.work_directory)
    cli_env.write_config(
        nodes={
            "local": {key: str(cli_env.work_directory / path) for key, path in node_paths.items()}
        }
    )
    results = cli_env.run_cli_json("nodes", "check", "local", expected_exit_code=1)
    assert [(f["topic"], f["ok"]) for f in results] == [("reach", 1), ("login", 1), (topic, 0)]


def test_config_show_formats_values_in_input_syntax(cli_env):
    cli_env.write_config(defaults={"fetch": ["*.a", "*.b"]})
    rows = [line.split() for line in cli_env.run_cli("config", "show").stdout.splitlines()]
    values = {row[0]: row[1:3] for row in rows}
    assert (values["fetch"], values["send"]) == (["*.a,", "*.b"], ["none", "default"])


def test_config_init_writes_valid_file_and_never_overwrites(cli_env):
    assert "already exists" in cli_env.run_cli("config", "init", expected_exit_code=2).stderr
    cli_env.state_directory.user_config_path.unlink()
    cli_env.run_cli("config", "init")
    cli_env.run_cli("check", cli_env.state_directory.user_config_path)


def test_closed_pipe_prints_no_error(cli_env):
    cli_env.run_cli("run", "--", "seq", "200000")
    for command in ("logs 1", "run -- seq 200000"):
        line = f"{GRIDTUI_EXECUTABLE} {command} | head -n 1"
        result = subprocess.run(
            line, shell=True, env=cli_env.env, cwd=cli_env.work_directory, capture_output=True
        )
        assert result.stdout == b"1\n" and b"rror" not in result.stderr


def test_unwritable_output_exits_1(cli_env):
    with open("/dev/full", "w") as full_device:
        for command in (["run", "--", "echo", "hi"], ["status"]):
            assert (
                "No space"
                in cli_env.run_cli(*command, stdout=full_device, expected_exit_code=1).stderr
            )


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("kind = 'grid'\ncommand = 'x'\nplacement = 'absent'", "absent cannot be read"),
        ("kind = 'task'\ncommand = 'x'\nqueue = 'mian'", 'no queue "mian"'),
        ("[defaults]\nqueue = 'mian'", 'no queue "mian"'),
    ],
)
def test_check_warns_if_job_would_be_rejected_here(cli_env, text, expected_text):
    assert expected_text in cli_env.run_cli("check", cli_env.write_file("x.toml", text)).stdout


def test_control_sequences_in_names_and_output_are_escaped(cli_env):
    cli_env.run_cli("run", "--name", "\x1b]0;x\x07", "--", "printf", r"\033[31mred\033]0;title\007")
    assert r"\x1b]0;x\x07" in cli_env.run_cli("status").stdout
    assert cli_env.run_cli("logs", "1").stdout == "\x1b[31mred\x1b]0;title\x07"
    with PseudoTerminal(
        [GRIDTUI_EXECUTABLE, "logs", "1"], cli_env.env, cli_env.work_directory, (80, 24)
    ) as terminal:
        terminal.wait_for_text(r"red\x1b]0;title\x07")


def test_terminal_shows_progress_bar_while_waiting(cli_env):
    script = "[ $UGPSM_DATAID != B ] || until [ -e go ]; do sleep 0.02; done"
    placement = cli_env.write_placement("A,n", "B,n")
    command = [GRIDTUI_EXECUTABLE, "grid", "--local", placement, "--", "sh", "-c", script]
    with PseudoTerminal(command, cli_env.env, cli_env.work_directory, (80, 24)) as terminal:
        terminal.wait_for_text("[############............] 1/2")
        cli_env.write_file("go", "")
        terminal.wait_for_text("2 succeeded.")


def test_help_command_works_and_truncates_no_summary(cli_env):
    listing = cli_env.run_cli("help").stdout
    assert "Submit a job:" in listing
    assert not [line for line in listing.splitlines() if line.endswith("...") and line[0] == " "]
    assert cli_env.run_cli("help", "nodes", "drain").stdout.startswith("Usage: gridtui nodes drain")


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["run", "uname", "-s"], "put -- before that"),
        (["run", "--", "ls | wc"], "put sh -c before it"),
        (["flow", "A"], "put the notation in quotes"),
        (["logs", "sales"], '"gridtui status" lists them by name'),
    ],
)
def test_common_usage_error_prints_hint(cli_env, arguments, hint):
    result = cli_env.run_cli(*arguments, expected_exit_code=None)
    assert result.returncode
    assert hint in result.stderr


def test_duplicate_table_error_names_table_as_written(cli_env):
    path = cli_env.write_file("c.toml", "[queues.main]\n[defaults]\n[queues.main]\n")
    assert (
        "[queues.main] is already defined above"
        in cli_env.run_cli("check", path, expected_exit_code=1).stdout
    )

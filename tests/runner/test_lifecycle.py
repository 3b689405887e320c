"""An attempt's command, hooks, files, environment and pseudo-variables."""

import os
import signal
from pathlib import Path

import pytest

from gridtui.runner.shared import report, variables
from gridtui.runner.shared.protocol import AttemptProgress, UserMessage
from tests.support.cli_environment import wait_until


def test_command_writes_output_and_report_and_temp_directory_is_removed(runner):
    template, start = runner.build_start_messages(
        'echo out; echo err >&2; touch "$TEMP_DIR/x"; exit 3'
    )
    runner.connection.send_messages(template, start)
    result = runner.wait_for_attempt_end(start.attempt_id)
    assert (result.end_reason, result.exit_status, result.signal_number) == ("exited", 3, 0)
    assert (runner.work_directory / "gridtui-7/D1.out").read_text() == "out\nerr\n"
    report_text = (runner.work_directory / "gridtui-7/D1.rep").read_text()
    assert report_text == report.render_report(template, start, result)
    assert "Exit code: 3\n" in report_text
    assert not list(runner.temp_directory.iterdir())


def test_hooks_and_command_run_in_order(runner):
    hooks = {
        "pre_exec": "echo pre_exec; test -d $temp && test -f $file",
        "just_exec": "echo just_exec; touch go",
        "kill_script": "echo kill_script; test ! -s $rep",
        "post_exec": "echo post_exec $status; grep Exit $rep; test -d $temp",
        "exec_write": "began $id",
        "post_exec_write": "ended with $status $other",
        "use_file": "hosts",
    }
    wait_command = "until [ -e go ]; do sleep 0.01; done; echo command"
    output = runner.run_and_read_output(wait_command, hooks=hooks, just_exec_delay_seconds=0.01)
    assert output == "pre_exec\njust_exec\ncommand\nkill_script\npost_exec 0\nExit code: 0\n"
    messages = [m[1:] for m in runner.connection.received_messages if type(m) is UserMessage]
    assert messages == [(1, "message", "began 7.D1"), (2, "message", "ended with 0 $other")]
    assert not (runner.work_directory / "hosts").exists()


def test_just_exec_is_skipped_if_the_command_exits_first(runner):
    assert runner.run_and_read_output("true", hooks={"just_exec": "echo late"}) == ""


def test_hooks_receive_every_pseudo_variable(runner):
    names = sorted(variables.PSEUDO_VARIABLE_NAMES)
    hooks = {"post_exec": "\n".join(f'echo "{name}=${name}"' for name in names), "use_file": "f"}
    allocations = [("n1", 2), ("n2", 1)]
    template, start = runner.build_start_messages(
        ["/bin/sh", "-c"], args=["kill $$"], slot_allocations=allocations, hooks=hooks
    )
    runner.connection.send_messages(template, start)
    result = runner.wait_for_attempt_end(start.attempt_id)
    actual = dict(
        line.split("=", 1) for line in Path(result.trace.output_path).read_text().splitlines()
    )
    user = runner.hello.user
    home = runner.hello.home_directory
    assert actual == variables.build_pseudo_variables(
        template, start, user, home, result.trace, result, "Node1"
    )
    assert actual == {
        "sexe": "sh",
        "exe": "/bin/sh",
        "path": "/bin",
        "args": "-c 'kill $$'",
        "task": "/bin/sh -c 'kill $$'",
        "user": user,
        "home": runner.env["HOME"],
        "dir": str(runner.work_directory),
        "pid": str(result.trace.pid),
        "special": "",
        "id": "7.D1",
        "np": "3",
        "nodes": "n1,n1,n2",
        "spaced_nodes": "n1 n2",
        "mpi_nodes": "n1:2,n2:1",
        "status": "143",
        "signal": "15",
        "core": "",
        "job": "7",
        "name": "D1",
        "queue": "main",
        "node": "Node1",
        "attempt": "1",
        "temp": result.trace.temp_directory,
        "file": f"{runner.work_directory}/f",
        "out": result.trace.output_path,
        "rep": result.trace.report_path,
        "gpus": "",
        "outfile": result.trace.output_path,
        "repfile": result.trace.report_path,
        "queue_name": "main",
        "uniq_nodes": "n1,n2",
        "spaced_uniq_nodes": "n1 n2",
        "spaced_mpi_nodes": "n1:2 n2:1",
    }


def test_use_file_has_a_line_for_each_processor(runner):
    hooks = {"use_file": "$temp/hosts", "file_head": "np $np", "file_line": "$count $node/$n"}
    hooks["file_tail"] = "end\n"
    output = runner.run_and_read_output(
        ["cat"], exec_line="$task $file", hooks=hooks, slot_allocations=[("a", 2), ("b", 1)]
    )
    assert output == "np 3\n1 a/2\n2 a/2\n3 b/1\nend\n"


@pytest.mark.parametrize("exec_line", ["$task", "cd $dir && env $task"])
def test_arbitrary_bytes_are_preserved_in_a_c_locale(runner, exec_line):
    text = "é \udcff $(x);'\n*"
    directory = runner.work_directory / text
    directory.mkdir()
    script = 'printf "%s|" "$1" "$TEXT" "$PWD"'
    overrides = {
        "args": ["sh", text],
        "working_directory": str(directory),
        "env": {"TEXT": text},
        "file_stem": text,
    }
    output = runner.run_and_read_output(script, exec_line=exec_line, **overrides)
    assert output == f"{text}|{text}|{directory}|"


def test_failed_pre_exec_skips_the_command_and_runs_the_end_sequence(runner):
    result = runner.run_attempt(
        "echo ran", hooks={"pre_exec": "exit 4", "post_exec": "echo $special"}
    )
    assert (result.end_reason, result.exit_status) == ("refused", None)
    assert Path(result.trace.output_path).read_text() == "pre_exec failed: status 4\n"


def test_hook_is_terminated_at_its_time_limit_and_the_sequence_continues(runner):
    hooks = {"kill_script": "sleep 100", "post_exec_write": "done"}
    assert runner.run_attempt("true", hooks=hooks, hook_time_limit_seconds=0.05).exit_status == 0
    failure = runner.connection.expect_message(UserMessage)
    assert failure.text == "kill_script failed: over its 0.05 s time limit"
    assert runner.connection.expect_message(UserMessage).text == "done"


def test_colliding_paths_get_a_suffix_and_existing_files_are_kept(runner):
    existing_paths = [runner.work_directory / name for name in ("t", "o", "o.1", "r", "f")]
    for path in existing_paths:
        path.write_text("existing")
    overrides = {
        "temp_path_template": "t",
        "output_path_template": "o",
        "report_path_template": "r",
        "hooks": {"use_file": "f"},
    }
    trace = runner.run_attempt("true", **overrides).trace
    paths = [trace.temp_directory, trace.use_file_path, trace.output_path, trace.report_path]
    assert [Path(path).name for path in paths] == ["t.1", "f.1", "o.2", "r.1"]
    assert sorted(os.listdir(runner.work_directory)) == ["f", "o", "o.1", "o.2", "r", "r.1", "t"]
    assert {path.read_text() for path in existing_paths} == {"existing"}


def test_cleanup_removes_unreadable_directories_and_follows_no_symlink(node):
    drop_privileges = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    node.connect_runner(drop_privileges if os.geteuid() == 0 else [])
    (node.work_directory / "keep").write_text("existing")
    create_unreadable_tree = 'cd "$TEMP_DIR"; mkdir -p a/b; ln -s "$OLDPWD" a/b/link; chmod 0 a/b a'
    replace_with_symlink = 'rmdir "$TEMP_DIR"; ln -s "$PWD" "$TEMP_DIR"'
    assert node.run_attempt(create_unreadable_tree).exit_status == 0
    assert node.run_attempt(replace_with_symlink).exit_status == 0
    assert not list(node.temp_directory.iterdir())
    assert (node.work_directory / "keep").exists()


def test_output_and_report_files_are_optional(runner):
    trace = runner.run_attempt("echo x", output_path_template="", report_path_template="").trace
    assert (trace.output_path, trace.report_path) == ("", "")
    overrides = {"report_path_template": "", "keep_empty_output": False}
    assert runner.run_attempt("true", **overrides).trace.output_path == ""
    assert runner.run_and_read_output("echo x", **overrides) == "x\n"
    assert os.listdir(runner.work_directory / "gridtui-7") == ["D3.out"]


def test_missing_working_directory_is_reported_and_not_created(runner):
    result = runner.run_attempt("true", working_directory=f"{runner.work_directory}/gone")
    assert (result.end_reason, result.exit_status) == ("unstartable", None)
    assert f"{runner.work_directory}/gone" in result.end_message
    assert "--dir" in result.end_message
    assert not list(runner.work_directory.iterdir())


@pytest.mark.parametrize(
    ("command", "content", "mode", "hint"),
    [
        ("absent", "", 0o755, "which is /bin:/usr/bin"),
        ("job", "true", 0o755, "Write ./job"),
        ("./job", "true", 0o644, "chmod +x"),
        ("./job", "#!/bin/sh\r\ntrue\r\n", 0o755, "CR LF"),
        ("./job", "\x7fELF\0\0\0", 0o755, "Exec format error"),
        ("a\0b", "", 0o755, "null"),
    ],
)
def test_launch_error_includes_a_hint(runner, command, content, mode, hint):
    (runner.work_directory / "job").write_text(content)
    (runner.work_directory / "job").chmod(mode)
    result = runner.run_attempt([command])
    assert result.end_reason == "unstartable"
    assert hint in result.end_message


def test_script_without_shebang_runs_with_sh(runner):
    (runner.work_directory / "job").write_text('echo "$1"')
    (runner.work_directory / "job").chmod(0o755)
    assert runner.run_and_read_output(["./job", "a b"]) == "a b\n"


def test_command_inherits_only_its_own_environment_umask_and_descriptors(runner):
    overrides = {"base_env": {"A": "1", "B": "2"}, "unset_env_names": ["B"], "env": {"C": "3"}}
    actual = dict(
        line.split("=") for line in runner.run_and_read_output(["env"], **overrides).splitlines()
    )
    assert set(actual) == {
        "A",
        "C",
        "GRIDTUI_ID",
        "GRIDTUI_OUTPUT",
        "GRIDTUI_TOKEN",
        "PWD",
        "TEMP_DIR",
    } | {
        "GRIDTUI_NODE",
        "GRIDTUI_CPUS",
        "GRIDTUI_SLOT",
        "PYTHONUNBUFFERED",
    }
    assert actual["GRIDTUI_ID"] == "7.D1"
    assert runner.run_and_read_output("echo $LANG$LC_CTYPE; umask; cat", umask=0o027) == "C\n0027\n"
    assert runner.run_and_read_output(["ls", "/proc/self/fd"]).split() == ["0", "1", "2", "3"]


def test_signals_ignored_by_the_session_are_reset_to_default(node):
    node.connect_runner(["sh", "-c", 'trap "" HUP INT TERM; exec "$@"', "sh"])
    output = node.run_and_read_output(["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"])
    masks = output.split()[1::2]
    valid_mask = sum(1 << (number - 1) for number in signal.valid_signals())
    assert [int(mask, 16) & valid_mask for mask in masks] == [0, 0]


def test_environment_appears_in_no_file_or_command_line(runner):
    wait_command = "echo $$ > pid; until [ -e go ]; do sleep 0.01; done"
    attempt_id = runner.start_attempt(
        "true", env={"KEY": "s3cret"}, exec_line=f": $KEY $dir; {wait_command}"
    )
    assert b"s3cret" not in Path(f"/proc/{runner.wait_for_pid_file('pid')}/cmdline").read_bytes()
    (runner.work_directory / "go").touch()
    runner.wait_for_attempt_end(attempt_id)
    files = [path for path in runner.work_directory.parent.rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cret" in path.read_bytes()]


def test_running_attempt_reports_its_phase(runner):
    runner.start_attempt("echo $$ > pid; sleep 100")
    progress = runner.connection.expect_message(AttemptProgress, phase="running")
    assert progress.trace.pid == runner.wait_for_pid_file("pid")
    assert wait_until(Path(progress.trace.temp_directory).stat).st_mode & 0o777 == 0o700


def test_report_escapes_control_characters(runner):
    result = runner.run_attempt(["true", "x\nExit code: 9\x1b"])
    lines = Path(result.trace.report_path).read_text().splitlines()
    assert lines[1] == r"Arguments: 'x\nExit code: 9\x1b'"
    assert len(lines) == 15


def test_unknown_path_variables_are_detected():
    names = variables.find_unknown_path_variables("$dir/${name}x/$nmae/${a:-b}/$nmae/5$")
    assert names == ["nmae", "a:-b"]


def test_double_dollar_is_an_escape_in_paths_but_not_in_use_file_content(runner):
    hooks = {"use_file": "$$file", "file_head": "kill $$"}
    result = runner.run_attempt(
        "cat '$file'", output_path_template="a$$b/$$$name$$$$.out", hooks=hooks
    )
    assert result.trace.output_path == f"{runner.work_directory}/a$b/$D1$$.out"
    assert Path(result.trace.output_path).read_text() == "kill $$\n"


def test_internal_error_is_in_the_log_when_its_attempt_ends(runner):
    result = runner.run_attempt("true", hooks={"pre_exec": 5})
    assert result.end_message.startswith("The runner failed with")
    log_path = runner.runner_directory / "log"
    assert "Traceback" in log_path.read_text()
    log_path.write_text("")  # the harness requires an empty log

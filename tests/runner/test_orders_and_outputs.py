"""Finding the program of a flow's order, and the values that a command returns."""

import os
import signal
from pathlib import Path

import pytest

from gridtui.runner.shared import framing
from gridtui.runner.shared.protocol import MAX_OUTPUT_VALUE_BYTES, CaptureSpec


def test_shell_order_is_searched_in_the_working_directory_then_on_path(runner):
    (runner.work_directory / "bin").mkdir()
    (runner.work_directory / "bin/A.sh").write_text('echo path "$@"')
    env = {"PATH": f"{runner.work_directory}/bin:{os.defpath}"}
    assert (
        runner.run_and_read_output(["A", "-k", "a b"], lookup_kind="sh", env=env) == "path -k a b\n"
    )
    (runner.work_directory / "A.sh").write_text('echo local "$@"')
    output = runner.run_and_read_output(
        ["A", "x"], lookup_kind="sh", env=env, exec_line="env $task"
    )
    assert output == "local x\n"
    assert "B or B.sh is not in" in runner.run_attempt(["B"], lookup_kind="sh").end_message


def test_jar_order_runs_with_java(runner):
    (runner.work_directory / "A.jar").touch()
    (runner.work_directory / "java").symlink_to("/bin/echo")
    output = runner.run_and_read_output(
        ["A", "exec"], lookup_kind="jar", env={"PATH": str(runner.work_directory)}
    )
    assert output == f"-jar {runner.work_directory}/A.jar exec\n"


def test_process_order_returns_its_dictionary_as_outputs(runner):
    (runner.work_directory / "steps.py").write_text(
        "def go(a):\n    print('hi')\n    return {'a': a, 'n': 3, 'big': 'x' * 99999}\n"
    )
    result = runner.run_attempt(
        ["steps", "go", "a", "é\n=\n"],
        lookup_kind="process",
        collects_outputs=True,
        returns_stdout=True,
    )
    assert result.outputs == {"a": "é\n=\n", "n": "3", "big": None, "_result": "hi"}
    assert runner.run_attempt(["os", "getcwd"], lookup_kind="process").exit_status == 0
    assert "No module named 'absent'" in runner.run_and_read_output(
        ["absent", "go"], lookup_kind="process"
    )


def test_output_file_is_parsed_as_key_value_lines(runner):
    lines = [
        "\ufeffa=0\r",
        "b=x=y ",
        "",
        "no separator",
        "c=1",
        "c=2",
        "edge=" + "x" * MAX_OUTPUT_VALUE_BYTES,
    ]
    lines += ["over=" + "x" * (MAX_OUTPUT_VALUE_BYTES + 1), "huge=" + "x=" * 1_000_000, "last="]
    result = runner.run_attempt(
        'cat > "$GRIDTUI_OUTPUT"', collects_outputs=True, stdin="\n".join(lines)
    )
    expected = {"a": "0", "b": "x=y ", "c": "2", "edge": "x" * MAX_OUTPUT_VALUE_BYTES, "last": ""}
    assert result.outputs == {**expected, "over": None, "huge": None}
    assert not list(runner.runner_directory.glob("1.*"))


def test_total_output_size_is_limited_to_fit_a_frame(runner):
    lines = "".join(f"{n}=" + "\1" * 60_000 + "\n" for n in range(60))
    outputs = runner.run_attempt(
        'cat > "$GRIDTUI_OUTPUT"', collects_outputs=True, stdin=lines
    ).outputs
    assert (len(outputs["0"]), outputs["59"]) == (60_000, None)


@pytest.mark.parametrize(
    ("size", "is_returned"), [(MAX_OUTPUT_VALUE_BYTES, True), (MAX_OUTPUT_VALUE_BYTES + 1, False)]
)
def test_result_value_is_stdout_without_the_final_newline(runner, size, is_returned):
    result = runner.run_attempt("echo err >&2; cat", returns_stdout=True, stdin="x" * size + "\n")
    assert result.outputs == {"_result": "x" * size if is_returned else None}
    assert Path(result.trace.output_path).read_text() == "err\n" + "x" * size + "\n"


def test_stdin_may_exceed_the_frame_limit(runner):
    size = framing.MAX_FRAME_BYTES + 1
    assert int(runner.run_and_read_output(["wc", "-c"], stdin="x" * size)) == size


@pytest.mark.parametrize("echoes_to_output", [False, True])
def test_captured_stdout_is_written_to_a_private_file(runner, echoes_to_output):
    path = runner.work_directory / "captured"
    capture = CaptureSpec(str(path), max_bytes=4, max_lines=2, echoes_to_output=echoes_to_output)
    output = runner.run_and_read_output("echo err >&2; echo a; echo b", capture=capture)
    assert output == ("err\na\nb\n" if echoes_to_output else "err\n")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("a\nb\n", 0o600)


@pytest.mark.parametrize(
    ("command", "limit"),
    [("printf 12345678901", "10 bytes"), ("printf 'a\nb\nc'", "2 lines"), ("yes", "10 bytes")],
)
def test_exceeding_a_capture_limit_ends_the_attempt(runner, command, limit):
    path = runner.work_directory / "captured"
    capture = CaptureSpec(str(path), max_bytes=10, max_lines=2, echoes_to_output=False)
    result = runner.run_attempt(command, capture=capture)
    assert result.end_reason == "overflowed"
    assert limit in result.end_message


def test_background_process_does_not_delay_a_captured_attempt(runner):
    path = runner.work_directory / "captured"
    capture = CaptureSpec(str(path), max_bytes=100, max_lines=100, echoes_to_output=False)
    result = runner.run_attempt("sleep 100 & echo $! > pid", capture=capture, keep_background=True)
    assert result.exit_status == 0
    os.kill(runner.wait_for_pid_file("pid"), signal.SIGKILL)

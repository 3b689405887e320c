"""A command behaves under `gridtui run` as it does when typed, on every kind of queue."""

import gzip
import os
import random
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.support.batch_schedulers import BatchCliEnvironment, RealScheduler
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.ssh_server import SshServer

# Larger than every window, pipe and chunk that it passes through.
LARGE_DATA = random.Random(15).randbytes(20 * 2**20 + 1)
SUMMARY_PATTERN = re.compile(rb"(?m)^Job \d+ \(.*\n(?:(?:  |To see |To try ).*\n)*\Z")
DELAY_NOTICE_PATTERN = re.compile(rb"(?m)^\d+ is queued.*\n")

PROCESS_STATE_PATHS = ["/proc/self/environ", "/proc/self/limits"]
UNUSUAL_VARIABLES = {
    "LANG": "C",
    "EMPTY": "",
    "TEXT": 'it\'s $HOME `id` \\ "é"\n\udcff=',
    "dotted.name": "1",
    "BASH_FUNC_greet%%": "() {  echo hello\n}",
}
# These describe one shell or one connection.
SESSION_PATTERN = re.compile(r"_|SHLVL|OLDPWD|SSH_(CLIENT|CONNECTION)")
# These are set by gridtui or by Slurm.
ADDED_PATTERN = re.compile(
    r"GRIDTUI_.*|TEMP_DIR|PYTHONUNBUFFERED|(SLURMD?|SRUN)_.*|ENVIRONMENT|HOSTNAME"
)

# Each is a bash script, in which `$run` is empty or the gridtui command up to its `--`.
SCRIPTS = {
    "both-streams": "$run sh -c 'echo out; echo err >&2; printf end; exit 7'",
    "archive": "$run sh -c 'echo note >&2; gzip -nc small' > out.gz; gzip -dc out.gz",
    "shared-destination": "$run sh -c 'echo 1; echo 2 >&2; echo 3; echo 4 >&2' > both 2>&1;"
    " grep -x . both",
    "reopened-stdout": "$run sh -c 'echo note >&2; dd if=small of=/dev/stdout status=none'",
    "arguments": r"""$run printf '[%s]' '' 'a b' '$HOME' '*' $'\xff\n' --""",
    "directory": "mkdir -p 'a b' && cd 'a b' && $run sh -c 'pwd; pwd -P; umask'",
    "signal": "$run sh -c 'kill -TERM $$' 2>/dev/null & wait $!; echo $?",
    "piped-input": r"printf 'a\nb\n' | $run wc -l",
    "reopened-stdin": r"printf 'a\nb\n' | $run sh -c 'sleep 0.5; wc -l /dev/stdin'",
    "late-input": "(sleep 1; echo a; sleep 0.2; echo b) | $run cat",
    "empty-input": "sleep 0.5 | $run wc -c",
    "closed-input": "$run echo ran <&-",
    "large-pipe": "cat large | $run cat | cksum",
    "large-file": "$run cksum < large",
    "loop-over-file": 'while read x; do $run echo "[$x]"; done < list',
    "loop-over-pipe": 'cat list | while read x; do $run echo "[$x]"; done',
    "partly-read-file": "{ $run sh -c 'read x; echo \"[$x]\"'; cat; } < list",
    "partly-read-pipe": "cat list | { $run sh -c 'read x; echo \"[$x]\"'; cat; }",
    "endless-input": "yes | $run head -n 2",
    "closed-pipe": "$run sh -c 'while echo y; do sleep 0.05; done' | head -n 1;"
    " echo ${PIPESTATUS[0]}",
}


class Outcome(NamedTuple):
    """What a script printed, and its exit status."""

    stdout: bytes
    stderr: bytes
    exit_status: int


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("local", marks=pytest.mark.xdist_group("differential")),
        pytest.param("ssh", marks=pytest.mark.xdist_group("differential")),
        pytest.param("slurm", marks=pytest.mark.xdist_group("slurm")),
    ],
)
def shared_queue_env(request, tmp_path_factory):
    """Provide an engine for each kind of default queue, started with other limits and variables."""
    tmp_path = tmp_path_factory.mktemp(request.param)
    with ExitStack() as stack:
        if request.param == "slurm":
            scheduler = stack.enter_context(RealScheduler("slurm"))
            cli_env = stack.enter_context(BatchCliEnvironment(tmp_path, scheduler))
        elif request.param == "ssh":
            sshd = stack.enter_context(SshServer(tmp_path / "sshd"))
            cli_env = stack.enter_context(CliEnvironment(tmp_path, sshd))
            cli_env.write_config(
                defaults={"queue": "remote"},
                queues={"remote": {"nodes": ["n1"]}},
                # A wrapper of python3, such as pyenv's, would add variables.
                nodes={"n1": {"slots": 32, "python": sys.executable}},
            )
        else:
            cli_env = stack.enter_context(CliEnvironment(tmp_path))
            cli_env.write_config(nodes={"local": {"slots": 32}})
        prefix = ["bash", "-c", 'ulimit -S -s 4096 -v 8000000; exec "$@"', "bash"]
        cli_env.run_cli(
            "engine", "start", env={"LC_TIME": "C", "STALE": "1"}, command_prefix=prefix
        )
        yield cli_env


@pytest.fixture
def queue_env(shared_queue_env, tmp_path):
    shared_queue_env.change_work_directory(tmp_path / "work")
    return shared_queue_env


def run_scripts(cli_env, scripts, run_prefix) -> dict[str, Outcome]:
    """Run `scripts` concurrently with `$run` set to `run_prefix`, and return their outcomes."""
    processes = {
        name: subprocess.Popen(
            ["bash", "-c", script],
            cwd=cli_env.work_directory,
            env=cli_env.env | {"run": run_prefix},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for name, script in scripts.items()
    }
    outcomes = {}
    try:
        for name, process in processes.items():
            stdout, stderr = process.communicate(timeout=240)
            outcomes[name] = Outcome(stdout, stderr, process.returncode)
    finally:
        for process in processes.values():
            process.kill()
    return outcomes


def remove_own_messages(outcome: Outcome) -> Outcome:
    """Return `outcome` without gridtui's closing summaries and its notices of a delay."""
    stderr = DELAY_NOTICE_PATTERN.sub(b"", outcome.stderr)
    while (shorter := SUMMARY_PATTERN.sub(b"", stderr)) != stderr:
        stderr = shorter
    return outcome._replace(stderr=stderr)


def compare_scripts(cli_env, scripts):
    """Assert that each of `scripts` has the same outcome with and without gridtui."""
    expected = run_scripts(cli_env, scripts, "")
    actual = run_scripts(cli_env, scripts, shlex.join([GRIDTUI_EXECUTABLE, "run", "--"]))
    assert {name: remove_own_messages(outcome) for name, outcome in actual.items()} == expected
    return expected


@pytest.mark.timeout(600)
def test_streams_status_and_directory_equal_those_of_typed_command(queue_env):
    small_data = bytes(range(256)) * 8
    queue_env.write_file("small", small_data)
    queue_env.write_file("large", LARGE_DATA)
    queue_env.write_file("list", "one\ntwo\n")
    outcomes = compare_scripts(queue_env, SCRIPTS)
    assert outcomes["archive"] == (small_data, b"note\n", 0)
    assert outcomes["piped-input"].stdout == b"2\n"
    assert outcomes["closed-pipe"].stdout == b"y\n141\n"
    archive = (queue_env.work_directory / "out.gz").read_bytes()
    assert gzip.decompress(archive) == small_data
    output_paths = list(queue_env.work_directory.glob("gridtui-*/*.out"))
    assert archive + b"note\n" in [path.read_bytes() for path in output_paths]
    all_paths = queue_env.work_directory.glob("gridtui-*/*")
    assert {path.suffix for path in all_paths} == {".out", ".rep"}


def test_environment_and_limits_equal_those_of_typed_or_ssh_command(queue_env):
    def read_process_state(*run_prefix):
        """Return the variables and the soft limits of a command that starts with `run_prefix`."""
        script = 'ulimit -S -s 12345 -n 345 -c 7 -t 4567; exec "$@"'
        env = {**queue_env.env, **UNUSUAL_VARIABLES}
        env.pop("LC_ALL", None)
        command = ["bash", "-c", script, "bash", *run_prefix, "cat", *PROCESS_STATE_PATHS]
        options = {"cwd": queue_env.work_directory, "env": env, "stdin": subprocess.DEVNULL}
        variables, _, limits = subprocess.check_output(command, **options).rpartition(b"\0")
        entries = (os.fsdecode(entry).partition("=") for entry in variables.split(b"\0"))
        soft_limits = {line[:26]: line[26:].split()[0] for line in limits.splitlines()}
        return {n: v for n, _, v in entries if not SESSION_PATTERN.fullmatch(n)}, soft_limits

    sshd = queue_env.sshd
    change_directory = ["cd", queue_env.work_directory, "&&"]
    direct_prefix = ["ssh", "-F", sshd.ssh_config_path, "n1", *change_directory] if sshd else []
    expected_variables, expected_limits = read_process_state(*direct_prefix)
    variables, limits = read_process_state(GRIDTUI_EXECUTABLE, "run", "--")
    assert limits == expected_limits
    assert {name: variables.get(name) for name in expected_variables} == expected_variables
    added_names = variables.keys() - expected_variables.keys()
    assert [name for name in added_names if not ADDED_PATTERN.fullmatch(name)] == []


def test_stdin_and_err_settings_apply_to_every_attempt(queue_env):
    stdin_directory = queue_env.state_directory.stdin_path
    earlier_paths = set(stdin_directory.glob("*"))
    input_path = queue_env.write_file("input", LARGE_DATA)
    expected_sum = subprocess.check_output(["cksum"], input=LARGE_DATA).decode()
    script = "cksum; echo note >&2; mkdir $GRIDTUI_ID.failed 2>&- && exit 1; true"
    options = ["--retries", 1, "--retry-delay", 0, "--err", "$out.err", "--", "sh", "-c", script]
    with input_path.open("rb") as file:
        piped_id = queue_env.submit_detached("run", "--stdin", "-", *options, stdin=file)
    named_id = queue_env.submit_detached("run", "--stdin", "input", *options)
    input_path.write_text("changed after the submit")
    queue_env.run_cli("wait", piped_id, named_id)
    for job_id, attempt in ((piped_id, 1), (piped_id, 2), (named_id, 2)):
        result = queue_env.run_cli("logs", "--attempt", attempt, job_id)
        assert (result.stdout, result.stderr) == (expected_sum, "note\n")
    assert queue_env.run_cli("logs", "--stderr", named_id).stdout == "note\n"
    assert queue_env.run_cli("logs", "--stdout", named_id).stdout == expected_sum
    assert queue_env.read_lines(f"gridtui-{named_id}/sh.out.err") == ["note"]

    queue_env.run_cli("forget", piped_id)
    assert len(set(stdin_directory.iterdir()) - earlier_paths) == 1
    queue_env.run_cli("forget", named_id)
    assert set(stdin_directory.iterdir()) <= earlier_paths


def test_streams_stay_apart_when_files_are_transferred(queue_env):
    script = queue_env.write_script("work", "tr a-z A-Z | tee result; echo note >&2")
    arguments = ["--send", script, "--fetch", "result", "--", script]
    result = queue_env.run_cli("run", *arguments, input="abc\n")
    assert (result.stdout, result.stderr.splitlines().count("note")) == ("ABC\n", 1)
    output_name = f"gridtui-{queue_env.get_latest_job_id()}/work.out"
    assert queue_env.read_lines(output_name) == ["ABC", "note"]

    result = queue_env.run_cli("run", "--err", "$out.err", *arguments, input="def\n")
    assert (result.stdout, result.stderr.splitlines().count("note")) == ("DEF\n", 1)
    output_name = f"gridtui-{queue_env.get_latest_job_id()}/work.out"
    assert queue_env.read_lines(output_name) == ["DEF"]
    assert queue_env.read_lines(f"{output_name}.err") == ["note"]

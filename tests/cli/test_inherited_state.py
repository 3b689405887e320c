"""A subjob starts in the state of a typed command: directory, variables, limits and signals."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.cli_environment import CliEnvironment
from tests.support.polling import wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.ssh_server import SshServer

PRINT_PROCESS_STATE = (
    "cat /proc/self/limits; nice; umask; grep Cpus_allowed_list /proc/self/status; ls /proc/self/fd"
)
# Without these capabilities, root cannot raise a hard limit or its priority either.
UNPRIVILEGED_PREFIX = (
    ["setpriv", "--bounding-set=-sys_nice,-sys_resource"] if os.getuid() == 0 else []
)


def build_shell_prefix(script):
    """Return a command prefix that runs `script` in bash, and then executes the command."""
    return ["bash", "-c", f'{script} "$@"', "bash"]


@pytest.fixture
def linked_env(tmp_path):
    """Provide a user in `link/project`. On the SSH nodes, `link` has another target."""
    for name in "here/disk/project", "here/disk/sibling", "there/mount/project":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "here/link").symlink_to("disk")
    (tmp_path / "there/link").symlink_to("mount")
    mounts = {str(tmp_path / "here"): tmp_path / "there"}
    with (
        SshServer(tmp_path / "sshd", bind_mounts=mounts) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        cli_env.work_directory = tmp_path / "here/link/project"
        cli_env.env["PWD"] = str(cli_env.work_directory)
        yield cli_env


def test_directory_behind_link_with_another_target_on_node(linked_env, tmp_path):
    cli_env, directory = linked_env, linked_env.work_directory
    assert cli_env.run_cli("run", "--nodes", "n1", "--", "sh", "-c", "pwd; pwd -P").stdout == (
        f"{directory}\n{tmp_path}/here/mount/project\n"
    )
    cli_env.write_file("job.toml", 'kind = "task"\nnodes = ["n1"]\ncommand = "pwd"\n')
    assert cli_env.run_cli("submit", "job.toml").stdout == f"{directory}\n"
    cli_env.run_cli("nodes", "check", "n1")
    cli_env.write_file("a.txt", "")
    node_directory = tmp_path / "there/mount/project"
    (node_directory / "a.txt").write_text("on the node")
    (node_directory / "copies").mkdir()
    cli_env.run_cli("each", "a.txt", "--nodes", "n1", "--dir", "copies", "--", "cp", "{}", ".")
    assert (node_directory / "copies/a.txt").read_text() == "on the node"


def test_resolved_directory_is_used_if_node_lacks_the_link(linked_env, tmp_path):
    (tmp_path / "there/link").unlink()
    (tmp_path / "there/mount").rename(tmp_path / "there/disk")
    output = linked_env.run_cli("run", "--nodes", "n1", "--", "printenv", "PWD").stdout
    assert output == f"{tmp_path}/here/disk/project\n"
    linked_env.run_cli("nodes", "check", "n1")


def test_parent_of_linked_directory_and_stale_pwd(cli_env, tmp_path):
    (tmp_path / "disk/project").mkdir(parents=True)
    (tmp_path / "disk/data").mkdir()
    cli_env.work_directory = tmp_path / "link"
    cli_env.work_directory.symlink_to("disk/project")
    cli_env.write_file("job.toml", 'kind = "task"\ndir = "../data"\ncommand = "pwd"\n')
    linked = {"PWD": str(cli_env.work_directory)}
    for arguments in ["submit", "job.toml"], ["run", "--dir", "../data", "--", "pwd"]:
        assert cli_env.run_cli(*arguments, env=linked).stdout == f"{tmp_path}/disk/data\n"
    output = cli_env.run_cli("run", "--", "printenv", "PWD", env={"PWD": str(tmp_path)}).stdout
    assert output == f"{tmp_path}/disk/project\n"


def test_local_subjob_hook_and_notify_get_the_submitters_process_state(cli_env):
    cpu_ids = sorted(os.sched_getaffinity(0))
    engine_prefix = build_shell_prefix(
        f"ulimit -S -v 8000000 -s 4096 -n 200; umask 077; trap '' USR1; exec 7</dev/null; "
        f"exec taskset -c {cpu_ids[0]}"
    )
    command = "--", "grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"
    masks = cli_env.run_cli("run", *command, command_prefix=engine_prefix).stdout.split()[1::2]
    # The C library reserves the signals from 32 on, and may ignore some.
    assert [int(mask, 16) % 2**31 for mask in masks] == [0, 0]
    assert cli_env.client.list_nodes()[0].slot_count >= len(cpu_ids)
    limited_prefix = build_shell_prefix(
        f"ulimit -s 16384 -n 300; ulimit -S -t 500 -f 9000; umask 027; "
        f"exec nice -n 3 taskset -c {cpu_ids[-1]}"
    )
    for prefix in limited_prefix, []:
        typed = subprocess.check_output([*prefix, "sh", "-c", PRINT_PROCESS_STATE], text=True)
        notified_path = cli_env.work_directory / "notified"
        notified_path.unlink(missing_ok=True)
        options = [
            f"--pre-exec=({PRINT_PROCESS_STATE}) | cat >hook",
            "--notify=(cat /proc/self/limits; nice) >partial; mv partial notified",
        ]
        result = cli_env.run_cli(
            "run", *options, "--", "sh", "-c", PRINT_PROCESS_STATE, command_prefix=prefix
        )
        assert result.stdout == typed
        assert cli_env.read_lines("hook") == typed.splitlines()
        wait_until(notified_path.exists)
        assert typed.startswith(notified_path.read_text())


def test_limits_on_cpu_time_and_file_size_stop_only_the_subjob(cli_env):
    cli_env.run_cli("engine", "start")
    cli_env.write_file("large", bytes(300_000))
    script = "wc -c <large; head -c 300000 large >copy; wc -c <copy; ulimit -t"
    prefix = build_shell_prefix("ulimit -f 100 -t 77; exec")
    result = cli_env.run_cli("run", "--send=large", "--", "sh", "-c", script, command_prefix=prefix)
    assert [line for line in result.stdout.splitlines() if line.isdigit()] == [
        "300000",
        "102400",
        "77",
    ]


def test_limit_that_cannot_be_raised_is_reported_with_a_remedy_that_works(ssh_env):
    cli_env = ssh_env
    cli_env.command_prefix = UNPRIVILEGED_PREFIX
    prefix = build_shell_prefix("ulimit -v 8000000; exec nice -n 1")
    cli_env.run_cli("engine", "start", command_prefix=prefix)
    command = "--", "sh", "-c", "ulimit -v; nice"
    result = cli_env.run_cli("run", *command)
    assert result.stdout == f"8000000\n{os.nice(0) + 1}\n"
    assert result.stderr.count("ulimit -v 8000000, not unlimited; niceness") == 1
    assert '"gridtui engine stop"' in result.stderr
    assert "ulimit" not in cli_env.run_cli("run", "--nodes", "n1", "--", "true").stderr
    cli_env.run_cli("engine", "stop")
    wait_until(lambda: not cli_env.list_process_ids())
    assert cli_env.run_cli("run", *command).stdout == f"unlimited\n{os.nice(0)}\n"


def test_c_locale_is_passed_on_unchanged(tmp_path):
    with (
        SshServer(tmp_path / "sshd", options=["AcceptEnv LANG LC_*"]) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        with sshd.ssh_config_path.open("a") as ssh_config:
            ssh_config.write("SendEnv LANG LC_*\n")
        cli_env.env.pop("LC_ALL", None)
        cli_env.env["LANG"] = "C"
        command = "--", "sh", "-c", 'echo "${LC_CTYPE-unset}"; printf é | wc -m'
        for location in [], ["--nodes", "n1"]:
            assert cli_env.run_cli("run", *location, *command).stdout == "unset\n2\n"
        output = cli_env.run_cli("run", *command, env={"LC_CTYPE": "POSIX"}).stdout
        assert output == "POSIX\n2\n"
        # The connection was opened for another submitter, whose locale must not apply.
        command = "--nodes", "n1", "--", "printenv", "LANG", "LC_TIME"
        output = cli_env.run_cli("run", *command, env={"LANG": "C.utf8", "LC_TIME": "C"}).stdout
        assert output == "C.utf8\nC\n"


def test_output_is_in_the_locales_encoding(cli_env, tmp_path):
    command = ["localedef", "-f", "ISO-8859-1", "-i", "de_DE", tmp_path / "de_DE.ISO-8859-1"]
    require_prerequisite(subprocess.run(command).returncode == 0, "locales (Debian: locales)")
    env = {"LOCPATH": str(tmp_path), "LC_ALL": "de_DE.ISO-8859-1"}
    cli_env.write_file("a.flow", "größe > b, c")
    tree = cli_env.run_cli("flow", "--tree", "a.flow", env=env, encoding="latin-1").stdout
    assert "größe" in tree
    assert tree.replace("größe", "").isascii()
    cli_env.write_file("job.toml", 'kind = "task"\ncommand = "true"\n"größe" = 1\n')
    options = {"env": env, "encoding": "latin-1", "expected_exit_code": 2}
    assert "größe" in cli_env.run_cli("submit", "job.toml", **options).stderr


def test_temporary_directory_is_under_the_subjobs_tmpdir(ssh_env, tmp_path):
    cli_env, scratch = ssh_env, tmp_path / "scratch"
    scratch.mkdir()

    def get_temp_parent(*options, **env):
        output = cli_env.run_cli("run", *options, "--", "printenv", "TEMP_DIR", env=env).stdout
        return os.path.dirname(output)

    assert get_temp_parent() == cli_env.env["TMPDIR"]
    assert get_temp_parent(TMPDIR=f"{scratch}/") == str(scratch)
    assert get_temp_parent(TMPDIR=f"{scratch}/absent") == "/tmp"
    assert get_temp_parent("--nodes=n1", TMPDIR=str(scratch)) == f"{cli_env.sshd.directory}/temp"
    assert get_temp_parent("--nodes=n1", f"--env=TMPDIR={scratch}") == str(scratch)
    node_home = cli_env.sshd.home_directory
    assert get_temp_parent("--nodes=n1", "--temp=$HOME/work/$id") == f"{node_home}/work"
    assert get_temp_parent("--nodes=n1", "--temp=${HOME}") == str(node_home)
    result = cli_env.run_cli("run", "--temp=/$NO_SUCH/x", "--", "true", expected_exit_code=None)
    assert "$NO_SUCH is not set on local" in result.stderr
    result = cli_env.run_cli("run", "--env=TMPDIR=/proc", "--", "true", expected_exit_code=None)
    assert "/proc/gridtui-" in result.stderr
    assert "drained" not in cli_env.run_cli("nodes").stdout


def test_exported_function_of_login_shell_reaches_the_subjob(ssh_env):
    bashrc = "cd; module() { echo loaded $2; }; export -f module\n"
    (ssh_env.sshd.home_directory / ".bashrc").write_text(bashrc)
    result = ssh_env.run_cli("run", "--nodes", "n1", "--", "bash", "-c", "module load x")
    assert result.stdout == "loaded x\n"


def test_peak_memory_is_the_commands_own_and_explains_sigkill(cli_env):
    job_id = cli_env.submit_detached("run", "--", "/bin/true")
    cli_env.run_cli("wait", job_id)
    assert re.search(
        r"Peak memory: (|[1-4]?\d{1,3} KiB)\n", cli_env.run_cli("report", job_id).stdout
    )
    program = cli_env.write_file("grow.py", "import os; b = b'x' * 2**26; os.kill(os.getpid(), 9)")
    for command, cause in (
        ([sys.executable, program], "killed by signal 9 (Killed)"),
        (["sh", "-c", f"{sys.executable} {program}; exit"], "exit status 137, which means SIGKILL"),
    ):
        stderr = cli_env.run_cli("run", "--", *command, expected_exit_code=None).stderr
        reason = f"{cause}, usually for lack of memory; peak memory was "
        assert 64 < float(stderr.partition(reason)[2].partition("M")[0]) < 128

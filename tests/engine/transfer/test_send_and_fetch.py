"""File transfer for jobs on nodes that cannot access the submitter's files."""

import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.polling import wait_until
from tests.support.python36 import find_python36
from tests.support.sample_configs import SAMPLE_CONFIGS_DIRECTORY
from tests.support.ssh_server import SshServer
from tests.support.tmpfs_mounts import TmpfsMounts

UNUSUAL_NAMES = [
    "a b",
    "line\nbreak",
    "-n",
    "売上",
    os.fsdecode(b"\xff\xfe"),
    "$(touch x);'q",
    "[x]*",
]
LARGE_FILE_BYTES = 48 * 2**20
# A connection that opens while ~/hold-DIRECTION exists forwards only 8 MiB in that direction.
_STALL_SCRIPT = """\
forward_prefix() { stdbuf -o0 head -c 8M; cat >/dev/null; }
[ ! -e ~/hold-send ] || exec < <(forward_prefix)
[ ! -e ~/hold-fetch ] || exec > >(forward_prefix)
"""


@pytest.fixture
def remote(tmp_path):
    """Provide an environment whose working directory appears empty on the nodes."""
    for name in ("work", "scratch"):
        (tmp_path / name).mkdir()
    with (
        SshServer(tmp_path / "sshd", hidden_directories=[tmp_path / "work"]) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        (sshd.home_directory / ".bashrc").write_text(f"cd; export TMPDIR={tmp_path}/scratch\n")
        cli_env.write_config(nodes={"n1": {"slots": 2}, "n2": {"slots": 2}})
        yield cli_env


def list_files_on_nodes(cli_env):
    runners_directory = cli_env.sshd.home_directory / ".local/state/gridtui-runner"
    return [
        *(cli_env.root_directory / "scratch").iterdir(),
        *runners_directory.glob("*/sent/*"),
        *runners_directory.glob("*/*.out"),
    ]


def read_file_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def get_total_size(directory, pattern):
    try:
        return sum(path.stat().st_size for path in directory.glob(pattern))
    except FileNotFoundError:
        return 0


def stall_transfers(cli_env, *directions):
    """Make transfers in `directions` stall after 8 MiB, so that a test always sees them partial."""
    with (cli_env.sshd.home_directory / ".bashrc").open("a") as bashrc:
        bashrc.write(_STALL_SCRIPT)
    for direction in directions:
        (cli_env.sshd.home_directory / f"hold-{direction}").touch()


def suspend_partial_transfer(cli_env, direction, directory, pattern):
    """Suspend the connection once part of a large file has arrived. The next one does not stall."""
    wait_until(lambda: get_total_size(directory, pattern) > 2**21, "some of the file to arrive")
    assert cli_env.client.get_job("1").job.ended_at is None
    cli_env.sshd.suspend_sessions()
    assert get_total_size(directory, pattern) < LARGE_FILE_BYTES
    (cli_env.sshd.home_directory / f"hold-{direction}").unlink()


@pytest.mark.parametrize(("subjob_count", "expected_cache_count"), [(1, 0), (6, 1)])
def test_each_subjob_has_its_own_copy_and_only_several_need_a_cache(
    remote, subjob_count, expected_cache_count
):
    remote.write_config(nodes={"n1": {"slots": 6}})
    remote.write_file("data", "x" * 10**6 + "\n")
    script = "echo y >> data; wc -c < data; find ~/.local/state -path '*/sent/*' -name data | wc -l"
    options = ("--nodes", "n1", "--print", "--send", "data", "--param", f"n=1..{subjob_count}")
    result = remote.run_cli("sweep", *options, "--", "sh", "-c", script)
    assert result.stdout == f"1000003\n{expected_cache_count}\n" * subjob_count


def test_files_with_unusual_names_are_sent_processed_and_fetched(remote):
    remote.write_config(
        nodes={"n1": {"slots": 2}, "n2": {"slots": 2, "python": str(find_python36())}}
    )
    for name in UNUSUAL_NAMES:
        remote.write_file(name, os.fsencode(name))
    script_path = remote.write_script(
        "work.sh", 'cat "$1" > "$1.json"; echo "did it"; echo modified | tee -a "$1" $0; exit'
    )
    options = ("--nodes", "n1,n2", "--send", "work.sh", "--fetch", "*.json")
    remote.run_cli("each", *options, *UNUSUAL_NAMES, "--", script_path, "{}")
    results = remote.work_directory / "gridtui-1"
    for name in UNUSUAL_NAMES:
        assert read_file_tree(results / name) == {f"{name}.json": os.fsencode(name)}
        assert (remote.work_directory / name).read_bytes() == os.fsencode(name)
    assert len(list(results.iterdir())) == 3 * len(UNUSUAL_NAMES)
    wait_until(lambda: not list_files_on_nodes(remote), "the nodes to be cleared")
    remote.sshd.stop()
    subjob = remote.run_cli_json("status", "1.a b")["subjobs"][0]
    assert (subjob["out"], subjob["rep"]) == (f"{results}/a b.out", f"{results}/a b.rep")
    assert remote.run_cli("logs", "1.a b").stdout == "did it\nmodified\n"
    assert Path(subjob["rep"]).read_text() == remote.run_cli("report", "1.a b").stdout
    assert not list((remote.state_directory.path / "freight").iterdir())


def test_outside_paths_and_equal_base_names_get_separate_result_directories(remote):
    for path in ("work/p/x", "work/q/x", "x", "y"):
        (remote.root_directory / path).parent.mkdir(exist_ok=True)
        (remote.root_directory / path).write_text(path)
    path_list = f"p/x\r\nq/x\r\n../x\r\n./p/x\r\n{remote.root_directory}/y\r\n"
    options = ("--nodes", "n1", "--fetch", "copy", "--from", "-")
    result = remote.run_cli("each", *options, "--", "sh", "-c", "cp {} copy", input=path_list)
    assert "The list has 1 duplicate path" in result.stderr
    copies = {p.parent.name: p.read_text() for p in remote.work_directory.glob("gridtui-1/*/copy")}
    assert copies == {"p%2Fx": "work/p/x", "q%2Fx": "work/q/x", "..%2Fx": "x", "y": "y"}


def test_directory_is_transferred_with_modes_and_without_earlier_results(remote):
    (remote.work_directory / "data/empty").mkdir(parents=True)
    for number in range(1500):
        remote.write_file(f"data/{number}", str(number))
    (remote.work_directory / "data/7").chmod(0o440)
    (remote.work_directory / "data/loop").symlink_to("..")
    (remote.work_directory / "gridtui-9").mkdir()
    result = remote.run_cli(
        "run", "--nodes", "n1", "--send", ".", "--fetch", "data", "--fetch", "*.no", "ls"
    )
    assert result.stdout == "data\n"
    assert 'fetch "*.no" matched nothing' in result.stderr
    (remote.work_directory / "data/loop").unlink()
    fetched_directory = remote.work_directory / "gridtui-1/ls/data"
    assert read_file_tree(fetched_directory) == read_file_tree(remote.work_directory / "data")
    assert (fetched_directory / "empty").is_dir()
    assert (fetched_directory / "7").stat().st_mode & 0o777 == 0o440


def test_nothing_is_transferred_without_send_or_fetch_and_the_error_has_a_hint(remote):
    remote.write_file("a", "")
    assert (
        "--send"
        in remote.run_cli("each", "--nodes", "n1", "a", "--", "./gone", expected_exit_code=1).stderr
    )
    (remote.work_directory / "sub").mkdir()
    result = remote.run_cli(
        "run", "--nodes", "n1", "true", cwd=remote.work_directory / "sub", expected_exit_code=1
    )
    assert "--send" in result.stderr and "--dir" in result.stderr


def test_edited_input_applies_only_to_a_rerun_and_no_result_is_overwritten(cli_env):
    script_path = cli_env.write_script(
        "work.sh",
        f"until [ -e {cli_env.work_directory}/go ]; do sleep .02; done; echo 1 > r; false",
    )
    for name in "abc":
        cli_env.write_file(name, "")
    job_id = cli_env.submit_detached(
        "each", "--max-running=1", "--send", script_path, "--fetch=r", *"abc", "--", script_path
    )
    cli_env.write_script("work.sh", "echo 2 > r")
    (cli_env.work_directory / "c").unlink()
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id, expected_exit_code=1)
    assert (
        f"{cli_env.work_directory}/c: No such file" in cli_env.get_subjob_rows(job_id)["c"].reason
    )
    cli_env.write_file("c", "")
    cli_env.run_cli("rerun", job_id)
    contents = {
        p.parent.name: p.read_text().strip() for p in cli_env.work_directory.glob("gridtui-1/*/r")
    }
    assert contents == {"a": "1", "b": "1", "a.1": "2", "b.1": "2", "c": "2"}


@pytest.mark.parametrize("arguments", [("--send", "gone", "a"), ("a", "gone"), ("--from", "gone")])
def test_missing_input_is_rejected_with_its_path(cli_env, arguments):
    cli_env.write_file("a", "")
    assert (
        f"{cli_env.work_directory}/gone"
        in cli_env.run_cli("each", *arguments, "--", "true", expected_exit_code=2).stderr
    )


def test_trailing_space_in_a_path_is_reported(cli_env):
    cli_env.write_file("a", "")
    result = cli_env.run_cli("each", "a ", "--", "true", expected_exit_code=2)
    assert "ends with a space" in result.stderr


def test_job_file_paths_are_relative_to_its_directory(cli_env):
    sample = SAMPLE_CONFIGS_DIRECTORY / "each"
    shutil.copytree(sample, cli_env.work_directory / "each")
    cli_env.run_cli("submit", "each/words.toml")
    counts = cli_env.work_directory / "each/gridtui-1/tides.txt/tides.counts"
    assert counts.read_text().split()[:2] == ["4", "the"]


def test_grid_and_flow_send_files_that_an_earlier_step_created(remote):
    remote.write_file("parts", "old")
    pre = "echo new > parts; echo FORMATID=0101; echo D1,n1"
    remote.run_cli("grid", "--pre", pre, "--send", "parts", "--fetch", "parts", "--", "true")
    assert (remote.work_directory / "gridtui-1/D1/parts").read_text() == "new\n"
    remote.write_script("a.sh", "echo $0 > result")
    orders = '{"A": {"class": "a", "node": "n1", "send": ["a.sh"], "fetch": ["result"]}}'
    remote.run_cli("flow", "A", "--orders", orders)
    assert (remote.work_directory / "gridtui-2/A/result").read_text().endswith("/a.sh\n")


def test_rerun_accepts_additional_files_to_send(remote):
    script_path = remote.write_script("work.sh", "echo done")
    assert (
        "--send" in remote.run_cli("run", "--nodes", "n1", script_path, expected_exit_code=1).stderr
    )
    assert remote.run_cli("rerun", "--send", script_path, "1").stdout == "done\n"


@pytest.mark.parametrize("fault", ["connection", "engine", "runner"])
def test_interrupted_transfer_resumes_and_the_command_runs_once(remote, fault):
    def inject_fault():
        if fault == "engine":
            remote.kill_engine()
        if fault == "runner":
            os.kill(pid := remote.get_runner_pid("n1"), signal.SIGKILL)
            wait_until(lambda: not is_process_alive(pid))
        remote.sshd.kill_sessions()
        remote.run_cli("engine", "start")

    data = random.Random(1).randbytes(LARGE_FILE_BYTES)
    remote.write_file("big", data)
    stall_transfers(remote, *(["fetch"] if fault == "runner" else ["send", "fetch"]))
    script = f"echo ran >> {remote.root_directory}/ran; mv big back"
    remote.submit_detached(
        "each", "--nodes", "n1", "--fetch", "back", "big", "--", "sh", "-c", script
    )
    if fault != "runner":
        suspend_partial_transfer(remote, "send", remote.root_directory, "scratch/*/big")
        inject_fault()
    suspend_partial_transfer(
        remote, "fetch", remote.work_directory, "gridtui-1/.arriving*/files/back"
    )
    assert not (remote.work_directory / "gridtui-1/big").exists()
    inject_fault()
    remote.run_cli("wait", "1")
    assert (remote.work_directory / "gridtui-1/big/back").read_bytes() == data
    assert sorted(os.listdir(remote.work_directory / "gridtui-1")) == ["big", "big.out", "big.rep"]
    assert (remote.root_directory / "ran").read_text() == "ran\n"
    assert not list_files_on_nodes(remote)


@pytest.mark.parametrize("phase", ["sending", "fetching"])
def test_long_transfer_reports_progress_and_can_be_cancelled(remote, phase):
    os.truncate(remote.write_file("huge", ""), 2**36 if phase == "sending" else 0)
    options = ("--nodes", "n1", "--send", "huge", "--fetch", "huge")
    remote.submit_detached("run", *options, "--", "truncate", "-s", "64G", "huge")
    wait_until(
        lambda: f"{phase} huge: " in remote.client.get_job("1").job.transfer_progress, "progress"
    )
    assert remote.get_subjob_rows(1)["truncate"].reason.startswith(phase)
    remote.run_cli("cancel", "1")
    remote.run_cli("wait", "1", expected_exit_code=3)
    wait_until(
        lambda: not list(remote.work_directory.glob("gridtui-1/.arriving*")),
        "the partial file to be removed",
    )
    if phase == "sending":
        wait_until(lambda: not list_files_on_nodes(remote), "the node to be cleared")
    else:
        (kept_directory,) = (remote.root_directory / "scratch").iterdir()
        assert f"kept in {kept_directory} on n1" in remote.get_subjob_rows(1)["truncate"].reason


def test_fetch_waits_for_disk_space_and_oversized_input_is_reported(tmp_path):
    small_disk = tmp_path / "small"
    with (
        TmpfsMounts(small_disk) as mounts,
        CliEnvironment(tmp_path, command_prefix=mounts.command_prefix) as cli_env,
    ):
        mounts.fill_disk(small_disk)
        cli_env.submit_detached(
            "run", "--dir", small_disk, "--fetch", "r", "--", "sh", "-c", "seq 99999 > r"
        )
        wait_until(
            lambda: (
                f"{small_disk}/gridtui-1/sh/r: No space" in cli_env.get_subjob_rows(1)["sh"].reason
            )
        )
        mounts.free_disk(small_disk)
        cli_env.run_cli("wait", "1")
        assert len(mounts.resolve_path(small_disk / "gridtui-1/sh/r").read_text().split()) == 99999
        cli_env.write_file("big", bytes(9 * 2**20))
        result = cli_env.run_cli(
            "run", "--temp", small_disk / "t", "--send", "big", "true", expected_exit_code=1
        )
        assert f"{small_disk}/t/big: No space" in result.stderr


def test_slot_limit_holds_while_results_are_fetched(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 1}})
    names = [cli_env.write_file(f"{number}.txt", str(number)).name for number in range(60)]
    lock_directory = cli_env.root_directory / "lock"
    script = f"mkdir {lock_directory} && cp {{}} copy && rmdir {lock_directory}"
    cli_env.run_cli("each", "--nodes", "n1", "--fetch", "copy", *names, "--", "sh", "-c", script)
    copies = [(cli_env.work_directory / "gridtui-1" / name / "copy").read_text() for name in names]
    assert copies == [str(number) for number in range(60)]

"""Faults on an SSH node, as its operator sees them: hung paths, kills, limits and permissions."""

import fcntl
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

from tests.support import blocking_job
from tests.support.cli_environment import CliEnvironment, is_process_alive, wait_until
from tests.support.hung_mount import HungMount
from tests.support.prerequisites import require_prerequisite
from tests.support.runner_processes import kill_processes, list_worker_pids
from tests.support.ssh_server import SshServer


def get_runner_directory(cli_env):
    (directory,) = cli_env.sshd.home_directory.glob(".local/state/gridtui-runner/n1-*")
    return directory


def wait_for_explanation(cli_env, target_id, text):
    """Wait until the explanation that `gridtui why` prints for `target_id` contains `text`."""
    outputs = []

    def has_text():
        outputs.append(cli_env.client.explain_state(target_id))
        return text in outputs[-1]

    wait_until(has_text, lambda: f"{text!r} in {outputs[-1]!r}")


def wrap_node_python(cli_env, prefix, **node_settings):
    """Make node n1 start its Python through the shell words `prefix`, which need root."""
    require_prerequisite(os.getuid() == 0, "root, to change the user or the mounts of a node")
    cli_env.write_script("python", f'exec {prefix} {sys.executable} "$@"')
    python = str(cli_env.work_directory / "python")
    cli_env.write_config(nodes={"n1": {"python": python, **node_settings}})


def build_unprivileged_prefix():
    """Return a command prefix for a user who has no other process, and may not signal others."""
    capabilities = "+dac_override,+setuid"
    user_id = 1_000_000 + os.getpid()
    return f"setpriv --reuid={user_id} --inh-caps={capabilities} --ambient-caps={capabilities}"


def test_hung_mount_delays_only_the_subjobs_that_use_it(tmp_path):
    with (
        HungMount(tmp_path / "mount") as mount,
        SshServer(tmp_path / "sshd", command_prefix=mount.command_prefix) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        hung = mount.directory
        (hung / "dir").mkdir()
        cli_env.write_config(nodes={"n1": {"slots": 16}})
        healthy_job = blocking_job.submit_job(cli_env, "A,n1")
        blocking_job.wait_until_running(cli_env, healthy_job, "A")
        mount.set_hung(True)

        def submit_task(*arguments):
            return cli_env.submit_detached("run", "--nodes=n1", *arguments)

        reading_job = submit_task(
            f"--out={cli_env.work_directory}/link",
            "--",
            "sh",
            "-c",
            f"rm link; ln -s {hung}/log link; cat link",
        )
        blocked_jobs = {
            f"{hung}/{name}": submit_task(f"--{name}={hung}/{name}", "--", "true")
            for name in ("dir", "out", "temp")
        }
        blocked_jobs[f"{hung}/program"] = submit_task("--", f"{hung}/program")
        wait_until((cli_env.work_directory / "link").is_symlink)
        hung_read = cli_env.start_cli("logs", reading_job)
        for path, job in blocked_jobs.items():
            wait_for_explanation(cli_env, job, f"{path} does not respond on n1")
        assert cli_env.run_cli_json("status", job)["blocked"]
        cli_env.run_cli("cancel", "--now", reading_job, *blocked_jobs.values())

        cli_env.write_file("input", "sent\n")
        copy_command = ["--send=input", "--fetch=copy", "--", "sh", "-c", "tee copy < input"]
        assert cli_env.run_cli("run", "--nodes=n1", *copy_command).stdout == "sent\n"
        limited_job = submit_task("--time-limit=0.1", "--", "sleep", "100")
        cli_env.wait_for_state(limited_job, "timed_out")
        cli_env.run_cli("cancel", healthy_job)
        assert "link does not respond on n1" in hung_read.communicate()[1]
        for job in [healthy_job, reading_job, *blocked_jobs.values()]:
            cli_env.wait_for_state(job, "cancelled")
        assert "unreachable" not in cli_env.run_cli("events").stdout
        mount.set_hung(False)


def test_subjob_survives_signals_to_the_runner_and_the_deletion_of_its_directory(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 4}})
    job = blocking_job.submit_job(cli_env, "A,n1;3", options=["--post-exec=echo hook >> runs"])
    blocking_job.wait_until_running(cli_env, job, "A")
    directory = get_runner_directory(cli_env)
    supervisor_pid = cli_env.get_runner_pid("n1")
    (worker_pid,) = list_worker_pids(directory)
    for pid, name in [(supervisor_pid, "gridtui-runner"), (worker_pid, "gridtui-worker")]:
        assert Path(f"/proc/{pid}/comm").read_text() == f"{name}\n"
        assert Path(f"/proc/{pid}/cmdline").read_text().rstrip("\0") == f"{name} n1"
        os.kill(pid, signal.SIGTERM)

    deleted_directory = directory.parent.rename(cli_env.root_directory / "deleted")
    shutil.rmtree(deleted_directory)
    expected_names = {"lock", "socket", "journal", "worker-1.journal", "worker-1.socket"}
    wait_until(lambda: expected_names <= {path.name for path in directory.glob("*")})
    cli_env.kill_engine()
    cli_env.run_cli("run", "--nodes=n1", "--", "true")
    assert cli_env.get_runner_pid("n1") == supervisor_pid and is_process_alive(worker_pid)

    kill_processes([worker_pid])
    wait_until(
        lambda: (
            list(directory.glob("worker-*.journal"))
            and not (directory / "worker-1.journal").exists()
        )
    )
    cli_env.kill_engine()
    blocking_job.release_subjobs(cli_env, "A")
    wait_until(lambda: "hook" in cli_env.read_lines("runs"))
    cli_env.run_cli("wait", job, expected_exit_code=1)
    assert cli_env.get_subjob_rows(job)["A"].exit_status == 3
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "hook"]


def test_subjobs_survive_the_kill_of_the_supervisor_and_then_of_all_processes(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 3}})
    job = blocking_job.submit_job(cli_env, "A,n1;3", "B,n1", "C,n1", options=["--retries=0"])
    _, ending_pid, surviving_pid = blocking_job.wait_until_running(cli_env, job, "A", "B", "C")
    kill_processes([cli_env.get_runner_pid("n1")])
    blocking_job.release_subjobs(cli_env, "A")
    cli_env.wait_for_state(f"{job}.A", "failed")
    assert cli_env.get_subjob_rows(job)["A"].exit_status == 3

    cli_env.sshd.stop()
    kill_processes([*list_worker_pids(get_runner_directory(cli_env)), cli_env.get_runner_pid("n1")])
    blocking_job.release_subjobs(cli_env, "B")
    wait_until(lambda: not is_process_alive(ending_pid))
    # The status stays readable until init reaps the process, which a container's may never do.
    is_reaped = not os.path.exists(f"/proc/{ending_pid}")
    cli_env.sshd.start()
    cli_env.wait_for_state(f"{job}.B", "lost", "succeeded")
    row = cli_env.get_subjob_rows(job)["B"]
    assert "ran to its end" in row.reason if row.state == "lost" else not is_reaped
    cli_env.wait_for_state(f"{job}.C", "running")
    cli_env.run_cli("cancel", job)
    cli_env.wait_for_state(f"{job}.C", "cancelled")
    assert not is_process_alive(surviving_pid)
    assert blocking_job.list_started_subjobs(cli_env) == ["A", "B", "C"]


def test_node_is_drained_while_its_default_temporary_directory_is_unusable(ssh_env):
    def get_drain_reason():
        return next(node.drain_reason for node in ssh_env.client.list_nodes() if node.name == "n1")

    directory = ssh_env.root_directory / "node-tmp"
    directory.mkdir()
    wrap_node_python(ssh_env, f"env TMPDIR={directory}")
    ssh_env.run_cli("run", "--nodes=n1", "--", "true")
    directory.rmdir()
    directory.touch()
    job = ssh_env.submit_detached("run", "--nodes=n1", "--", "true")
    wait_until(lambda: str(directory) in get_drain_reason())
    directory.unlink()
    directory.mkdir(exist_ok=True)  # a retry may create it first
    ssh_env.run_cli("wait", job)
    assert not get_drain_reason()


def test_subjobs_wait_at_the_process_limit(ssh_env):
    cli_env = ssh_env
    # Besides the subjobs, there are the supervisor, the connection's process and a worker.
    cli_env.remove_state_directories()  # another user owns the bytecode cache
    wrap_node_python(cli_env, f"prlimit --nproc=5 {build_unprivileged_prefix()}", slots=32)
    cli_env.write_file("gate", "")
    gate_command = ["--", "flock", "--no-fork", "--shared", "gate", "true"]
    with open(cli_env.work_directory / "gate") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        placement = cli_env.write_placement(*(f"D{index},n1" for index in range(12)))
        jobs = [cli_env.submit_detached("grid", placement, *gate_command)]
        wait_for_explanation(cli_env, f"{jobs[0]}.D11", "fork is at a limit (see ulimit -u)")
        jobs += [cli_env.submit_detached("run", "--nodes=n1", *gate_command) for _ in range(3)]
        wait_for_explanation(cli_env, jobs[-1], "fork is at a limit (see ulimit -u)")
        cli_env.run_cli("cancel", f"{jobs[0]}.D10")
        cli_env.wait_for_state(f"{jobs[0]}.D10", "cancelled")
    cli_env.run_cli("wait", *jobs, expected_exit_code=None)
    states = [state for job in jobs for state in cli_env.get_subjob_states(job).values()]
    assert sorted(states) == ["cancelled", *["succeeded"] * 14]


def test_subjob_waits_for_a_free_descriptor(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 2}})
    job = blocking_job.submit_job(cli_env, "A,n1", "B,n1", options=["--max-running=1"])
    blocking_job.wait_until_running(cli_env, job, "A")
    (worker_pid,) = list_worker_pids(get_runner_directory(cli_env))
    _, hard_limit = limits = resource.prlimit(worker_pid, resource.RLIMIT_NOFILE)
    resource.prlimit(worker_pid, resource.RLIMIT_NOFILE, (3, hard_limit))
    blocking_job.release_subjobs(cli_env)
    wait_for_explanation(cli_env, f"{job}.B", "for a free file descriptor")
    resource.prlimit(worker_pid, resource.RLIMIT_NOFILE, limits)
    cli_env.run_cli("wait", job)


def test_why_names_the_process_and_user_that_a_cancel_may_not_signal(ssh_env):
    cli_env = ssh_env
    cli_env.remove_state_directories()  # another user owns the bytecode cache
    wrap_node_python(cli_env, build_unprivileged_prefix())
    command = ["setpriv", "--reuid=nobody", "sh", "-c", "echo $$ > pid; exec sleep 100"]
    job = cli_env.submit_detached("run", "--nodes=n1", "--", *command)
    pid = int(wait_until(lambda: cli_env.read_lines("pid"))[0])
    cli_env.run_cli("cancel", job)
    expected = f"was not permitted, because process {pid} on n1 belongs to user nobody"
    wait_for_explanation(cli_env, job, expected)
    os.kill(pid, signal.SIGKILL)
    cli_env.wait_for_state(job, "cancelled")


def test_node_without_proc_reports_that_and_gives_no_false_reason(ssh_env):
    cli_env = ssh_env
    wrap_node_python(
        cli_env, """unshare -m sh -c 'mount -t tmpfs none /proc && exec "$0" "$@"'""", slots=2
    )
    assert "has no /proc" in cli_env.run_cli("nodes", "check", "n1", expected_exit_code=1).stdout
    job = blocking_job.submit_job(cli_env, "A,n1;3", "B,n1")
    blocking_job.wait_until_running(cli_env, job, "A", "B")
    directory = get_runner_directory(cli_env)
    kill_processes(list_worker_pids(directory))
    blocking_job.release_subjobs(cli_env, "A")
    cli_env.wait_for_state(f"{job}.A", "failed")
    assert cli_env.get_subjob_rows(job)["A"].exit_status == 3
    kill_processes([*list_worker_pids(directory), cli_env.get_runner_pid("n1")])
    cli_env.wait_for_state(f"{job}.B", "lost")
    assert "may still be running" in cli_env.run_cli("why", f"{job}.B").stdout

"""Two Slurm clusters, a and b, that share one slurmdbd in a private network namespace."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.batch_schedulers import SEARCH_PATH, BatchCliEnvironment, RealScheduler
from tests.support.polling import wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.two_hosts import create_two_hosts

_SLURMDBD_CONF = """
AuthType=auth/munge
AuthInfo=socket={directory}/munge.sock
DbdHost=n1
SlurmUser=root
PidFile={directory}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
_ACCOUNTING_CONF = """
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=n1
AccountingStoragePass={directory}/munge.sock
AccountingStorageEnforce=limits,qos
"""


@contextmanager
def _run_daemon(directory, command, ready_command):
    """Run `command` on the host n1, and wait until the shell line `ready_command` succeeds."""
    env = {"PATH": SEARCH_PATH, "SLURM_CONF": str(directory / "slurm.conf")}
    on_host = directory / "on-n1"
    with open(directory / f"{command[0]}.log", "w") as log:
        options = {"env": env, "cwd": directory, "stdout": log, "stderr": log}
        with subprocess.Popen([on_host, *command], **options) as process:
            try:
                check = [on_host, "sh", "-c", ready_command]
                wait_until(lambda: not subprocess.call(check, **options), command[0])
                yield
            finally:
                process.kill()


def _start_accounting(stack, directory):
    """Start munged, MariaDB and slurmdbd, which `stack` stops."""
    (directory / "munge.key").write_bytes(os.urandom(128))
    munged = f"munged -F -f --origin=127.0.0.1 -S {directory}/munge.sock --key-file=munge.key"
    munged += f" --pid-file={directory}/munged.pid --seed-file={directory}/munged.seed"
    stack.enter_context(_run_daemon(directory, munged.split(), "munge -n -S munge.sock"))
    options = ["--no-defaults", "--user=root", f"--datadir={directory}/database"]
    env = {"PATH": SEARCH_PATH}
    subprocess.run(["mariadb-install-db", *options], env=env, check=True, capture_output=True)
    options += [f"--socket={directory}/database.sock", "--skip-grant-tables"]
    is_listening = "ss -Htln sport = :{} | grep -q ."
    stack.enter_context(_run_daemon(directory, ["mariadbd", *options], is_listening.format(3306)))
    (directory / "slurmdbd.conf").touch(0o600)
    (directory / "slurmdbd.conf").write_text(_SLURMDBD_CONF.format(directory=directory))
    stack.enter_context(_run_daemon(directory, ["slurmdbd", "-D"], is_listening.format(6819)))


@pytest.fixture(scope="session")
def clusters():
    """Provide the two clusters by name. Each has one node."""
    if os.geteuid():
        pytest.skip("only root can start Slurm")
    for program in ("slurmdbd", "mariadbd"):
        require_prerequisite(shutil.which(program, path=SEARCH_PATH), program)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        stack.enter_context(create_two_hosts(directory, SEARCH_PATH))
        _start_accounting(stack, directory)
        options = {
            "command_prefix": (str(directory / "on-n1"),),
            "NODES": 1,
            "NETWORK": directory,
            "MUNGE_SOCKET": directory / "munge.sock",
            "EXTRA_CONF": _ACCOUNTING_CONF.format(directory=directory),
        }
        yield {
            name: stack.enter_context(RealScheduler("slurm", CLUSTER=name, **options))
            for name in "ab"
        }


@pytest.fixture
def accounting_env(clusters, tmp_path):
    """Provide a user whose local cluster is a. Both queues must be empty afterwards."""
    with BatchCliEnvironment(tmp_path, clusters["a"]) as cli_env:
        yield cli_env
        wait_until(lambda: not any(item.list_active_jobs() for item in clusters.values()))

"""An isolated environment for running the installed `gridtui` command in tests."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import tomli_w

from gridtui.client.api import EngineClient
from gridtui.runner.bootstrap.payload import LOCAL_BASE_DIRECTORY_NAME
from gridtui.state_directory import StateDirectory
from tests.support.bytecode_cache import fill_bytecode_cache
from tests.support.polling import wait_until
from tests.support.process_stats import (
    find_pids_by_variable,
    kill_processes_by_variable,
    read_stat_fields,
)

GRIDTUI_EXECUTABLE = str(Path(sys.executable).with_name("gridtui"))
_INHERITED_VARIABLES = ("PATH", "LANG", "LC_ALL")
_NODE_BASE_DIRECTORY = ".local/state/gridtui-runner"
# These variables make batch scheduler commands fail before they contact any server.
NO_SCHEDULER_ENV = {"SLURM_CONF": os.devnull, "SGE_ROOT": os.devnull, "PBS_CONF_FILE": os.devnull}


def is_process_alive(pid) -> bool:
    """Return whether process `pid` exists and is not a zombie."""
    fields = read_stat_fields(pid)
    return bool(fields) and fields[0] != "Z"


class CliEnvironment:
    """A state directory, configuration and working directory under `root_directory`.

    If `sshd` is an `SshServer`, every node name resolves to it. Every command is prefixed with
    `command_prefix`. On exit, the context manager stops the engine, kills the remaining processes
    of this environment, and asserts that the engine logged no traceback.
    """

    def __init__(self, root_directory: Path, sshd=None, command_prefix=()):
        self.command_prefix = command_prefix
        self.root_directory = root_directory
        self.sshd = sshd
        self.work_directory = root_directory / "work"
        self.work_directory.mkdir(parents=True, exist_ok=True)
        self.state_directory = StateDirectory(
            root_directory / "state", root_directory / "config.toml", root_directory / "site.toml"
        )
        self.env = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        self.env |= self.state_directory.to_environ() | {
            "HOME": str(root_directory),
            "GRIDTUI_OPERATOR": "operator",
        }
        # Runners that are killed on exit cannot remove their subjobs' temporary directories.
        (root_directory / "temp").mkdir(exist_ok=True)
        self.env |= NO_SCHEDULER_ENV | {"TMPDIR": str(root_directory / "temp")}
        self.client = EngineClient(self.state_directory, autostart=False)
        self._processes = []
        self.write_config()
        fill_bytecode_cache(self.state_directory.path / LOCAL_BASE_DIRECTORY_NAME, sys.executable)
        if sshd:
            fill_bytecode_cache(sshd.home_directory / _NODE_BASE_DIRECTORY, None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()
            process.communicate()
        self.client.stop_engine()
        kill_processes_by_variable(*self._list_unique_variables())
        log_path = self.state_directory.log_path
        log = log_path.read_text() if log_path.exists() else ""
        assert "Traceback" not in log, log

    def remove_state_directories(self):
        """Remove the engine's and the nodes' directories, which start with a bytecode cache."""
        shutil.rmtree(self.state_directory.path)
        if self.sshd:
            shutil.rmtree(self.sshd.home_directory / ".local")

    def write_config(self, **tables):
        """Atomically replace the user configuration with `tables`."""
        if self.sshd:
            tables = {"ssh_config": str(self.sshd.ssh_config_path)} | tables
        # An engine that read a partially written file would treat every node as an SSH host.
        temp_path = self.root_directory / "config.tmp"
        temp_path.write_text(tomli_w.dumps(tables))
        temp_path.replace(self.state_directory.user_config_path)

    def change_work_directory(self, path: Path):
        """Create `path` and run later commands in it, so that tests can share this engine."""
        path.mkdir()
        self.work_directory = path

    def write_file(self, name, content, *, executable=False) -> Path:
        """Write `content` (text or bytes) to `name` in the working directory; return its path."""
        path = self.work_directory / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        path.chmod(0o755 if executable else 0o644)
        return path

    def write_script(self, name, body) -> str:
        """Write an executable shell script, and return the relative command that runs it."""
        self.write_file(name, f"#!/bin/sh\n{body}\n", executable=True)
        return f"./{name}"

    def write_placement(self, *lines, format_id="0101") -> str:
        """Write `lines` to job.placement with FORMATID `format_id`, and return the file name."""
        return self.write_file(
            "job.placement", "\n".join([f"FORMATID={format_id}", *lines, ""])
        ).name

    def read_lines(self, name) -> list[str]:
        """Return the lines of `name` in the working directory, or [] if it does not exist."""
        path = self.work_directory / name
        return path.read_text().splitlines() if path.exists() else []

    def start_cli(self, *arguments, env=None, command_prefix=(), **options) -> subprocess.Popen:
        """Start gridtui with `arguments` and the extra variables `env`. `options` go to Popen."""
        words = [os.fsdecode(word) if isinstance(word, bytes) else str(word) for word in arguments]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = subprocess.Popen(
            [*self.command_prefix, *command_prefix, GRIDTUI_EXECUTABLE, *words],
            **{"cwd": self.work_directory, "errors": "surrogateescape", **pipes, **options},
            env=self.env | (env or {}),
        )
        self._processes.append(process)
        return process

    def run_cli(
        self, *arguments, expected_exit_code=0, input=None, **options
    ) -> subprocess.CompletedProcess:
        """Run gridtui to completion. Check its exit code unless `expected_exit_code` is None."""
        process = self.start_cli(*arguments, **options)
        stdout, stderr = process.communicate(input, timeout=150)
        self._processes.remove(process)
        assert expected_exit_code in (None, process.returncode), (
            f"exit {process.returncode}\n{stdout}\n{stderr}"
        )
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def run_cli_json(self, *arguments, **options):
        """Run gridtui with --json, and return its parsed output."""
        return json.loads(self.run_cli(*arguments, "--json", **options).stdout)

    def submit_detached(self, command, *arguments, **options) -> str:
        """Submit a job with --detach, and return its ID."""
        return self.run_cli(command, "--detach", *arguments, **options).stdout.strip()

    def get_latest_job_id(self) -> int:
        return max(job.id for job in self.client.list_jobs())

    def get_subjob_rows(self, target_id) -> dict:
        """Return the subjobs of `target_id` by name, or by step and name in a multi-step job."""
        rows = (entry.subjob for entry in self.client.list_subjobs(str(target_id)))
        return {row.id.partition(".")[2] or row.name: row for row in rows}

    def get_subjob_states(self, target_id) -> dict:
        return {name: row.state for name, row in self.get_subjob_rows(target_id).items()}

    def wait_for_state(self, target_id, *states):
        """Wait until every subjob that `target_id` selects is in one of `states`."""
        wait_until(
            lambda: set(self.get_subjob_states(target_id).values()) <= set(states),
            f"{target_id} to be {states}",
        )

    def get_engine_pid(self) -> int:
        return self.run_cli_json("engine", "status")["pid"]

    def kill_engine(self):
        """Kill the engine together with its watchdog, so that only a client restarts it."""
        status = self.client.get_engine_status()
        # A running engine would replace its watchdog.
        os.kill(status.pid, signal.SIGSTOP)
        for pid in (status.watchdog_pid, status.pid):
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_process_alive(status.pid), "the engine to exit")

    def get_runner_pid(self, node, base_directory=None) -> int | None:
        """Return the pid of the SSH node's runner under `base_directory`, or None if it exited."""
        base_directory = base_directory or self.sshd.home_directory / _NODE_BASE_DIRECTORY
        fields = [
            field
            for lock_path in base_directory.glob(f"{node}-*/lock")
            for field in lock_path.read_text().split()
        ]
        return int(fields[1]) if fields and int(fields[1]) in self.list_process_ids() else None

    def list_process_ids(self) -> list[int]:
        """Return the pids of the processes that inherited this environment's unique variables."""
        return find_pids_by_variable(*self._list_unique_variables())

    def _list_unique_variables(self) -> list[str]:
        node_variables = [f"HOME={self.sshd.home_directory}"] if self.sshd else []
        return [f"GRIDTUI_HOME={self.state_directory.path}", *node_variables]

"""Private schedulers for tests: a real Slurm, a real Grid Engine, and fake Torque and PBS Pro."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.cli_environment import CliEnvironment
from tests.support.prerequisites import require_prerequisite
from tests.support.two_hosts import create_two_hosts

_SCRIPT_DIRECTORY = Path(__file__).with_name("clusters")
SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_REQUIRED_PROGRAMS = {
    "slurm": ["slurmctld", "slurmd", "sbatch", "munged", "ss"],
    "sge": ["/usr/lib/gridengine/sge_qmaster", "/usr/lib/gridengine/sge_execd", "qsub", "ip", "ss"],
}
FAST_POLL_SETTINGS = {"poll_interval": 0.2, "result_wait": 2}


class RealScheduler:
    """A context manager that runs a private Slurm or Grid Engine cluster.

    Keyword arguments set the variables that the scheduler's script in clusters/ documents. With
    `has_two_hosts` the nodes are those of two_hosts.py, where clients need `command_prefix`.
    """

    def __init__(self, name, has_two_hosts=False, command_prefix=(), **variables):
        self.name = name
        self.command_prefix = command_prefix
        self._has_two_hosts = has_two_hosts
        self._variables = {key: str(value) for key, value in variables.items()}

    def __enter__(self):
        if os.geteuid():
            pytest.skip(f"only root can start {self.name}")
        for program in _REQUIRED_PROGRAMS[self.name]:
            require_prerequisite(shutil.which(program, path=SEARCH_PATH), program)
        # Slurm's sockets need a short path.
        self.directory = Path(tempfile.mkdtemp(prefix=self.name, dir="/tmp"))
        self.env = {"PATH": SEARCH_PATH, "SLURM_CONF": str(self.directory / "slurm.conf")}
        if self.name == "sge":
            self.env = {
                "PATH": f"{self.directory}/client:{SEARCH_PATH}",
                "SGE_ROOT": str(self.directory),
            }
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self.directory)
            if self._has_two_hosts:
                stack.enter_context(create_two_hosts(self.directory, SEARCH_PATH))
                self.command_prefix = (str(self.directory / "on-n1"),)
                self._variables |= {"NETWORK": str(self.directory), "NODES": "2"}
            stack.callback(self._run_script, "down")
            self._run_script("up")
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._exit_stack.close()

    def _run_script(self, action):
        command = ["bash", _SCRIPT_DIRECTORY / f"{self.name}-{action}.sh", self.directory]
        result = subprocess.run(
            [*self.command_prefix, *command],
            env={"PATH": SEARCH_PATH} | self._variables,
            capture_output=True,
        )
        assert action == "down" or not result.returncode, result.stderr.decode()

    def run_command(self, *command, stdin_text=None) -> str:
        options = {"env": self.env, "cwd": self.directory, "input": stdin_text, "text": True}
        command = [*self.command_prefix, *command]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout

    def list_active_jobs(self) -> list[str]:
        command = ["squeue", "--noheader"] if self.name == "slurm" else ["qstat"]
        return self.run_command(*command).splitlines()

    def submit_held_job(self) -> str:
        """Submit a held job for other jobs to depend on, and return its ID."""
        command = "sbatch --parsable --hold" if self.name == "slurm" else "qsub -terse -h"
        return self.run_command(
            *command.split(), "-o", os.devnull, stdin_text="#!/bin/sh\n"
        ).strip()

    def release_job(self, batch_job_id):
        self.run_command(
            *(["scontrol", "release"] if self.name == "slurm" else ["qrls"]), batch_job_id
        )


class FakePbsScheduler:
    """A fake Torque or PBS Pro: its commands run fake_pbs.py, with state in `directory`."""

    command_prefix = ()

    def __init__(self, name, directory):
        self.name, self.directory = name, directory
        directory.mkdir()
        self.env = {"PATH": f"{directory}:/usr/bin:/bin"}
        # Unlike a script, an imported module has cached bytecode. The engine polls it often.
        program = f"import sys; sys.path[0] = {str(Path(__file__).parent)!r}; import fake_pbs"
        for command in ("qsub", "qstat", "qselect", "qdel"):
            words = [sys.executable, "-ESc", program, name, str(directory), command]
            line = f'exec {shlex.join(words)} "$@"'
            (directory / command).write_text(f"#!/bin/sh\n{line}\n")
            (directory / command).chmod(0o755)


class BatchCliEnvironment(CliEnvironment):
    """A test user whose default queue submits to `scheduler`."""

    def __init__(self, directory, scheduler):
        super().__init__(directory, command_prefix=scheduler.command_prefix)
        self.scheduler = scheduler
        self._wrapper_directory = directory / "wrappers"
        self._wrapper_directory.mkdir()
        self.env |= scheduler.env | {"PATH": f"{self._wrapper_directory}:{scheduler.env['PATH']}"}
        self.configure_queue()

    def configure_queue(self, **keys):
        """Rewrite the configuration, with `keys` added to the default queue."""
        table = {"scheduler": self.scheduler.name, **FAST_POLL_SETTINGS, **keys}
        self.write_config(defaults={"queue": "cluster"}, queues={"cluster": table})

    def wrap_command(self, command, body):
        """Replace `command` with the script `body`, run in the work directory with `$real` set."""
        real_path = shutil.which(command, path=self.scheduler.env["PATH"])
        path = self._wrapper_directory / command
        path.write_text(f"#!/bin/sh\ncd {self.work_directory}\nreal={real_path}\n{body}\n")
        path.chmod(0o755)

    def get_subjob_reasons(self, target_id) -> str:
        return "\n".join(row.reason for row in self.get_subjob_rows(target_id).values())

    def list_spool_entries(self) -> list[Path]:
        return list((self.state_directory.path / "batch").glob("*"))

"""The private machines of a chaos run: SSH nodes, a Slurm, small disks, a mount and two clocks."""

import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from gridtui.client.api import EngineClient
from gridtui.core.plan import JobKind
from gridtui.core.states import TERMINAL_STATES
from gridtui.errors import EngineUnavailableError
from tests.support.batch_schedulers import FAST_POLL_SETTINGS, RealScheduler
from tests.support.cli_environment import CliEnvironment, is_process_alive
from tests.support.hung_mount import HungMount
from tests.support.polling import wait_until
from tests.support.process_stats import read_stat_fields
from tests.support.ssh_server import FAST_KEX_OPTION, SshServer
from tests.support.system_shim import SystemShim
from tests.support.tmpfs_mounts import TmpfsMounts

NODE_TRANSPORTS = {"n1": "paramiko", "n2": "paramiko", "n3": "openssh", "n4": "openssh"}
BATCH_QUEUE_NAME = "cluster"


class RunnerProcess(NamedTuple):
    """One of gridtui's processes on a node, or in a batch job."""

    pid: int
    name: str
    node_name: str
    batch_job_id: str | None


@dataclass
class ChaosCluster:
    """What faults are injected into. `slurm` is None in a run with no batch jobs."""

    cli_env: CliEnvironment
    disks: TmpfsMounts
    runners_directory: Path
    hung_mount: HungMount
    host_clock: SystemShim
    node_clock: SystemShim
    slurm: RealScheduler | None

    def call_engine(self, request):
        """Return `request()`, repeating it until the engine has restarted by itself."""

        def try_request():
            with suppress(EngineUnavailableError):
                return [request()]

        return wait_until(try_request, "the engine to restart by itself", timeout=120)[0]

    def wait_for_engine(self):
        """Return the engine's status, once both the engine and its watchdog are running."""

        def read_status():
            status = self.cli_env.client.get_engine_status()
            return is_process_alive(status.watchdog_pid) and status

        return wait_until(lambda: self.call_engine(read_status), "a watchdog")

    def list_subjobs(self, job):
        """Return the views of a job's subjobs, with names that are unique in the whole run.

        The tasks of an array are numbered from the number in the job's name.
        """
        rows = self.cli_env.get_subjob_rows(job.id).values()
        if job.kind is not JobKind.ARRAY:
            return list(rows)
        first_number = int(job.name.removeprefix("D"))
        return [structs.replace(row, name=f"D{first_number + row.index}") for row in rows]

    def list_unfinished_subjobs(self):
        def list_rows():
            jobs = self.cli_env.client.list_jobs(history=0)
            return [row for job in jobs for row in self.list_subjobs(job)]

        return [row for row in self.call_engine(list_rows) if row.state not in TERMINAL_STATES]

    def list_runner_processes(self) -> list[RunnerProcess]:
        """Return the supervisors, workers and readers that this cluster's engine has started."""
        processes = []
        for pid in self.cli_env.list_process_ids():
            with suppress(OSError):
                name, _, title = Path(f"/proc/{pid}/cmdline").read_text().partition(" ")
                if name.startswith("gridtui-"):
                    node_name = title.strip("\0")
                    processes.append(RunnerProcess(pid, name, node_name, _read_batch_job_id(pid)))
        # Until its exec, a subjob's process has the command line of the worker that spawned it.
        worker_pids = {process.pid for process in processes if process.name == "gridtui-worker"}
        return [
            process
            for process in processes
            if (fields := read_stat_fields(process.pid)) and int(fields[1]) not in worker_pids
        ]

    def save_disks(self):
        """Copy the store, the journals and the logs out of the small disks, for debugging."""
        for directory in (self.cli_env.state_directory.path, self.runners_directory):
            # Sockets cannot be copied.
            with suppress(shutil.Error):
                shutil.copytree(self.disks.resolve_path(directory), f"{directory}.saved")


def _read_batch_job_id(pid):
    entries = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
    environ = dict(entry.partition("=")[::2] for entry in entries)
    if "SLURM_ARRAY_TASK_ID" in environ:
        return f"{environ['SLURM_ARRAY_JOB_ID']}_{environ['SLURM_ARRAY_TASK_ID']}"
    return environ.get("SLURM_JOB_ID")


@contextmanager
def open_cluster(directory: Path, *, has_slurm: bool) -> Iterator[ChaosCluster]:
    """Set up a cluster under `directory`. Its engine is not yet started."""
    runners_directory = directory / "runners"
    with ExitStack() as stack:
        slurm = (
            stack.enter_context(RealScheduler("slurm", NODES=len(NODE_TRANSPORTS), CPUS=2))
            if has_slurm
            else None
        )
        hung_mount = stack.enter_context(HungMount(directory / "mount"))
        disks = stack.enter_context(
            TmpfsMounts(
                directory / "state",
                runners_directory,
                size="96m",
                command_prefix=hung_mount.command_prefix,
            )
        )
        prefix = disks.command_prefix
        sshd = stack.enter_context(
            SshServer(directory / "sshd", options=[FAST_KEX_OPTION], command_prefix=prefix)
        )
        cli_env = stack.enter_context(CliEnvironment(directory, sshd, prefix))
        state_path = disks.resolve_path(cli_env.state_directory.path)
        cli_env.client = EngineClient(
            cli_env.state_directory._replace(path=state_path), autostart=False
        )
        host_clock = SystemShim(directory / "host_clock")
        node_clock = SystemShim(directory / "node_clock")
        cli_env.env |= host_clock.env | (slurm.env if slurm else {})
        assignments = (f"{name}={value}" for name, value in node_clock.env.items())
        with (sshd.home_directory / ".bashrc").open("a") as startup_file:
            print(shlex.join(["export", *assignments]), file=startup_file)
        settings = {"slots": 3, "runner_dir": str(runners_directory)}
        # Slurm's daemons do not see the small disks, so the spool is elsewhere.
        batch_queue = {
            "scheduler": "slurm",
            "spool": str(directory / "spool"),
            **FAST_POLL_SETTINGS,
        }
        cli_env.write_config(
            nodes={name: settings | {"transport": kind} for name, kind in NODE_TRANSPORTS.items()},
            queues={BATCH_QUEUE_NAME: batch_queue | {"result_wait": 10}},
            defaults={"cancel_wait_time": 1, "node_wait_time": 3600, "queue": "local"},
        )
        yield ChaosCluster(
            cli_env=cli_env,
            disks=disks,
            runners_directory=runners_directory,
            hung_mount=hung_mount,
            host_clock=host_clock,
            node_clock=node_clock,
            slurm=slurm,
        )

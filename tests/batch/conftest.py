"""Fixtures for users of real and fake batch schedulers."""

import pytest

from tests.support.batch_schedulers import BatchCliEnvironment, FakePbsScheduler, RealScheduler
from tests.support.cli_environment import wait_until

REAL_SCHEDULERS = [
    pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ("slurm", "sge")
]


@pytest.fixture(scope="session")
def slurm():
    with RealScheduler("slurm", EXTRA_CONF="MaxArraySize=20") as scheduler:
        yield scheduler


@pytest.fixture(scope="session")
def sge():
    with RealScheduler("sge") as scheduler:
        yield scheduler


@pytest.fixture(scope="session")
def two_host_slurm():
    """Provide a Slurm whose two hosts have 4 CPUs and 2 GPUs each, and an urgent partition."""
    settings = [
        "PreemptType=preempt/partition_prio",
        "PreemptMode=CANCEL",
        "PartitionName=urgent Nodes=ALL PriorityTier=9",
    ]
    options = {
        "CPUS": 4,
        "GPUS": 2,
        "CONSUMABLE": "CR_CPU_Memory",
        "EXTRA_CONF": "\n".join(settings),
    }
    with RealScheduler("slurm", has_two_hosts=True, **options) as scheduler:
        yield scheduler


@pytest.fixture(scope="session")
def two_host_sge():
    # A host kills the first run of a rescheduled job only after its next report.
    with RealScheduler("sge", has_two_hosts=True, SLOTS=4, LOAD_REPORT="00:00:03") as scheduler:
        yield scheduler


def _open_environment(scheduler, directory):
    with BatchCliEnvironment(directory, scheduler) as cli_env:
        yield cli_env
        wait_until(lambda: not cli_env.list_spool_entries(), "the spool directory to be empty")
        wait_until(
            lambda: not scheduler.list_active_jobs(), "the scheduler's queue to be empty", 20
        )


@pytest.fixture(params=REAL_SCHEDULERS)
def cluster_env(request, tmp_path):
    """Provide a user of each real scheduler. Its spool and queue must be empty afterwards."""
    yield from _open_environment(request.getfixturevalue(request.param), tmp_path)


@pytest.fixture
def slurm_env(slurm, tmp_path):
    yield from _open_environment(slurm, tmp_path)


@pytest.fixture
def sge_env(sge, tmp_path):
    yield from _open_environment(sge, tmp_path)


@pytest.fixture
def two_host_slurm_env(two_host_slurm, tmp_path):
    yield from _open_environment(two_host_slurm, tmp_path)


@pytest.fixture
def two_host_sge_env(two_host_sge, tmp_path):
    yield from _open_environment(two_host_sge, tmp_path)


@pytest.fixture(params=["torque", "pbspro"])
def pbs_env(request, tmp_path):
    with BatchCliEnvironment(
        tmp_path, FakePbsScheduler(request.param, tmp_path / "pbs")
    ) as cli_env:
        yield cli_env


@pytest.fixture
def paused_env(tmp_path):
    """Provide a user of a fake PBS Pro that starts no job until the test runs the job's script."""
    with BatchCliEnvironment(tmp_path, FakePbsScheduler("pbspro", tmp_path / "pbs")) as cli_env:
        (cli_env.scheduler.directory / "paused").touch()
        yield cli_env

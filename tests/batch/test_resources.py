"""Devices and memory limits inside the batch jobs of a real Slurm with generic resources."""

import sys

import pytest

from tests.support.cli_environment import wait_until

pytestmark = pytest.mark.xdist_group("two_host_slurm")

HOLD_DEVICE_SCRIPT = """\
mkdir held-$CUDA_VISIBLE_DEVICES || exit 1
echo $SLURM_JOB_ID $GRIDTUI_SLOT $CUDA_VISIBLE_DEVICES $GRIDTUI_GPUS $OMP_NUM_THREADS >>runs
until [ -e go ]; do sleep 0.03; done
rmdir held-$CUDA_VISIBLE_DEVICES"""


def test_packed_subjobs_get_different_devices(two_host_slurm_env):
    cli_env = two_host_slurm_env
    options = "--count=6", "--group-size=2", "--max-jobs=1", "--gpus=1", "--cpus=2"
    script = cli_env.write_script("hold", HOLD_DEVICE_SCRIPT)
    job_id = cli_env.submit_detached("array", *options, script)
    wait_until(lambda: len(cli_env.read_lines("runs")) == 2)
    cli_env.write_file("go", "")
    cli_env.run_cli("wait", job_id)
    batch_job_ids, shares = zip(
        *(line.split(" ", 1) for line in cli_env.read_lines("runs")), strict=True
    )
    assert (len(shares), len(set(batch_job_ids))) == (6, 1)
    assert set(shares) == {"0 0 0 2", "1 1 1 2"}


def test_retry_requests_the_grown_memory(two_host_slurm_env):
    cli_env = two_host_slurm_env
    program = "import time; data = b'x' * (100 << 20); time.sleep(600 * (int(input()) < 100))"
    script = f'echo $SLURM_MEM_PER_NODE | tee -a requests | {sys.executable} -Sc "{program}"'
    options = "--memory=50M", "--retries=1", "--retry-delay=0", "--retry-growth=4"
    cli_env.run_cli("run", *options, "--", "sh", "-c", script)
    assert cli_env.read_lines("requests") == ["50", "200"]

"""The memory and GPUs that a runner finds. No test needs a GPU: nvidia-smi is a script."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.runner.gpu_discovery import GpuListing, discover_gpus, parse_gpu_listing
from gridtui.runner.node_memory import iter_cgroup_memory_limits, read_node_memory_bytes
from tests.support.cli_environment import is_process_alive, wait_until

FIRST, SECOND, THIRD = (f"{digit * 8}-0a1b-2c3d-4e5f-{digit * 12}" for digit in "123")
FIRST_LINE = f"GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-{FIRST})\n"
SECOND_LINE = f"GPU 1: Tesla (rev 2) T4 (UUID: GPU-{SECOND})\n"
LOST_LINE = "Unable to determine the device handle for GPU0: 0000:01:00.0: Unknown Error"


@pytest.mark.parametrize(
    ("exit_status", "output", "expected"),
    [
        (0, FIRST_LINE + SECOND_LINE, GpuListing([f"GPU-{FIRST}", f"GPU-{SECOND}"])),
        (
            0,
            f"{FIRST_LINE}  MIG 3g.20gb     Device  0: (UUID: MIG-{THIRD})\n"
            f"  MIG 1c.3g.20gb  Device 10: (UUID: MIG-{FIRST})\n{SECOND_LINE}",
            GpuListing([f"MIG-{THIRD}", f"MIG-{FIRST}", f"GPU-{SECOND}"]),
        ),
        # Drivers before R470 name a MIG device by its GPU, GPU instance and compute instance.
        (
            0,
            f"{FIRST_LINE}  MIG 1g.5gb Device 0: (UUID: MIG-GPU-{FIRST}/7/0)\r\n",
            GpuListing([f"MIG-GPU-{FIRST}/7/0"]),
        ),
        (6, "No devices were found\n", GpuListing([])),
        (0, "No devices found.\n", GpuListing([])),
        (9, "", GpuListing([], "nvidia-smi failed (the driver is not loaded)")),
        (
            18,
            "Failed to initialize NVML\nmore\n",
            GpuListing([], "nvidia-smi failed (exit status 18): Failed to initialize NVML"),
        ),
        (
            0,
            f"{LOST_LINE}\n{SECOND_LINE}",
            GpuListing([f"GPU-{SECOND}"], f"nvidia-smi printed: {LOST_LINE}"),
        ),
    ],
)
def test_listing_is_parsed(exit_status, output, expected):
    assert parse_gpu_listing(exit_status, output) == expected


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.from_regex(r"[ -~]{0,30}", fullmatch=True), st.integers(0, 3))))
def test_every_gpu_is_listed_as_itself_or_as_its_mig_devices(gpus):
    lines, expected_ids = [], []
    for index, (product_name, mig_count) in enumerate(gpus):
        mig_ids = [f"MIG-{index}-{number}" for number in range(mig_count)]
        lines.append(f"GPU {index}: {product_name} (UUID: GPU-{index})")
        lines += (f"  MIG 1g.5gb  Device {n:2}: (UUID: {id_})" for n, id_ in enumerate(mig_ids))
        expected_ids += mig_ids or [f"GPU-{index}"]
    assert parse_gpu_listing(0, "\n".join(lines)) == GpuListing(expected_ids)


def install_nvidia_smi(directory, script):
    """Create a fake nvidia-smi, and return an environment in which it comes first."""
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "nvidia-smi").chmod(0o755)
    return {b"PATH": os.fsencode(f"{directory}:/usr/bin:/bin")}


@pytest.mark.parametrize(
    ("value", "expected_ids"),
    [
        ("3, 1,3", ["3", "1"]),
        (f"GPU-{FIRST},MIG-{SECOND}", [f"GPU-{FIRST}", f"MIG-{SECOND}"]),
        ("0,2,-1,1", ["0", "2"]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_visible_devices_take_precedence(tmp_path, value, expected_ids):
    env = install_nvidia_smi(tmp_path, "exit 9") | {b"CUDA_VISIBLE_DEVICES": value.encode()}
    assert discover_gpus(env) == GpuListing(expected_ids)


def test_node_without_nvidia_smi_has_no_gpus(tmp_path):
    assert discover_gpus({b"PATH": os.fsencode(tmp_path)}) == GpuListing([])


@pytest.mark.parametrize(
    ("query_script", "expected_ids"),
    [
        (f"printf 'GPU-{FIRST}, Enabled\\nGPU-{SECOND}, [N/A]\\n'", [f"GPU-{SECOND}"]),
        ("echo 'Field is not a valid field to query.'; exit 2", [f"GPU-{FIRST}", f"GPU-{SECOND}"]),
    ],
)
def test_gpu_in_mig_mode_is_not_used_whole(tmp_path, query_script, expected_ids):
    script = f"[ $1 = -L ] && exec printf '{FIRST_LINE}{SECOND_LINE}'; {query_script}"
    assert discover_gpus(install_nvidia_smi(tmp_path, script)) == GpuListing(expected_ids)


def test_hung_nvidia_smi_is_killed(tmp_path):
    pid_path = tmp_path / "pids"
    env = install_nvidia_smi(tmp_path, f"echo $$ >> {pid_path}; exec sleep 600")

    def has_started_before_timeout():
        assert discover_gpus(env, 0.2) == GpuListing([], "nvidia-smi did not finish within 0.2 s")
        return pid_path.exists() and pid_path.read_text()

    wait_until(has_started_before_timeout)
    wait_until(lambda: not any(map(is_process_alive, map(int, pid_path.read_text().split()))))


def test_endless_output_is_rejected(tmp_path):
    listing = discover_gpus(install_nvidia_smi(tmp_path, "exec yes"))
    assert listing == GpuListing([], "nvidia-smi printed more than 1,048,576 bytes")


@pytest.mark.parametrize(
    ("memberships", "files", "expected_limits"),
    [
        ("0::/user/a:b\n", {"user/memory.max": "500\n", "user/a:b/memory.max": "max\n"}, [500]),
        ("0::/\n", {"memory.max": "700\n"}, [700]),
        ("5:cpu:/x\n4:memory:/docker/1\n0::/\n", {"memory/memory.limit_in_bytes": "900\n"}, [900]),
        ("", {}, []),
    ],
)
def test_cgroup_limits_include_ancestors(tmp_path, memberships, files, expected_limits):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(iter_cgroup_memory_limits(memberships, str(tmp_path))) == expected_limits


def test_node_memory_is_at_most_the_ram():
    with open("/proc/meminfo") as file:
        assert 2**26 < read_node_memory_bytes() <= int(file.readline().split()[1]) * 1024

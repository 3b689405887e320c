"""Finds the GPUs that a node's subjobs may use. It can block, so it runs in a child process."""

import contextlib
import os
import re
import select
import signal
import time
from typing import Dict, List, NamedTuple, Tuple

from .process.spawn import find_executable
from .shared.filesystem import decode_utf8, format_error_cause
from .shared.gpu_ids import GPU_ID_PATTERN, VISIBLE_DEVICES_ENV_NAME, parse_visible_devices

_MAX_OUTPUT_BYTES = 1024 * 1024
_LISTED_DEVICE_PATTERN = re.compile(
    rf"(?:GPU [0-9]+:.*|(MIG) .*Device +[0-9]+: *)\(UUID: ({GPU_ID_PATTERN})\)"
)
_NO_DEVICES_PATTERN = re.compile(r"No devices (were )?found\.?")
_MIG_MODE_ARGUMENTS = ["--query-gpu=uuid,mig.mode.current", "--format=csv,noheader"]
# The exit statuses are those of nvidia-smi's manual.
_CAUSES_BY_EXIT_STATUS = {
    4: "this user may not access a device",
    8: "a power cable is not attached",
    9: "the driver is not loaded",
    10: "a GPU has an interrupt problem",
    12: "the NVML library was not loaded",
    14: "an infoROM is corrupt",
    15: "a GPU has become inaccessible",
}


class GpuListing(NamedTuple):
    """The usable devices, and why there may be fewer than the node has."""

    gpu_ids: List[str]
    error_message: str = ""


class _CommandError(Exception):
    """nvidia-smi did not run to its end. The argument is a clause that follows its name."""


def discover_gpus(env: Dict[bytes, bytes], timeout_seconds: float = 30.0) -> GpuListing:
    """Return the devices in the CUDA_VISIBLE_DEVICES of `env`, or else those of nvidia-smi.

    nvidia-smi's devices are named by UUID, because CUDA may number them in another order.
    """
    if VISIBLE_DEVICES_ENV_NAME in env:
        return GpuListing(parse_visible_devices(decode_utf8(env[VISIBLE_DEVICES_ENV_NAME])))
    executable = find_executable("nvidia-smi", env)
    if not executable:
        return GpuListing([])
    try:
        listing = parse_gpu_listing(*_run_command([executable, "-L"], env, timeout_seconds))
        if not listing.gpu_ids:
            return listing
        _, modes = _run_command([executable, *_MIG_MODE_ARGUMENTS], env, timeout_seconds)
    except _CommandError as error:
        return GpuListing([], f"nvidia-smi {error}")
    # A GPU in MIG mode runs nothing by itself, even if none of its MIG devices is listed.
    mig_parent_ids = re.findall(r"^(\S+), Enabled\s*$", modes, re.MULTILINE)
    gpu_ids = [gpu_id for gpu_id in listing.gpu_ids if gpu_id not in mig_parent_ids]
    return listing._replace(gpu_ids=gpu_ids)


def parse_gpu_listing(exit_status: int, output: str) -> GpuListing:
    """Parse the result of `nvidia-smi -L`. MIG devices replace the GPU that they are part of."""
    gpu_ids: List[str] = []
    other_lines = []
    parent_id = None
    for line in filter(None, map(str.strip, output.splitlines())):
        match = _LISTED_DEVICE_PATTERN.fullmatch(line)
        if not match:
            other_lines.append(line)
            parent_id = None
            continue
        is_mig_device, gpu_id = match.groups()
        if is_mig_device and parent_id:
            gpu_ids.pop()
        parent_id = None if is_mig_device else gpu_id
        gpu_ids.append(gpu_id)
    gpu_ids = list(dict.fromkeys(gpu_ids))
    detail = other_lines[0][:200] if other_lines else ""
    if _NO_DEVICES_PATTERN.fullmatch(detail):
        return GpuListing([])
    if exit_status:
        cause = _CAUSES_BY_EXIT_STATUS.get(exit_status, f"exit status {exit_status}")
        return GpuListing(gpu_ids, f"nvidia-smi failed ({cause}){detail and ': '}{detail}")
    return GpuListing(gpu_ids, detail and f"nvidia-smi printed: {detail}")


def _run_command(
    argv: List[str], env: Dict[bytes, bytes], timeout_seconds: float
) -> Tuple[int, str]:
    """Return the exit status and the output of `argv`, or raise _CommandError."""
    import subprocess  # it is slow to import, and most nodes have no nvidia-smi

    deadline = time.monotonic() + timeout_seconds
    try:
        process = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise _CommandError(f"cannot be run: {format_error_cause(error)}") from None
    assert process.stdout
    with process.stdout:
        try:
            output = _read_output(process.stdout.fileno(), deadline)
            return process.wait(max(0, deadline - time.monotonic())), output
        except (TimeoutError, subprocess.TimeoutExpired):
            raise _CommandError(f"did not finish within {timeout_seconds:g} s") from None
        finally:
            if process.returncode is None:
                # A process that is stuck in the driver does not exit even on SIGKILL.
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)


def _read_output(fd: int, deadline: float) -> str:
    """Read `fd` to its end. Raise TimeoutError at the monotonic `deadline`."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    output = b""
    while len(output) <= _MAX_OUTPUT_BYTES:
        if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
            raise TimeoutError
        chunk = os.read(fd, 65536)
        if not chunk:
            return output.decode("utf-8", "replace")
        output += chunk
    raise _CommandError(f"printed more than {_MAX_OUTPUT_BYTES:,} bytes")

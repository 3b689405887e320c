"""What an attempt has been allocated on its node, and the variables that describe that."""

from typing import Dict

from ..shared.filesystem import decode_utf8, encode_utf8
from ..shared.gpu_ids import VISIBLE_DEVICES_ENV_NAME, parse_visible_devices
from ..shared.node_info import NodeInfo
from ..shared.protocol import ResourceGrant, StepTemplate

_CPUS_ENV_NAME = b"GRIDTUI_CPUS"
_GPUS_ENV_NAME = b"GRIDTUI_GPUS"
_THREAD_COUNT_ENV_NAMES = (b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS")


def add_step_variables(env: Dict[bytes, bytes], template: StepTemplate, node: NodeInfo) -> None:
    """Add the variables that all attempts of a step share to their inherited `env`."""
    cpu_count = b"%d" % template.cpu_count
    if template.sets_thread_counts:
        # In a subjob that submits a job, the counts that gridtui has set are not the user's.
        outer_cpu_count = env.get(_CPUS_ENV_NAME)
        for name in _THREAD_COUNT_ENV_NAMES:
            if env.get(name) in (None, b"", outer_cpu_count):
                env[name] = cpu_count
    env.pop(_GPUS_ENV_NAME, None)
    env[_CPUS_ENV_NAME] = cpu_count
    env[b"GRIDTUI_NODE"] = encode_utf8(node.name)


def add_attempt_variables(env: Dict[bytes, bytes], grant: ResourceGrant, slot_index: int) -> None:
    """Add the attempt's slot index and devices to `env`."""
    env[b"GRIDTUI_SLOT"] = b"%d" % slot_index
    add_gpu_variables(env, grant)


def add_gpu_variables(env: Dict[bytes, bytes], grant: ResourceGrant) -> None:
    """Add the devices of `grant`, if it has any, to `env`."""
    if grant.gpu_ids:
        env[VISIBLE_DEVICES_ENV_NAME] = env[_GPUS_ENV_NAME] = encode_utf8(",".join(grant.gpu_ids))


def assign_batch_gpus(grant: ResourceGrant, node: NodeInfo, slot_index: int) -> ResourceGrant:
    """Return `grant` with the part of its batch job's devices that belongs to `slot_index`."""
    gpu_ids = parse_visible_devices(decode_utf8(node.env.get(VISIBLE_DEVICES_ENV_NAME, b"")))
    first_index = slot_index * grant.gpu_count
    return grant._replace(gpu_ids=gpu_ids[first_index : first_index + grant.gpu_count])


def describe_missing_gpus(grant: ResourceGrant, slot_index: int) -> str:
    """Return an error if the attempt would have to share a device with another, or else ""."""
    if len(grant.gpu_ids) == grant.gpu_count or slot_index == 0:
        return ""
    return (
        "The batch job's CUDA_VISIBLE_DEVICES lists too few devices to divide among its subjobs. "
        "Export it in the queue's setup, or use --group-size 1."
    )

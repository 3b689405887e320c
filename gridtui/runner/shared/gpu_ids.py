"""The ids of GPUs, as CUDA_VISIBLE_DEVICES lists them: indexes, and GPU or MIG UUIDs."""

import re
from itertools import takewhile
from typing import List

VISIBLE_DEVICES_ENV_NAME = b"CUDA_VISIBLE_DEVICES"
GPU_ID_PATTERN = r"[0-9A-Za-z][0-9A-Za-z/:._-]{0,99}"
MAX_GPUS = 1024
_VISIBLE_DEVICE_PATTERN = re.compile(r"[0-9]{1,9}|(GPU|MIG)-[0-9A-Za-z/-]{1,90}")


def is_gpu_uuid(gpu_id: str) -> bool:
    """Return whether `gpu_id` identifies one device on any node, which an index does not."""
    return gpu_id.startswith(("GPU-", "MIG-"))


def parse_visible_devices(text: str) -> List[str]:
    """Return the ids in CUDA_VISIBLE_DEVICES. As in CUDA, an invalid one such as -1 ends them."""
    entries = (entry.strip() for entry in text.split(","))
    valid_ids = takewhile(_VISIBLE_DEVICE_PATTERN.fullmatch, entries)
    return list(dict.fromkeys(valid_ids))[:MAX_GPUS]

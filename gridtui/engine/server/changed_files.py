"""Warns at a rerun without `--reload` if the job's files have changed since its submit."""

import asyncio
import hashlib
import os
from contextlib import suppress

from gridtui.core.model import Job
from gridtui.engine.concurrency import run_in_transfer_pool
from gridtui.formats.text import format_list

_READ_TIMEOUT_SECONDS = 5


async def describe_changed_files(job: Job) -> list[str]:
    """Return a warning if a file that `job` was read from now has other contents."""
    paths = []
    if source := job.plan.source:
        with suppress(TimeoutError):
            async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                paths = await run_in_transfer_pool(_list_changed_paths, source.origin.file_digests)
    if not paths:
        return []
    return [
        f"{format_list(paths, 4)} {'has' if len(paths) == 1 else 'have'} changed, and job {job.id} "
        f'keeps its old definition. "gridtui rerun --reload {job.id}" applies the change.'
    ]


def _list_changed_paths(file_digests: dict[str, str]) -> list[str]:
    paths = []
    for path in filter(os.path.isfile, file_digests):
        with suppress(OSError), open(path, "rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != file_digests[path]:
                paths.append(path)
    return paths

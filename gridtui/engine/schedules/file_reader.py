"""Reads a schedule's job file in a child process, which has the environment that `add` stored."""

import asyncio
import os
import subprocess
import sys

from gridtui.core.schedules.calendar import Occurrence
from gridtui.core.schedules.schedule import Schedule
from gridtui.errors import InvalidInputError, shorten_message
from gridtui.formats.json_records import decode_record
from gridtui.protocol.responses import ScheduledJob

_TIMEOUT_SECONDS = 300


async def read_scheduled_job(schedule: Schedule, occurrence: Occurrence | None) -> ScheduledJob:
    """Return the schedule's current definition, and with `occurrence` also the job's plan.

    Raises:
        InvalidInputError: The file is unreadable or invalid.
        OSError: No process can be started.
    """
    path = schedule.definition.path
    arguments = [path, schedule.name, *map(str, occurrence or ())]
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "gridtui.client.scheduled_job", *arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=schedule.submitter.environ,
        cwd="/",
    )
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(), _TIMEOUT_SECONDS)
    except TimeoutError:
        process.kill()
        raise InvalidInputError(f"{path} was not read within {_TIMEOUT_SECONDS} s.") from None
    if process.returncode:
        message = os.fsdecode(stderr).strip() or f"Reading {path} ended with {process.returncode}."
        raise InvalidInputError(shorten_message(message))
    return decode_record(stdout, ScheduledJob)

"""Passes a waiting client's standard input to its task."""

from gridtui.core.model import Subjob
from gridtui.core.selection import resolve_subjob
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.query_handlers import find_attempt
from gridtui.protocol.requests import WriteStdinRequest
from gridtui.protocol.responses import StdinProgress

_SPOOL_WAIT_SECONDS = 2


async def handle_write_stdin(engine: Engine, request: WriteStdinRequest) -> StdinProgress:
    """Add a chunk to an attempt's input, or report the progress of the latest attempt's input."""
    subjob = resolve_subjob(str(request.job_id), engine.find_job)
    feeder = engine.stdin_feeder
    has_job_ended = subjob.step.job.status.ended_at is not None
    if not (request.attempt_number or has_job_ended or feeder.has_spool(subjob.live_attempt)):
        await feeder.wait_for_new_spool(_SPOOL_WAIT_SECONDS)
    attempt = subjob.live_attempt
    if attempt is None or request.attempt_number not in (0, attempt.number):
        consumed_bytes = _get_final_consumed_bytes(engine, subjob)
        return StdinProgress(consumed_bytes=consumed_bytes, has_attempt_ended=True)
    response = await feeder.write_chunk(attempt, request.offset, request.kind, request.data)
    if response is None:
        return StdinProgress(attempt.number)
    return StdinProgress(
        attempt_number=attempt.number,
        is_accepted=True,
        written_bytes=response.written_bytes,
        consumed_bytes=response.consumed_bytes,
    )


def _get_final_consumed_bytes(engine: Engine, subjob: Subjob) -> int:
    number = subjob.step.job.status.stdin_attempt_number
    streams = find_attempt(engine, subjob, number).trace.streams if number else None
    return streams.stdin_consumed_bytes if streams else 0

"""Sends a job's recorded timings. Clients analyse them, so a large job never blocks the engine."""

from collections.abc import AsyncGenerator

from gridtui.core.reporting.view_builders import build_job_view
from gridtui.core.selection import build_job_not_found_error, parse_job_id, resolve_job
from gridtui.core.timing.attempt_table import TimedAttempt, TimingChunk, pack_attempts
from gridtui.core.timing.outline import JobOutline
from gridtui.engine.main_loop import Engine
from gridtui.engine.storage.timing_store import build_step_outline
from gridtui.protocol.requests import GetTimingsRequest
from gridtui.protocol.responses import TimingPage


async def handle_get_timings(
    engine: Engine, request: GetTimingsRequest
) -> AsyncGenerator[TimingPage]:
    """Yield the stored pages after `request.after_position`, and then one of the live attempts."""
    job_id, store = parse_job_id(request.target_id), engine.store
    if store.timings.needs_rebuild(job_id):
        job = resolve_job(request.target_id, engine.find_job)
        with store.transaction():
            store.timings.rebuild_timings(engine.state, job)
    position = request.after_position
    while True:
        # Attempts end between pages, and would be neither stored nor live without this commit.
        engine.run_iteration()
        chunk, position = store.timings.read_page(job_id, position)
        if position >= store.timings.get_last_position(job_id):
            break
        yield _build_page(chunk, position)
    # Both are built before either is sent, so that they describe one moment.
    pages = _build_page(chunk, position), _build_final_page(engine, job_id, position)
    for page in pages:
        yield page


def _build_page(chunk: TimingChunk, position: int, outline: JobOutline | None = None) -> TimingPage:
    return TimingPage(
        data=b"".join(chunk), label_offset=len(chunk.numbers), position=position, outline=outline
    )


def _build_final_page(engine: Engine, job_id: int, position: int) -> TimingPage:
    """Return the job's outline with its live attempts. An ended job is not loaded."""
    state, store = engine.state, engine.store
    wait_periods = store.timings.list_wait_periods(job_id)
    live_attempts = []
    if job := engine.unarchived_jobs.get(job_id):
        view = build_job_view(state, job)
        steps = [build_step_outline(step.plan) for step in job.steps]
        live_attempts = state.get_live_attempts(job)
        if job.status.wait_period:
            wait_periods.append(job.status.wait_period)
    elif ended_view := store.load_ended_job_view(job_id):
        view, steps = ended_view, store.timings.list_step_outlines(job_id)
    else:
        raise build_job_not_found_error(job_id)
    outline = JobOutline(
        job=view,
        steps=steps,
        wait_periods=wait_periods,
        previous_job_id=next(iter(store.list_previous_job_ids(view.name, job_id, 1)), None),
        observed_at=state.now,
    )
    timings = (TimedAttempt(attempt, attempt.subjob.state_label) for attempt in live_attempts)
    return _build_page(pack_attempts(timings, state.nodes, state.now), position, outline)

"""Updates samples and forecasts for a query. Otherwise they are updated only for a watch."""

from gridtui.core.model import Job
from gridtui.core.monitoring.stragglers import MIN_SILENT_SECONDS
from gridtui.engine.clock import get_engine_time
from gridtui.engine.main_loop import Engine


async def update_job_usage(engine: Engine, job: Job) -> None:
    """Update the forecast of `job`, and the usage of its running subjobs."""
    if job.status.ended_at is None:
        await engine.usage_sampler.wait_for_samples(engine.state.get_live_attempts(job))
        await engine.forecaster.update_forecasts([job])
        engine.run_iteration()


async def update_active_jobs(engine: Engine) -> None:
    """Update every forecast, and sample only the attempts that could have been silent too long."""
    now = get_engine_time()
    attempts = engine.state.live_attempts.values()
    await engine.usage_sampler.wait_for_samples(
        attempt for attempt in attempts if attempt.get_running_seconds(now) >= MIN_SILENT_SECONDS
    )
    await engine.forecaster.update_forecasts(engine.state.active_jobs.values())
    engine.run_iteration()

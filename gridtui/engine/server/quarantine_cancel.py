"""Stops the work of a cancelled job that was quarantined, which no executor tracks."""

import asyncio

from gridtui.batch.dialect import SchedulerError
from gridtui.batch.scheduler_client import SchedulerClient
from gridtui.core.model import Job
from gridtui.engine.clock import get_engine_time
from gridtui.engine.concurrency import create_background_task, run_in_batch_pool
from gridtui.engine.main_loop import Engine


def stop_quarantined_work(engine: Engine, placeholder: Job) -> asyncio.Future[list[str]]:
    """Kill the attempts and batch jobs of the cancelled `placeholder`. The result is any warnings.

    Call this before the cancel is committed, which deletes the job's stored steps.
    """
    engine.scheduler.handle_placeholder_cancelled(get_engine_time(), placeholder)
    engine.node_executor.cancel_orphans()
    ids_by_tag = engine.store.submissions.list_quarantined_ids(placeholder.id)
    queues = engine.store.list_batch_queues(placeholder.id)
    clients = {SchedulerClient.from_queue(queue, placeholder.submitter.environ) for queue in queues}
    # The cancel goes on if the client disconnects.
    task = create_background_task(_cancel_batch_jobs(placeholder.id, clients, ids_by_tag))
    return asyncio.shield(task)


async def _cancel_batch_jobs(
    job_id: int, clients: set[SchedulerClient], ids_by_tag: dict[str, str]
) -> list[str]:
    if not ids_by_tag:
        return []
    cause = "its queue cannot be read from the store"
    try:
        for client in clients:
            await run_in_batch_pool(_cancel_submissions, client, ids_by_tag)
        if clients:
            return []
    except SchedulerError as error:
        cause = str(error).rstrip(".")
    submissions = ", ".join(submission_id or tag for tag, submission_id in ids_by_tag.items())
    return [
        f"The batch jobs of job {job_id} were not cancelled: {cause}. "
        f"Cancel them with your scheduler's command: {submissions}."
    ]


def _cancel_submissions(client: SchedulerClient, ids_by_tag: dict[str, str]) -> None:
    """Cancel the listed batch jobs that have one of the tags. A stored id may have been reused."""
    statuses = client.list_jobs(list(filter(None, ids_by_tag.values())))
    own_statuses = (status for status in statuses if any(tag in status.name for tag in ids_by_tag))
    client.cancel_jobs(sorted({status.submission_id for status in own_statuses}))

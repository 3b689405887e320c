"""Completes the batch queues of a new plan with what their schedulers report."""

from msgspec import structs

from gridtui.batch.scheduler_client import SchedulerClient
from gridtui.config.schema import QueueConfig
from gridtui.core.plan import JobKind, JobPlan, Submitter
from gridtui.engine.concurrency import run_in_batch_pool


async def resolve_batch_queues(plan: JobPlan, submitter: Submitter) -> JobPlan:
    """Check that each batch queue's commands exist, and add its site's array size limit."""
    resolved: dict[QueueConfig | None, QueueConfig] = {}
    for queue in {step.queue_config for step in plan.steps}:
        if queue and queue.scheduler:
            client = SchedulerClient.from_queue(queue, submitter.environ)
            await run_in_batch_pool(client.require_programs)
            if not queue.max_array_size and plan.kind is not JobKind.TASK:
                limit = await run_in_batch_pool(client.query_max_array_size)
                resolved[queue] = structs.replace(queue, max_array_size=limit)
    if not resolved:
        return plan
    steps = (
        structs.replace(step, queue_config=resolved.get(step.queue_config, step.queue_config))
        for step in plan.steps
    )
    return structs.replace(plan, steps=tuple(steps))

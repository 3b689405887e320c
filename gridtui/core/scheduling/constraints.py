"""The scheduling constraints of a subjob, and its rank among all queued subjobs."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

from gridtui.config.settings import LOCAL_NAME
from gridtui.core.model import (
    BATCH_NODE_NAME,
    ENGINE_HOST_NODE_NAME,
    ConcurrencyLimit,
    Step,
    Subjob,
)
from gridtui.core.plan import StepRole
from gridtui.core.resources import ResourceAmounts, compute_memory_share

# A rank is one integer, which compares faster than a tuple. From its high bits to its low bits it
# holds the job's priority, the job's id, the step's index, the subjob's priority and its index.
_JOB_ID_BITS = 40
_INDEX_BITS = 24
_SUBJOB_PRIORITY_BITS = 32
_MAX_JOB_PRIORITY = 256
_MAX_SUBJOB_PRIORITY = (1 << _SUBJOB_PRIORITY_BITS) - 1


class SchedulingConstraints(NamedTuple):
    """Where and when a subjob may start. Subjobs with equal constraints share a ready queue."""

    node_selector: tuple[str, ...] | str
    """The names of the eligible nodes, or the name of the queue that lists them."""
    slot_count: int = 1
    rank_count: int = 1
    """The number of equal parts of the request, each of which may be on another node."""
    memory_bytes: int = 0
    gpu_count: int = 0
    waits_for_connection: bool = False
    """Whether to wait for a node that is still connecting, instead of skipping it."""
    is_node_order_strict: bool = False
    avoided_node_name: str | None = None
    limits: tuple[ConcurrencyLimit, ...] = ()
    resource_counts: tuple[int, ...] = ()
    """The units of each named resource. Those come first in `limits`, and the others take 1."""
    step: Step | None = None
    """Set if the step needs ready queues of its own, as it excludes nodes or borrows slots."""
    takes_no_slot: bool = False

    @property
    def is_multi_node(self) -> bool:
        return self.rank_count > 1

    @property
    def is_minimal(self) -> bool:
        """Whether the request is one slot, and at most one unit of one named resource."""
        has_size = self.slot_count > 1 or self.memory_bytes or self.gpu_count
        return not has_size and self.resource_counts in ((), (1,))

    @property
    def request(self) -> ResourceAmounts:
        return ResourceAmounts(self.gpu_count, self.slot_count, self.memory_bytes)

    @property
    def rank_request(self) -> ResourceAmounts:
        """The least that one node must have available."""
        memory_bytes = compute_memory_share(self.memory_bytes, 1, self.rank_count)
        return ResourceAmounts(self.gpu_count, self.slot_count // self.rank_count, memory_bytes)

    def iter_limit_counts(self) -> Iterator[tuple[ConcurrencyLimit, int]]:
        """Yield each limit, with the number of its units that a subjob holds."""
        return zip(self.limits, chain(self.resource_counts, repeat(1)), strict=False)


def build_constraints(
    subjob: Subjob, counts_by_resource: dict[ConcurrencyLimit, int]
) -> SchedulingConstraints:
    """Return the nodes, amounts and limits that `subjob` needs, including its named resources."""
    step, plan = subjob.step, subjob.step.plan
    own_step = step if step.job.has_own_ready_queues else None
    if plan.role is not StepRole.WORK:
        return SchedulingConstraints((ENGINE_HOST_NODE_NAME,), step=own_step)
    limits = (*counts_by_resource, *step.limits)
    resource_counts = tuple(counts_by_resource.values())
    if plan.queue_config and plan.queue_config.scheduler:
        return SchedulingConstraints(
            (BATCH_NODE_NAME,), limits=limits, resource_counts=resource_counts
        )
    if plan.takes_no_slot and subjob.spec:
        return SchedulingConstraints(
            node_selector=subjob.spec.node_names,
            limits=limits,
            resource_counts=resource_counts,
            takes_no_slot=True,
        )
    # A command can be given only the devices of its own node.
    rank_count = 1 if plan.is_local or plan.settings.gpus else plan.rank_count
    required_names = () if plan.is_local else get_required_node_names(subjob)
    queue_nodes = plan.queue_config.nodes if plan.queue_config else plan.settings.queue
    is_strict = bool(required_names and subjob.spec and subjob.spec.is_node_order_strict)
    if plan.settings.failover and required_names and subjob.spec and follows_node(subjob):
        required_names = rotate_node_names(subjob.spec.node_names, required_names[0])
        is_strict = True
    return SchedulingConstraints(
        node_selector=(LOCAL_NAME,) if plan.is_local else required_names or queue_nodes,
        slot_count=plan.slot_count,
        rank_count=rank_count,
        memory_bytes=subjob.memory_bytes,
        gpu_count=plan.settings.gpus,
        waits_for_connection=bool(required_names) or rank_count > 1,
        is_node_order_strict=is_strict,
        avoided_node_name=subjob.node_name if subjob.retry_count else None,
        limits=limits,
        resource_counts=resource_counts,
        step=own_step,
    )


def get_required_node_names(subjob: Subjob) -> tuple[str, ...]:
    """Return the nodes to which this particular subjob is restricted, if any."""
    if subjob.pinned_node_name:
        return (subjob.pinned_node_name,)
    if followed_step := subjob.step.followed_step:
        node_name = followed_step.subjobs[subjob.index].node_name
        if node_name and node_name != BATCH_NODE_NAME:
            return (node_name,)
    return subjob.spec.node_names if subjob.spec else ()


def follows_node(subjob: Subjob) -> bool:
    """Return whether `subjob` is bound to the node on which its previous step has run."""
    followed_step = subjob.step.followed_step
    if followed_step is None or subjob.pinned_node_name:
        return False
    return followed_step.subjobs[subjob.index].node_name not in (None, BATCH_NODE_NAME)


def rotate_node_names(names: tuple[str, ...], first_name: str) -> tuple[str, ...]:
    """Return `first_name`, the `names` after it, and then those before it."""
    if first_name not in names:
        return (first_name, *names)
    index = names.index(first_name)
    return names[index:] + names[:index]


def compute_step_rank(step: Step) -> int:
    """Return the high bits of the rank of a step's subjobs. The lowest rank starts first."""
    override = step.job.status.priority_override
    priority = step.plan.settings.priority if override is None else override
    job_rank = (_MAX_JOB_PRIORITY - priority) << _JOB_ID_BITS | step.job.id
    return (job_rank << _INDEX_BITS | step.index) << (_SUBJOB_PRIORITY_BITS + _INDEX_BITS)


def compute_subjob_rank(subjob: Subjob) -> int:
    """Return the low bits of a subjob's rank."""
    priority = subjob.spec.priority if subjob.spec else 0
    return (_MAX_SUBJOB_PRIORITY - priority) << _INDEX_BITS | subjob.index

"""Explains which of its requests a queued subjob waits for, and who holds it."""

from collections.abc import Iterable

from gridtui.core.model import Attempt, Node
from gridtui.core.resources import ResourceAmounts
from gridtui.core.scheduling.capacity import allocate_slots, format_amounts
from gridtui.core.scheduling.constraints import SchedulingConstraints
from gridtui.formats.nodesets import fold_node_names
from gridtui.formats.text import format_count, format_list
from gridtui.runner.shared.sizes import format_memory_sizes

_MAX_LISTED_HOLDERS = 4


def explain_partly_held_resource(constraints: SchedulingConstraints) -> str | None:
    """Return which named resource has too few units free, although it is not full."""
    for limit, count in constraints.iter_limit_counts():
        if 0 < limit.free_count < count:
            holders = _describe_holders(limit.holders, "the rest")
            requirement = f"it needs {count} of resource {limit.name}"
            return f"{requirement}, which has {limit.free_count} free{holders}"
    return None


def explain_memory_or_gpus(constraints: SchedulingConstraints, nodes: list[Node]) -> str | None:
    """Return what a request for memory or GPUs lacks on `nodes`, which are all connected."""
    if not constraints.memory_bytes and not constraints.gpu_count:
        return None
    request = constraints.request
    if allocations := allocate_slots(constraints, nodes, lambda node: node.free_amounts):
        names = fold_node_names(node.name for node, _ in allocations)
        return f"what it needs is free on {names}, but reserved for an earlier subjob"
    if constraints.is_multi_node:
        names = fold_node_names(node.name for node in nodes)
        ranks = f"{constraints.rank_count} ranks of {format_amounts(constraints.rank_request)}"
        return f"it needs {ranks} on {names}, and fewer fit now"
    node = min(nodes, key=lambda node: _measure_shortage(request, node.free_amounts))
    return _explain_node_shortage(request, node)


def _measure_shortage(request: ResourceAmounts, free: ResourceAmounts) -> float:
    """Return the sum of the fractions of `request` that are missing."""
    pairs = zip(request.subtract_amounts(free), request, strict=True)
    return sum(missing / requested for missing, requested in pairs if missing)


def _explain_node_shortage(request: ResourceAmounts, node: Node) -> str:
    free = node.free_amounts
    holders: Iterable[Attempt]
    if request.gpu_count > free.gpu_count:
        needed, available = format_count(request.gpu_count, "GPU"), str(free.gpu_count or "")
        if node.gpus is None:
            failure = node.gpu_error and f"cannot list its devices: {node.gpu_error}"
            return f"it needs {needed}; {node.name} {failure or 'is listing its devices'}"
        holders = (gpu.holder for gpu in [*node.gpus, *node.held_gpus] if gpu.holder)
    elif request.memory_bytes > free.memory_bytes:
        needed, available = format_memory_sizes(request.memory_bytes, free.memory_bytes)
        available = available if free.memory_bytes else ""
        holders = (attempt for attempt in node.slots_by_attempt if attempt.memory_bytes)
    else:
        needed, available = format_count(request.slot_count, "slot"), str(free.slot_count or "")
        holders = node.slots_by_attempt
    suffix = _describe_holders(holders, "the rest" if available else "all")
    return f"it needs {needed}; {node.name} has {available or 'none'} free{suffix}"


def _describe_holders(attempts: Iterable[Attempt], share: str) -> str:
    """Return a clause such as ", and 7.a holds the rest", or "" if there are no `attempts`."""
    subjob_ids = list(dict.fromkeys(attempt.subjob.id for attempt in attempts))
    if not subjob_ids:
        return ""
    verb = "holds" if len(subjob_ids) == 1 else "hold"
    return f", and {format_list(subjob_ids, _MAX_LISTED_HOLDERS)} {verb} {share}"

"""Fits a subjob's request to nodes, and describes a request that can never fit."""

import sys
from collections.abc import Callable, Iterable

from gridtui.core.model import Node
from gridtui.core.resources import ResourceAmounts
from gridtui.core.scheduling.constraints import SchedulingConstraints
from gridtui.formats.text import format_count
from gridtui.runner.shared.sizes import format_memory_size, format_memory_sizes

type SlotAllocations = tuple[tuple[Node, int], ...]

_UNKNOWN_AMOUNT = sys.maxsize


def count_fitting_slots(constraints: SchedulingConstraints, amounts: ResourceAmounts) -> int:
    """Return how many of one subjob's slots fit into `amounts`, in whole ranks."""
    if constraints.gpu_count > amounts.gpu_count:
        return 0
    rank_count = constraints.rank_count
    cpus_per_rank = constraints.slot_count // rank_count
    fitting_count = min(rank_count, amounts.slot_count // cpus_per_rank)
    if constraints.memory_bytes:
        memory_count = amounts.memory_bytes * rank_count // constraints.memory_bytes
        fitting_count = min(fitting_count, memory_count)
    return fitting_count * cpus_per_rank


def allocate_slots(
    constraints: SchedulingConstraints,
    nodes: Iterable[Node],
    get_amounts: Callable[[Node], ResourceAmounts],
) -> SlotAllocations | None:
    """Place one subjob on the first of `nodes` whose amounts suffice, or return None."""
    missing_count = constraints.slot_count
    allocations: list[tuple[Node, int]] = []
    for node in nodes:
        if slot_count := min(missing_count, count_fitting_slots(constraints, get_amounts(node))):
            allocations.append((node, slot_count))
            missing_count -= slot_count
            if not missing_count:
                return tuple(allocations)
    return None


def get_max_capacity(node: Node) -> ResourceAmounts:
    """Return the size of `node`, in which an amount that is not known yet is unlimited."""
    return ResourceAmounts(
        gpu_count=_UNKNOWN_AMOUNT if node.gpus is None else len(node.gpus),
        slot_count=node.slot_count or _UNKNOWN_AMOUNT,
        memory_bytes=node.memory_bytes or _UNKNOWN_AMOUNT,
    )


def _get_working_capacity(node: Node) -> ResourceAmounts:
    """Return the size of `node`, less what its stalled attempts hold."""
    amounts = get_max_capacity(node)
    for attempt in node.slots_by_attempt:
        if attempt.is_stalled:
            amounts = amounts.subtract_amounts(attempt.get_held_amounts(node))
    return amounts


def may_ever_fit(constraints: SchedulingConstraints, nodes: Iterable[Node]) -> bool:
    """Return whether `nodes` could run the subjob if they were idle, as far as is known."""
    return allocate_slots(constraints, nodes, get_max_capacity) is not None


def is_node_too_small(constraints: SchedulingConstraints, node: Node) -> bool:
    """Return whether it is certain that `node` can never run any rank of the subjob."""
    return not count_fitting_slots(constraints, get_max_capacity(node))


def list_usable_nodes(constraints: SchedulingConstraints, nodes: list[Node]) -> list[Node]:
    """Return those of the eligible `nodes` on which a subjob with `constraints` may start.

    A node that its step has excluded, or on which its last attempt failed, is used only if the
    others are too small, or are occupied by stalled attempts.
    """

    def prefer_nodes(preferred: list[Node], fallback: list[Node]) -> list[Node]:
        has_capacity = allocate_slots(constraints, preferred, _get_working_capacity)
        return preferred if has_capacity else fallback

    usable = [node for node in nodes if node.is_usable]
    if not constraints.is_minimal:
        usable = [node for node in usable if not is_node_too_small(constraints, node)]
    if constraints.step and constraints.step.launch_faults:
        launch_faults = constraints.step.launch_faults.items()
        faults = {node: fault for node, fault in launch_faults if fault.is_active}
        usable = [node for node in usable if not (node in faults and faults[node].is_blocking)]
        usable = prefer_nodes([node for node in usable if node not in faults], usable)
    if (name := constraints.avoided_node_name) and not constraints.is_multi_node:
        usable = prefer_nodes([node for node in usable if node.name != name], usable)
    return usable[:1] if constraints.is_node_order_strict else usable


def describe_shortage(constraints: SchedulingConstraints, nodes: list[Node]) -> str | None:
    """Return why a subjob can never start on `nodes`, if that is already certain."""
    if not nodes:
        return f"queue {constraints.node_selector} has no nodes"
    for limit, count in constraints.iter_limit_counts():
        if count > limit.capacity:
            return (
                f"it needs {count} of resource {limit.name}, and [resources] gives {limit.capacity}"
            )
    if may_ever_fit(constraints, nodes):
        return None
    request = constraints.request
    gpu_counts, slot_counts, memory_sizes = zip(*map(get_max_capacity, nodes), strict=True)
    combine = sum if constraints.is_multi_node else max
    if request.gpu_count > max(gpu_counts):
        needed, available = format_count(request.gpu_count, "GPU"), str(max(gpu_counts))
        if not max(gpu_counts):
            return f"it needs {needed}, and none of its nodes has one"
    elif request.slot_count > combine(slot_counts):
        needed, available = format_count(request.slot_count, "slot"), str(combine(slot_counts))
    elif request.memory_bytes > combine(memory_sizes):
        size, available = format_memory_sizes(request.memory_bytes, combine(memory_sizes))
        needed = f"{size} of memory"
    elif constraints.is_multi_node:
        rank_request = format_amounts(constraints.rank_request)
        return f"its nodes cannot hold {constraints.rank_count} ranks of {rank_request} each"
    else:
        return f"it needs {format_amounts(request)}, and no node has all of that"
    if constraints.is_multi_node:
        return f"it needs {needed}, and its nodes have {available} in all"
    return f"it needs {needed}, and no node has more than {available}"


def format_amounts(amounts: ResourceAmounts) -> str:
    """Format the amounts that are not 0, such as "4 slots, 6G and 1 GPU"."""
    texts = [
        format_count(amounts.slot_count, "slot") if amounts.slot_count else "",
        format_memory_size(amounts.memory_bytes) if amounts.memory_bytes else "",
        format_count(amounts.gpu_count, "GPU") if amounts.gpu_count else "",
    ]
    *others, last = filter(None, texts)
    return f"{', '.join(others)} and {last}" if others else last

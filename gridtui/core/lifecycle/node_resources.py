"""Accounts for the memory and GPUs that attempts hold on their nodes."""

from gridtui.core.model import Attempt
from gridtui.core.scheduling.scheduler_state import SchedulerState


def acquire_memory_and_gpus(state: SchedulerState, attempt: Attempt) -> None:
    """Register `attempt` as the holder of its `memory_bytes` and its `gpu_ids`."""
    for node_name, _ in attempt.slot_allocations:
        state.nodes[node_name].used_memory_bytes += attempt.get_memory_share(node_name)
    node = state.nodes[attempt.node_name]
    for gpu_id in attempt.gpu_ids:
        gpu = state.get_or_create_gpu(node, gpu_id)
        gpu.holder = attempt
        node.held_gpus[gpu] = None
        state.effects.nodes_with_usage_change |= gpu.nodes


def release_memory_and_gpus(state: SchedulerState, attempt: Attempt) -> None:
    for node_name, _ in attempt.slot_allocations:
        state.nodes[node_name].used_memory_bytes -= attempt.get_memory_share(node_name)
    node = state.nodes[attempt.node_name]
    for gpu_id in attempt.gpu_ids:
        gpu = state.get_or_create_gpu(node, gpu_id)
        gpu.holder = None
        del node.held_gpus[gpu]
        for other in gpu.nodes:
            state.mark_slots_available(other)

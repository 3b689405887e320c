"""The move operation, which assigns subjobs that have not started to other nodes."""

from collections import Counter
from functools import cache
from itertools import count, groupby
from operator import attrgetter

from msgspec import structs

from gridtui.core.lifecycle.step_transitions import advance_steps, update_pending_states
from gridtui.core.model import BATCH_NODE_NAME, ENGINE_HOST_NODE_NAME, Subjob
from gridtui.core.operations.request import OperationRequest
from gridtui.core.scheduling.capacity import describe_shortage, list_usable_nodes, may_ever_fit
from gridtui.core.scheduling.constraints import SchedulingConstraints, rotate_node_names
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.core.selection import Selection
from gridtui.core.states import PENDING_STATES, SubjobState
from gridtui.core.subjob_ranges import isolate_members
from gridtui.errors import InvalidInputError
from gridtui.formats.text import format_count, format_list

type Destinations = dict[Subjob, str]
"""The node to which each subjob moves."""


def plan_move(
    state: SchedulerState, request: OperationRequest, selection: Selection
) -> Destinations:
    """Return where the selected subjobs go, or raise InvalidInputError.

    This changes nothing, except that it splits each range whose members go to different nodes.
    """
    if request.node_name in ("", ENGINE_HOST_NODE_NAME, BATCH_NODE_NAME):
        raise InvalidInputError(f'"{request.node_name}" is not the name of a node.')
    planner = _MovePlanner(state, request)
    sources = planner.select_sources(selection)
    destinations: Destinations = {}
    for subjob in sorted(sources, key=attrgetter("step.index")):
        if destination := destinations.get(_get_predecessor(subjob) or subjob):
            destinations[subjob] = destination
        else:
            destinations |= planner.choose_destinations(subjob, sources[subjob])
    return destinations


def move_subjobs(state: SchedulerState, destinations: Destinations) -> None:
    """Pin each subjob to its destination. A prefetched attempt is revoked."""
    for subjob, node_name in destinations.items():
        # A later step of a data id keeps following the earlier one, wherever that runs.
        subjob.pinned_node_name = "" if _get_predecessor(subjob) in destinations else node_name
        state.effects.dirty_subjobs[subjob.change_key] = None
    for step, subjobs in groupby(destinations, attrgetter("step")):
        update_pending_states(state, step, subjobs)
        advance_steps(state, [step])


def describe_move(destinations: Destinations) -> str:
    """Return a phrase such as "moved 3 subjobs to n2, 1 subjob to n3"."""
    counts = Counter[str]()
    for subjob, node_name in destinations.items():
        counts[node_name] += subjob.count
    parts = [f"{format_count(total, 'subjob')} to {name}" for name, total in counts.items()]
    return f"moved {format_list(parts, 8)}"


def _get_predecessor(subjob: Subjob) -> Subjob | None:
    followed_step = subjob.step.followed_step
    return followed_step.subjobs[subjob.index] if followed_step else None


class _MovePlanner:
    """Selects the subjobs of one request, and chooses their nodes."""

    def __init__(self, state: SchedulerState, request: OperationRequest) -> None:
        self._state = state
        self._request = request
        self._rotation = count()
        self._list_awaited_names = cache(self._compute_awaited_names)

    def select_sources(self, selection: Selection) -> dict[Subjob, tuple[str, ...]]:
        """Return each subjob to move, with the nodes that it waits for now."""
        pending = [subjob for subjob in selection.subjobs if subjob.state in PENDING_STATES]
        if not pending:
            raise _build_nothing_pending_error(selection)
        movable = [subjob for subjob in pending if subjob.step.plan.can_change_node]
        if not movable:
            raise InvalidInputError(
                f"{pending[0].id} cannot be moved, as it runs on this machine or on a batch queue."
            )
        sources = {subjob: self._get_source_names(subjob) for subjob in movable}
        if source_name := self._request.source_node_name:
            sources = {subjob: names for subjob, names in sources.items() if source_name in names}
            if not sources:
                raise InvalidInputError(
                    f"There is nothing to move: no subjob of {selection.subject} waits for "
                    f"{source_name}."
                )
        elif selection.is_whole_job and not self._request.node_name:
            # The subjobs on working nodes may need what earlier steps left there.
            unplaceable = {
                subjob: names
                for subjob, names in sources.items()
                if not any(self._state.get_or_create_node(name).is_usable for name in names)
            }
            sources = unplaceable or sources
        return sources

    def _get_source_names(self, subjob: Subjob) -> tuple[str, ...]:
        if attempt := subjob.live_attempt:
            return (attempt.node_name,)
        predecessor = _get_predecessor(subjob)
        if predecessor and predecessor.state in PENDING_STATES and not subjob.pinned_node_name:
            return self._get_source_names(predecessor)
        return self._list_awaited_names(self._state.get_constraints(subjob))

    def _compute_awaited_names(self, constraints: SchedulingConstraints) -> tuple[str, ...]:
        nodes = self._state.get_eligible_nodes(constraints)
        return tuple(node.name for node in list_usable_nodes(constraints, nodes) or nodes)

    def choose_destinations(self, subjob: Subjob, source_names: tuple[str, ...]) -> Destinations:
        """Give each member of `subjob` the requested node, or the next usable one of its own."""
        state, request = self._state, self._request
        own_names = state.get_own_node_names(subjob)
        if request.node_name:
            self._validate_destination(subjob, request.node_name, own_names)
            return {subjob: request.node_name}
        source_name = request.source_node_name or next(iter(source_names), "")
        constraints = state.get_constraints(subjob)
        nodes = map(state.get_or_create_node, rotate_node_names(own_names, source_name)[1:])
        names = [
            node.name for node in nodes if node.is_usable and may_ever_fit(constraints, [node])
        ]
        if not names:
            raise InvalidInputError(
                f"{subjob.id} has no usable node other than {source_name}.",
                "Name a node with --to.",
            )
        has_order = subjob.spec and subjob.spec.node_names and not subjob.spec.is_node_group
        if has_order or len(names) == 1:
            return {subjob: names[0]}
        # The nodes of a queue or a group have no order of preference, so they share the subjobs.
        members = isolate_members([subjob])
        return {member: names[next(self._rotation) % len(names)] for member in members}

    def _validate_destination(
        self, subjob: Subjob, node_name: str, own_names: tuple[str, ...]
    ) -> None:
        if self._request.requires_own_node and node_name not in own_names:
            raise InvalidInputError(
                f"{node_name} is not one of the nodes of {subjob.id}: {format_list(own_names, 8)}."
            )
        state = self._state
        constraints = state.get_constraints(structs.replace(subjob, pinned_node_name=node_name))
        if cause := describe_shortage(constraints, state.get_eligible_nodes(constraints)):
            raise InvalidInputError(f"{subjob.id} cannot run on {node_name}: {cause}.")


def _build_nothing_pending_error(selection: Selection) -> InvalidInputError:
    subject = selection.subject
    hint = f'"gridtui rerun --node NODE {subject}" runs ended subjobs elsewhere.'
    if any(subjob.state is SubjobState.UNKNOWN for subjob in selection.subjobs):
        hint = f'An unknown subjob may be running. Run "gridtui give-up {subject}", then rerun it.'
    return InvalidInputError(
        f"There is nothing to move: no subjob of {subject} is still to start.", hint
    )

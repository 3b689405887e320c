"""Splits and expands ranges, by which a million subjobs that have not started take one object.

A *range* is a `Subjob` whose `count` is over 1. It stands for that many consecutive numbered
subjobs, its *members*, which have had no attempt and are equal in all but their index. A transition
of a range applies to all of its members.

A member gets an object of its own when it is dispatched or named. Such a split changes nothing that
a client or the store can see. The old object keeps its index and covers fewer members, so a list
of objects that was made before a split no longer covers the rest.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from heapq import heappush
from itertools import islice
from operator import attrgetter

from msgspec import structs

from gridtui.core.model import IndexRange, Step, Subjob
from gridtui.formats.text import format_list

_get_index = attrgetter("index")
_get_count = attrgetter("count")


def count_members(subjobs: Iterable[Subjob]) -> int:
    """Return the number of subjobs that `subjobs` stand for."""
    return sum(map(_get_count, subjobs))


def freeze_ranges(subjobs: Iterable[Subjob]) -> list[Subjob]:
    """Return `subjobs` with a read-only copy of each range, which no later split affects."""
    return [subjob if subjob.count == 1 else structs.replace(subjob) for subjob in subjobs]


def iter_members(subjobs: Iterable[Subjob]) -> Iterator[Subjob]:
    """Iterate over single subjobs. Those of a range are read-only copies, in its present state."""
    return _iter_frozen_members(freeze_ranges(subjobs))


def _iter_frozen_members(subjobs: list[Subjob]) -> Iterator[Subjob]:
    for subjob in subjobs:
        if subjob.count == 1:
            yield subjob
        else:
            for index in range(subjob.index, subjob.stop_index):
                yield structs.replace(subjob, index=index, count=1)


def format_subjob_ids(subjobs: list[Subjob], max_count: int) -> str:
    """Format the IDs of the members of `subjobs`, as in "7.0 7.1 and 98 more"."""
    ids = [member.id for member in islice(iter_members(subjobs[:max_count]), max_count)]
    return format_list(ids, max_count, separator=" ", item_count=count_members(subjobs))


def resolve_ranges(items: Iterable[Subjob | IndexRange]) -> list[Subjob]:
    """Return the subjobs of `items` and the objects that now cover each IndexRange, once each."""
    subjobs: dict[Subjob, None] = {}
    for item in items:
        if isinstance(item, Subjob):
            subjobs[item] = None
        elif item.start < item.step.subjob_count:
            first = _find_position(item.step, item.start)
            last = _find_position(item.step, item.stop - 1)
            subjobs |= dict.fromkeys(item.step.subjobs[first : last + 1])
    return list(subjobs)


def find_subjob(step: Step, name: str) -> Subjob | None:
    """Return the single subjob of `step` that is called `name`, if there is one."""
    if step.is_numbered:
        is_index = name.isascii() and name.isdigit() and len(name) < 10
        if is_index and int(name) < step.subjob_count:
            return isolate_subjob(step, int(name))
        return None
    if step.subjobs_by_name is None:
        step.subjobs_by_name = {subjob.name: subjob for subjob in step.subjobs}
    return step.subjobs_by_name.get(name)


def isolate_subjob(step: Step, index: int) -> Subjob:
    """Return an object for the subjob at `index` alone."""
    return isolate_range(step, index, index + 1)[0]


def isolate_range(step: Step, start: int, stop: int) -> list[Subjob]:
    """Return objects that cover exactly `range(start, stop)`, or raise IndexError."""
    if not 0 <= start < stop <= step.subjob_count:
        raise IndexError(f"step {step.name} has no subjobs {start} to {stop - 1}")
    first_position = _split_before(step, start)
    stop_position = _split_before(step, stop)
    return step.subjobs[first_position:stop_position]


def isolate_members(subjobs: list[Subjob]) -> list[Subjob]:
    """Give each member of `subjobs` an object of its own, and return those objects."""
    members = []
    for subjob in subjobs:
        members.append(subjob)
        if subjob.count > 1:
            step, indexes = subjob.step, range(subjob.index + 1, subjob.stop_index)
            others = [_copy_part(subjob, index, 1) for index in indexes]
            position = _find_position(step, subjob.index) + 1
            step.subjobs[position:position] = others
            subjob.count = 1
            members += others
    return members


def dequeue_members(subjob: Subjob, max_count: int) -> list[Subjob]:
    """Take up to `max_count` first members of `subjob` from its ready queue, as single subjobs."""
    if subjob.count > max_count:
        _split_before(subjob.step, subjob.index + max_count)
    subjob.queue_entry = None
    return isolate_members([subjob])


def _find_position(step: Step, index: int) -> int:
    """Return the position in `step.subjobs` of the object that covers `index`."""
    subjobs = step.subjobs
    if index >= subjobs[-1].index:
        return len(subjobs) - 1
    return bisect_right(subjobs, index, key=_get_index) - 1


def _split_before(step: Step, index: int) -> int:
    """Make an object begin at `index`, unless that is the step's end, and return its position."""
    position = _find_position(step, index)
    subjob = step.subjobs[position]
    if subjob.index == index:
        return position
    if rest_count := subjob.stop_index - index:
        step.subjobs.insert(position + 1, _copy_part(subjob, index, rest_count))
        subjob.count -= rest_count
    return position + 1


def _copy_part(subjob: Subjob, index: int, count: int) -> Subjob:
    """Return an object for later members of the range `subjob`, in the same ready queue."""
    part = structs.replace(subjob, index=index, count=count)
    if subjob.queue_entry and subjob.queue_heap is not None:
        # The lowest bits of a rank are the index.
        part.queue_entry = subjob.queue_entry[0] + index - subjob.index, part
        heappush(subjob.queue_heap, part.queue_entry)
    return part

"""The parser of placement files, which list the nodes that hold each partition of a data set."""

from gridtui.formats.placement.checker import PlacementChecker
from gridtui.formats.placement.document import PlacementDocument, parse_placement
from gridtui.formats.placement.model import (
    MAX_PLACEMENT_BYTES,
    MAX_PLACEMENT_LINES,
    MAX_PLACEMENT_NODES,
    PlacementEntry,
)

__all__ = [
    "MAX_PLACEMENT_BYTES",
    "MAX_PLACEMENT_LINES",
    "MAX_PLACEMENT_NODES",
    "PlacementChecker",
    "PlacementDocument",
    "PlacementEntry",
    "parse_placement",
]

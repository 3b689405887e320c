"""The table of one job's failures, grouped by cause."""

from gridtui.console.text.filter_query import quote_filter_value
from gridtui.console.text.formatting import (
    STATE_MARKERS,
    StyledLine,
    join_parts,
    make_line,
    measure_width,
)
from gridtui.console.widgets.table import Column, Table
from gridtui.core.reporting.views import FailureGroup, normalize_failure_reason
from gridtui.core.states import TERMINAL_STATES, SubjobState
from gridtui.formats.nodesets import fold_node_names

type FailureCauseKey = tuple[str, str, str]
"""The state label, reason and masked last line that the subjobs of a failure group share."""

_MAX_ALIGNED_WIDTH = 40
"""A longer reason displaces its own row's nodes and examples, and is not truncated for them."""


class FailureCauseTable(Table[FailureCauseKey]):
    """A table with one row for each distinct cause of failure in a job."""

    def __init__(self) -> None:
        columns: list[Column[FailureCauseKey]] = [
            Column("", self._format_count),
            Column("", self._format_cause),
        ]
        super().__init__("Failures", "causes", columns)
        self._causes: dict[FailureCauseKey, FailureGroup] = {}
        self._node_sets: dict[FailureCauseKey, str] = {}
        self._aligned_width = 0

    @property
    def filter_query(self) -> str:
        """The filter query that selects the subjobs of the cause at the cursor."""
        state_label, reason, line_pattern = self.current_key or ("none", "", "")
        cause = quote_filter_value(normalize_failure_reason(reason, None))
        query = f"state:{state_label} cause:{cause}"
        has_lines = any(key[2] for key in self._causes if key[0] == state_label)
        return f"{query} line:{quote_filter_value(line_pattern)}" if has_lines else query

    def set_causes(self, causes: list[FailureGroup]) -> None:
        """Replace the rows with `causes`."""
        self._causes = {
            (cause.state_label, cause.reason, cause.line_pattern): cause for cause in causes
        }
        self._node_sets = {
            key: fold_node_names(cause.node_names) for key, cause in self._causes.items()
        }
        widths = (measure_width(self._format_reason(key)) for key in self._causes)
        self._aligned_width = min(max(widths, default=0), _MAX_ALIGNED_WIDTH)
        self.set_row_keys(list(self._causes))

    def _format_count(self, key: FailureCauseKey) -> StyledLine:
        cause = self._causes[key]
        glyph, style_name = STATE_MARKERS[cause.state_label]
        return [(f"{glyph} {cause.subjob_count:,}", f"{style_name} bold")]

    def _format_cause(self, key: FailureCauseKey) -> StyledLine:
        reason = self._format_reason(key)
        padding = (" " * (self._aligned_width - measure_width(reason)), "")
        return join_parts([[*reason, padding], self._format_nodes_and_examples(key)])

    def _format_reason(self, key: FailureCauseKey) -> StyledLine:
        cause = self._causes[key]
        is_consequence = cause.state in (SubjobState.CANCELLED, SubjobState.SKIPPED)
        if cause.last_line:
            return [*make_line(f"{cause.reason}: ", "muted"), *make_line(cause.last_line)]
        label = cause.state_label
        text = cause.reason or label
        if cause.reason and cause.state not in TERMINAL_STATES:
            text = f"{label}: {text}"
        return make_line(text, "muted" if is_consequence else "")

    def _format_nodes_and_examples(self, key: FailureCauseKey) -> StyledLine:
        names = [subjob_id.split(".", 1)[-1] for subjob_id in self._causes[key].example_ids]
        node_set = self._node_sets[key]
        location = make_line(f"on {node_set}" if node_set else None)
        shared = make_line(self._causes[key].format_shared_parameters() or None, "warning")
        return join_parts([shared, location, make_line(", ".join(names), "muted")])

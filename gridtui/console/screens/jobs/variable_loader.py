"""Loads the pseudo-variables of all of a job's subjobs, so that their columns can be sorted."""

from collections.abc import Callable
from itertools import islice

from gridtui.console.context import ContextConsumer
from gridtui.console.screens.jobs.subjob_model import SubjobTableModel
from gridtui.console.state.workers import BackgroundFetcher
from gridtui.core.reporting.views import SubjobView
from gridtui.protocol.responses import AttemptDetailView

MAX_SUBJOB_COUNT = 10_000
"""The largest job that can be sorted by a pseudo-variable. The engine computes each on request."""
_BATCH_SIZE = 100
"""Subjobs in one request, which is few enough not to delay the engine's other clients."""

type _Revision = tuple[str, int, float | None]
type _Batch = tuple[SubjobTableModel, dict[str, _Revision], list[AttemptDetailView]]


class VariableLoader:
    """Keeps one model's `variable_values` current. `on_change` is called after each batch.

    The loader and its fetcher form a reference cycle, so it must not store the model, whose rows
    would then stay in memory until a full garbage collection.
    """

    def __init__(self, owner: ContextConsumer, on_change: Callable[[], None]) -> None:
        self._owner = owner
        self._on_change = on_change
        self._fetcher = BackgroundFetcher(owner, self._handle_batch)
        self._variable_name = ""
        self._loaded_revisions: dict[str, _Revision] = {}

    def load_values(self, model: SubjobTableModel, variable_name: str) -> str:
        """Request the next batch of missing or outdated values. Return the status to display."""
        if model.subjob_count > MAX_SUBJOB_COUNT:
            return f"not sorted: over {MAX_SUBJOB_COUNT:,} subjobs"
        if variable_name != self._variable_name:
            self._variable_name = variable_name
            self._loaded_revisions.clear()
            model.variable_values.clear()
        rows = (row for step in model.steps.values() for row in step.rows)
        stale_rows = (
            row for row in rows if self._loaded_revisions.get(row.id) != _get_revision(row)
        )
        if revisions := {row.id: _get_revision(row) for row in islice(stale_rows, _BATCH_SIZE)}:
            client = self._owner.context.engine_state.client
            self._fetcher.fetch_if_changed(
                (variable_name, revisions),
                lambda: (model, revisions, client.inspect_subjobs(*revisions)),
            )
        return "sorting…" if len(self._loaded_revisions) < model.subjob_count else ""

    def _handle_batch(self, batch: _Batch) -> None:
        model, revisions, details = batch
        self._loaded_revisions |= revisions
        model.variable_values |= {
            detail.subjob.id: detail.variables.get(self._variable_name, "") for detail in details
        }
        model.version += 1
        self._on_change()


def _get_revision(row: SubjobView) -> _Revision:
    """Return the fields of `row` that change when one of its pseudo-variables may have."""
    return row.state, row.attempt_count, row.started_at

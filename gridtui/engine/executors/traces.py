"""Stores the traces of live attempts, so that a later engine knows their files without the node."""

import asyncio
import contextlib
import sqlite3

from gridtui.core.model import BATCH_NODE_NAME, Attempt
from gridtui.core.scheduling.scheduler_state import SchedulerState
from gridtui.engine.executors.runner_messages import RunnerMessageHandler
from gridtui.engine.storage.store import Store
from gridtui.runner.shared.protocol import AttemptTrace

# Saving periodically avoids a write for each short subjob.
_CHECKPOINT_INTERVAL_SECONDS = 1.0


class TraceCheckpointer:
    """Periodically saves the traces that have changed, and restores them at start-up."""

    def __init__(self, state: SchedulerState, handler: RunnerMessageHandler, store: Store) -> None:
        self._state = state
        self._handler = handler
        self._store = store
        self._saved_traces: dict[Attempt, AttemptTrace] = {}

    def restore_traces(self) -> None:
        for attempt in self._list_node_attempts():
            record = self._store.load_attempt_history(attempt.subjob, attempt.number)
            # The record may belong to a requeued attempt that had the same number.
            if record and record.attempt.id == attempt.id:
                self._handler.live_traces[attempt.id] = record.account, record.result.trace

    async def run_checkpoint_loop(self) -> None:
        while True:
            await asyncio.sleep(_CHECKPOINT_INTERVAL_SECONDS)
            self.save_traces()

    def save_traces(self) -> None:
        """Store the changed traces of live node attempts. A store error is ignored."""
        reported = self._handler.live_traces
        traces = {
            attempt: reported[attempt.id][1]
            for attempt in self._list_node_attempts()
            if attempt.id in reported
        }
        records = [
            (attempt.subjob, self._handler.build_history_record(attempt, attempt.subjob.state, ""))
            for attempt, trace in traces.items()
            if trace is not self._saved_traces.get(attempt)
        ]
        with contextlib.suppress(sqlite3.Error):
            if records:
                with self._store.transaction():
                    self._store.write_attempts(records)
            self._saved_traces = traces

    def _list_node_attempts(self) -> list[Attempt]:
        """Return the live attempts, except those of batch jobs, whose traces are in the spool."""
        nodes = (node for node in self._state.nodes.values() if node.name != BATCH_NODE_NAME)
        return [attempt for node in nodes for attempt in node.attempts]

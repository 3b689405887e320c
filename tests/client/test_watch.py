"""A watch reconnects after an error, and optionally resumes after its last event."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from gridtui.client.watch import ReconnectingWatch
from gridtui.errors import EngineUnavailableError
from gridtui.protocol.requests import WatchRequest


class DisconnectingClient:
    """A fake client whose every connection delivers two updates, and then fails."""

    def __init__(self):
        self.requests = []

    def watch_changes(self, request):
        self.requests.append(request)
        return closing(self._iter_updates())

    def _iter_updates(self):
        yield SimpleNamespace(events=[SimpleNamespace(id=7)])
        yield SimpleNamespace(events=[])
        raise EngineUnavailableError("disconnected")


@pytest.mark.parametrize(("replay", "expected_event_id"), [(True, 7), (False, None)])
def test_watch_reconnects_with_new_snapshot(replay, expected_event_id):
    client = DisconnectingClient()
    errors = []
    updates = iter(
        ReconnectingWatch(client, WatchRequest(), errors.append, replay_missed_events=replay)
    )
    assert [next(updates)[1] for _ in range(3)] == [True, False, True]
    assert [error.message for error in errors] == ["disconnected"]
    assert [request.after_event_id for request in client.requests] == [None, expected_event_id]


def test_close_ends_iteration_without_reconnecting():
    client = DisconnectingClient()
    watch = ReconnectingWatch(
        client, WatchRequest(), lambda _: watch.close(), retry_delay_seconds=600
    )
    assert len(list(watch)) == 2
    assert len(client.requests) == 1

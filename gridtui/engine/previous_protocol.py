"""Compatibility with a runner of the previous protocol version, which has outlived an upgrade.

Such a runner is given no new attempts. It exits only once the engine has fetched its results.
"""

from collections.abc import Iterable

from gridtui.runner.shared import protocol
from gridtui.runner.shared.framing import RunnerMessage

PREVIOUS_PROTOCOL_VERSION = 1
_FIELD_COUNTS: dict[type, int] = {
    protocol.PrefetchLimit: 2,
    protocol.CancelRequest: 3,
    protocol.RevokeRequest: 1,
    protocol.ResultAck: 1,
    protocol.FileReadRequest: 4,
    protocol.HealthCheckRequest: 2,
    protocol.Ping: 1,
    protocol.ResultsCommitted: 2,
    protocol.RetainInputs: 1,
    protocol.TransferRequest: 4,
    protocol.FileChunk: 8,
    protocol.WindowUpdate: 1,
    protocol.TransferAbort: 1,
}


def downgrade_messages(messages: Iterable[RunnerMessage]) -> list[RunnerMessage]:
    """Return `messages` without the types and trailing fields that the previous version lacks."""
    return [
        tuple.__new__(type(message), message[:field_count])
        for message in messages
        if (field_count := _FIELD_COUNTS.get(type(message)))
    ]

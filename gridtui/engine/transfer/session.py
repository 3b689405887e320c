"""Runs the file transfers of one runner connection, in both directions."""

import asyncio
import logging

from gridtui.core.model import Node
from gridtui.engine.concurrency import create_background_task
from gridtui.engine.message_validation import TransferMessage
from gridtui.engine.runner_connection import RunnerConnection, format_internal_error_reason
from gridtui.engine.transfer.receiver import ResultReceiver
from gridtui.engine.transfer.sender import InputSender
from gridtui.engine.transfer.staging import StagingArea
from gridtui.runner.shared.protocol import TransferAbort, TransferRequest, WindowUpdate

log = logging.getLogger(__name__)


class TransferSession:
    """Runs an InputSender and a ResultReceiver until their connection closes."""

    def __init__(self, staging_area: StagingArea, node: Node, connection: RunnerConnection) -> None:
        self.connection = connection
        self._sender = InputSender(staging_area, node, connection)
        self._receiver = ResultReceiver(staging_area, node, connection)
        loops = self._sender.run_send_loop(), self._receiver.run_receive_loop()
        tasks = list(map(create_background_task, loops))
        for task in tasks:
            task.add_done_callback(self._handle_task_done)
        connection.disconnect_future.add_done_callback(lambda _: [task.cancel() for task in tasks])

    def handle_message(self, message: TransferMessage) -> None:
        match message:
            case TransferRequest():
                self._sender.handle_transfer_request(message)
            case TransferAbort():
                self._sender.abort_transfer(message.transfer_id)
            case WindowUpdate():
                self._sender.handle_window_update(message.size_bytes)
            case _:
                self._receiver.enqueue_message(message)

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("A transfer failed", exc_info=error)
            self.connection.close(format_internal_error_reason(error))

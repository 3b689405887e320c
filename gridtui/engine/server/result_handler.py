"""Handles the request for subjobs' results: their parameters, measurements and output values."""

from collections.abc import AsyncGenerator

from gridtui.core.model import Subjob
from gridtui.core.reporting.view_builders import build_subjob_view
from gridtui.core.selection import resolve_selections
from gridtui.core.states import TERMINAL_STATES
from gridtui.core.subjob_ranges import iter_members
from gridtui.engine.main_loop import Engine
from gridtui.engine.server.query_handlers import find_attempt
from gridtui.engine.server.watch_handler import PAGE_ROW_COUNT
from gridtui.protocol.requests import ListResultsRequest
from gridtui.protocol.responses import ResultView

_MAX_PAGE_VALUE_LENGTH = 2**20
_STDOUT_KEY = "_result"


async def handle_list_results(
    engine: Engine, request: ListResultsRequest
) -> AsyncGenerator[list[ResultView]]:
    """Yield the selected subjobs' results, in pages with a bounded amount of output values."""
    page: list[ResultView] = []
    value_length = 0
    selections = resolve_selections(request.target_ids, engine.find_job)
    for subjob in iter_members(item for selection in selections for item in selection.subjobs):
        result = _build_result_view(engine, subjob)
        page.append(result)
        value_length += sum(
            len(key) + len(value or "") for key, value in result.output_values.items()
        )
        if len(page) == PAGE_ROW_COUNT or value_length > _MAX_PAGE_VALUE_LENGTH:
            yield page
            page = []
            value_length = 0
            # Attempts end between pages, and their records are read from the store.
            engine.run_iteration()
    yield page


def _build_result_view(engine: Engine, subjob: Subjob) -> ResultView:
    """Describe `subjob`. Until it ends, the results of its earlier attempts are omitted."""
    view = build_subjob_view(subjob)
    result_view = ResultView(
        name=view.id.partition(".")[2] or view.name,
        state=view.state,
        node_name=view.node_name,
        parameters=view.parameters or {},
    )
    if view.state not in TERMINAL_STATES:
        return result_view
    record = find_attempt(engine, subjob, None).history_record
    if record is None:
        return result_view
    result, order = record.result, subjob.step.plan.order
    if view.started_at is not None and view.ended_at is not None:
        result_view.elapsed_seconds = round(max(0, view.ended_at - view.started_at), 6)
    if result.exit_status is not None:
        result_view.exit_status = view.exit_status
        result_view.cpu_seconds = round(result.cpu_seconds, 6)
        result_view.peak_memory_bytes = result.peak_memory_bytes or None
    # An order's values are stored with its subjob, and may include its standard output.
    result_view.output_values = dict(subjob.output_values or result.outputs)
    if order and order.captures_stdout:
        result_view.output_values.pop(_STDOUT_KEY, None)
    return result_view

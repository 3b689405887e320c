"""Reads a flow from a file or an inline notation, with embedded or separate orders."""

import os
from typing import NamedTuple

from msgspec import structs

from gridtui.client.file_digests import FileDigests
from gridtui.client.paths import make_absolute
from gridtui.client.planner import read_input_file
from gridtui.core.plan import SpecOrigin
from gridtui.errors import InvalidInputError
from gridtui.formats.diagnostics import format_diagnostics
from gridtui.formats.flow.source import MAX_FLOW_BYTES
from gridtui.specs.flow import FlowSpec
from gridtui.specs.job_files import parse_flow_file


class FlowReadResult(NamedTuple):
    """A parsed flow and its diagnostics. `spec` may be incomplete unless `is_valid`."""

    spec: FlowSpec
    is_valid: bool
    diagnostics_text: str
    """The errors and warnings, each with its source line and a caret."""


def read_flow(
    flow: str, orders: str | None = None, *, allow_missing_orders: bool = False
) -> FlowReadResult:
    """Read and parse a flow.

    Args:
        flow: A path, "-" for standard input, or the notation itself.
        orders: A path, "-", or a JSON object. None if the orders follow the notation.
        allow_missing_orders: Whether a notation with no orders at all is valid, as for `--tree`.

    Raises:
        InvalidInputError: A file cannot be read. Syntax errors are returned, not raised.
    """
    if flow == orders == "-":
        raise InvalidInputError('Standard input can be read only once. Give "-" once.')
    is_path = flow == "-" or flow.lower().endswith(".flow") or _is_existing_file(flow)
    digests = FileDigests()
    flow_label, flow_data = _read_source(flow, "notation", digests, is_path=is_path)
    orders_label, orders_data = "", None
    if orders is not None:
        is_json = orders.lstrip().startswith("{")
        orders_label, orders_data = _read_source(orders, "--orders", digests, is_path=not is_json)
        orders = orders if is_json else make_absolute(orders)
    parsed = parse_flow_file(flow_data, orders_data, allow_missing_orders=allow_missing_orders)
    spec = parsed.spec
    # A pipe, such as the shell's <(...), has no directory to resolve paths against.
    if flow != "-" and os.path.isfile(flow):
        directory, file_name = make_absolute(os.path.dirname(flow)), os.path.basename(flow)
        spec = structs.replace(spec, name=os.path.splitext(file_name)[0]).resolve_paths(directory)
    if not digests.has_stream:
        arguments = make_absolute(flow) if is_path else flow, orders
        origin = SpecOrigin(flow_arguments=arguments, file_digests=digests.by_path)
        spec = structs.replace(spec, origin=origin)
    diagnostics = (
        format_diagnostics(flow_label, flow_data, parsed.diagnostics),
        format_diagnostics(orders_label, orders_data or b"", parsed.orders_diagnostics),
    )
    return FlowReadResult(spec, parsed.is_valid, "\n".join(filter(None, diagnostics)))


def load_flow(flow: str, orders: str | None = None) -> FlowSpec:
    """Return the spec that `read_flow` reads, or raise InvalidInputError with its diagnostics."""
    result = read_flow(flow, orders)
    if not result.is_valid:
        raise InvalidInputError(result.diagnostics_text)
    return result.spec


def _is_existing_file(path: str) -> bool:
    """Return whether `path` is anything but a directory. Unlike `isfile`, this includes pipes."""
    return os.path.exists(path) and not os.path.isdir(path)


def _read_source(
    argument: str, inline_label: str, digests: FileDigests, *, is_path: bool
) -> tuple[str, bytes]:
    """Return the label that diagnostics use for `argument`, and its contents."""
    if is_path:
        return argument, digests.record_file(argument, read_input_file(argument, MAX_FLOW_BYTES))
    return inline_label, os.fsencode(argument)

"""Generates the JSON for the orders that a flow's notation names and does not define."""

import json
import re
from typing import NamedTuple

from gridtui.formats.diagnostics import Severity
from gridtui.formats.text import format_count
from gridtui.specs.job_files import parse_flow_file

_EMPTY_CLASS_PATTERN = re.compile(r'"class":\s*"(?=")')


class OrderSkeleton(NamedTuple):
    """Text to insert into a flow. Each order has an empty class, so that it cannot run yet."""

    offset: int
    """The index of the character before which to insert `text`."""
    text: str
    order_count: int

    @property
    def cursor_offset(self) -> int:
        """The index of the first order's empty class, after the insertion."""
        return self.offset + next(_EMPTY_CLASS_PATTERN.finditer(self.text)).end()

    @property
    def summary(self) -> str:
        """A notification of what was inserted, with the user's next step."""
        orders = format_count(self.order_count, "order")
        return f'Added {orders}. Type the program of each as its "class".'


def build_order_skeleton(flow_text: str) -> OrderSkeleton | None:
    """Return the skeleton of the undefined orders of `flow_text`.

    Return None if there are none, or if the user must first fix the notation or the JSON. An id
    that is probably mistyped gets no skeleton.
    """
    parsed = parse_flow_file(flow_text.encode(errors="replace"), allow_missing_orders=True)
    spec = parsed.spec
    has_notation_error = any(item.severity is Severity.ERROR for item in spec.graph.diagnostics)
    has_json_error = any(item.code in ("bad-json", "too-large") for item in parsed.diagnostics)
    order_ids = [order.id for order, hint in spec.find_undefined_orders() if not hint]
    if has_notation_error or has_json_error or not order_ids:
        return None
    entries = ",\n".join(
        f'  {json.dumps(order_id, ensure_ascii=False)}: {{"class": ""}}' for order_id in order_ids
    )
    content = flow_text.rstrip()
    if "{" not in content:
        return OrderSkeleton(len(content), f"\n{{\n{entries}\n}}", len(order_ids))
    offset = len(content[:-1].rstrip())
    separator = "," if spec.orders else ""
    line_ending = "" if "\n" in content[offset:] else "\n"
    return OrderSkeleton(offset, f"{separator}\n{entries}{line_ending}", len(order_ids))


def skip_to_empty_class(line: str, index: int) -> int:
    """Return the index between the quotes if `"class": ""` is at `index` of `line`, or `index`."""
    match = _EMPTY_CLASS_PATTERN.match(line, index)
    return match.end() if match else index

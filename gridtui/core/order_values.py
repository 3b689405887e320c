"""The values that pass between the orders of a flow. None represents a value that is too large."""

from gridtui.core.model import Step
from gridtui.core.plan import OrderPlan


def collect_order_values(step: Step) -> dict[str, str | None]:
    """Return an order's own values, overridden by transferred values and then by its outputs."""
    order = step.plan.order or OrderPlan()
    transferred = {}
    for source_name, key, parameter in order.value_transfers:
        source_values = step.job.steps_by_name[source_name].exported_values
        if key in source_values:
            transferred[parameter] = source_values[key]
    awaited = {transfer.target_parameter for transfer in order.value_transfers} - transferred.keys()
    own = {key: value for key, value in order.values.items() if key not in awaited}
    outputs = step.subjobs[0].output_values if step.subjobs else None
    return {**own, **transferred, **(outputs or {})}


def get_display_values(step: Step) -> dict[str, str]:
    """Return an order's current values, with "" for those that are too large."""
    return {key: value or "" for key, value in collect_order_values(step).items()}


def build_order_arguments(step: Step) -> list[str]:
    """Return an order's values as arguments. A missing value is empty, in a finally order."""
    order = step.plan.order
    if order is None:
        return []
    values = dict(order.values)
    for source_name, key, parameter in order.value_transfers:
        value = step.job.steps_by_name[source_name].exported_values.get(key) or ""
        values[parameter] = "" if "\0" in value else value
    return format_order_arguments(order, values)


def format_order_arguments(order: OrderPlan, values: dict[str, str]) -> list[str]:
    """Return `values` as alternating keys and values. A key gets a dash, except for a function."""
    dash = "" if order.lookup_kind == "process" or order.has_literal_keys else "-"
    pairs = ((key if key[:1] == "-" else dash + key, value) for key, value in values.items())
    return [argument for pair in pairs for argument in pair]


def describe_missing_value(step: Step) -> str | None:
    """Return why a value cannot be transferred to `step`, if any. A finally order always runs."""
    if step.plan.is_final or step.plan.order is None:
        return None
    for source_name, key, _ in step.plan.order.value_transfers:
        source = step.job.steps_by_name[source_name]
        source_id, target_id = _get_order_id(source), _get_order_id(step)
        if key not in source.exported_values:
            return f'{source_id} gave no value "{key}", which {target_id} needs'
        value = source.exported_values[key]
        if value is None or "\0" in value:
            problem = "is over 64 KiB" if value is None else "contains a NUL"
            return f'the value "{key}" of {source_id} {problem}, so {target_id} cannot take it'
    return None


def _get_order_id(step: Step) -> str:
    """Return the id of a step's order. The steps of an order that is a job are named ID/STEP."""
    is_program = step.plan.order and step.plan.order.lookup_kind
    return step.name if is_program else step.name.rpartition("/")[0]

"""Describes what a placement says about one subjob."""

from gridtui.core.model import Subjob

_DATA_PREFIX = "UGPSM_DATA"
_INFO_PREFIX = "UGPSM_DATAINFO"


def get_data_variables(subjob: Subjob) -> dict[str, str]:
    """Return the variables that a placement gives `subjob`. Bytes outside UTF-8 are escaped."""
    return {
        name: value.decode(errors="backslashreplace")
        for name, value in (subjob.spec.env.items() if subjob.spec else ())
        if name.startswith(_DATA_PREFIX)
    }


def format_placement_line(subjob: Subjob) -> str:
    """Rebuild the placement line of `subjob`, or return "" if it has no nodes of its own."""
    spec = subjob.spec
    if not (spec and spec.node_names):
        return ""
    has_options = spec.priority or spec.resource_name or spec.is_node_order_strict
    options = [str(spec.priority or ""), spec.resource_name] if has_options else []
    line = ",".join([spec.name, *options, *(["*"] if spec.is_node_group else spec.node_names)])
    variables = get_data_variables(subjob).items()
    if values := [value for name, value in variables if name.startswith(_INFO_PREFIX)]:
        line += ";" + subjob.step.job.plan.settings.datainfo_delimiter.join(values)
    return line

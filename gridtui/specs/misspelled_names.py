"""Finds the nodes and resources of a job whose names are nearly those of configured ones."""

from collections.abc import Iterator, Sequence

from gridtui.config.schema import Config
from gridtui.core.plan import StepPlan
from gridtui.formats.resource_requests import parse_resource_requests
from gridtui.formats.suggestions import NodeNameMatcher, describe_misspelled_node


def find_misspelled_names(steps: Sequence[StepPlan], config: Config) -> Iterator[str]:
    """Yield a clause for each misspelled name. A placement's parser reports its own nodes."""
    node_names: dict[str, None] = {}
    resource_names: dict[str, None] = {}
    for step in steps:
        if step.queue_config:
            node_names |= dict.fromkeys(step.queue_config.nodes)
        if step.order and step.order.lookup_kind and not step.is_local:
            node_names |= dict.fromkeys(step.subjob_specs[0].node_names)
        if config.resources:
            resource_names |= dict.fromkeys(parse_resource_requests(step.settings.resources))
            resource_names |= dict.fromkeys(spec.resource_name for spec in step.subjob_specs)
    node_matcher = NodeNameMatcher(config.remote_node_names if node_names else ())
    for name in node_names:
        if intended_name := node_matcher.find_intended_name(name):
            yield describe_misspelled_node(name, intended_name)
    resource_matcher = NodeNameMatcher(config.resources)
    for name in filter(None, resource_names):
        if intended_name := resource_matcher.find_intended_name(name):
            yield (
                f'resource {name} is not configured. Did you mean "{intended_name}"? '
                "If not, add it to [resources]"
            )

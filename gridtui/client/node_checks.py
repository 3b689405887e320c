"""Builds the request that checks nodes for the directories that a job from here would use."""

import os

from gridtui.client.paths import find_directory_alias, make_absolute
from gridtui.config.loader import load_settings_resolver
from gridtui.config.value_types import escape_template
from gridtui.errors import InvalidInputError
from gridtui.protocol.requests import CheckNodesRequest
from gridtui.specs.input_paths import resolve_alias
from gridtui.state_directory import StateDirectory


def build_check_request(
    state_directory: StateDirectory, node_names: tuple[str, ...], directory: str | None = None
) -> CheckNodesRequest:
    """Return a request for `node_names`. `directory` defaults to the current one."""
    directory = make_absolute(directory or ".")
    return CheckNodesRequest(
        node_names,
        (directory,),
        fallback_directory=resolve_alias(directory, find_directory_alias()),
        temp_templates=resolve_temp_templates(state_directory),
    )


def resolve_temp_templates(state_directory: StateDirectory) -> dict[str, str]:
    """Return the `temp_templates` of a request, or none if the configuration is invalid."""
    try:
        resolver = load_settings_resolver(state_directory)
        templates = {"": resolver.resolve_settings({}).temp or ""}
    except InvalidInputError:
        return {}
    config = resolver.config
    for queue_name, queue in config.queues.items():
        template = resolver.resolve_settings({"queue": queue_name}).temp or ""
        for node_name in queue.nodes:
            is_local = config.get_node_config(node_name).transport == "local"
            default = escape_template(os.environ.get("TMPDIR", "/tmp")) if is_local else ""
            templates.setdefault(node_name, template or default)
    return templates

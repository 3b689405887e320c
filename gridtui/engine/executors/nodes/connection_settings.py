"""Reads from the configuration how to reach a node, and how to start its runner."""

import sys
from pathlib import Path
from typing import NamedTuple

from gridtui.config.schema import Config, NodeConfig
from gridtui.core.model import ENGINE_HOST_NODE_NAME
from gridtui.runner.bootstrap.payload import LOCAL_BASE_DIRECTORY_NAME
from gridtui.transports.base import ConnectionTarget


class ConnectionSettings(NamedTuple):
    """A node's target, interpreter and runner directory. None selects the node's default."""

    target: ConnectionTarget
    python: str | None
    runner_directory: str | None


def read_connection_settings(
    config: Config, name: str, state_directory_path: Path
) -> ConnectionSettings:
    """Return the settings of the node `name`, which need not be declared in `config`."""
    is_engine_host = name == ENGINE_HOST_NODE_NAME
    node = NodeConfig(transport="local") if is_engine_host else config.get_node_config(name)
    if node.transport == "local":
        directory = node.runner_dir or str(state_directory_path / LOCAL_BASE_DIRECTORY_NAME)
        target = ConnectionTarget(name, "localhost", "local")
        return ConnectionSettings(target, node.python or sys.executable, directory)
    target = ConnectionTarget(
        node_name=name,
        host=node.host or name,
        transport=node.transport,
        user=node.user,
        port=node.port,
        ssh_config_path=config.ssh_config,
    )
    return ConnectionSettings(target, node.python, node.runner_dir)

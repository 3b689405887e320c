"""Finds the keys that are valid in their own table, but not in the merged configuration."""

from collections.abc import Container, Iterator

from gridtui.config.schema import NODES_AND_SCHEDULER_MESSAGE, Config, ConfigFile
from gridtui.formats.diagnostics import Diagnostic
from gridtui.formats.suggestions import find_suggestion
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import KeyPath, TomlDocument

_NODE_QUEUE_KEYS = ("nodes", "setup")
"""The keys of QueueConfig that apply to a queue without a scheduler."""
_GRID_ENGINE_KEYS = (
    "parallel_environment",
    "mpi_parallel_environment",
    "memory_resource",
    "gpu_resource",
)
_SSH_KEYS = ("user", "port")


def check_ineffective_keys(file: ConfigFile, config: Config) -> list[Diagnostic]:
    """Return a warning for each key of `file` that has no effect. `config` includes `file`."""
    problems = [*_find_ineffective_queue_keys(file, config), *_find_ssh_keys(file, config)]
    document = TomlDocument(file.data if problems else b"")
    for key, message in problems:
        document.report_warning(key, "ineffective-key", message)
    return document.diagnostics


def describe_ineffective_keys(config: Config, queue_names: Container[str]) -> Iterator[str]:
    """Yield a warning for each key that has no effect in the tables of `queue_names`."""
    for file in (config.user_file, config.site_file):
        for key, message in _find_ineffective_queue_keys(file, config):
            if key[1] in queue_names:
                yield f"{file.path}: {message}"


def check_default_queues(file: ConfigFile, config: Config) -> list[Diagnostic]:
    """Return a diagnostic for each `queue` setting in `file` that names no queue.

    It is only a warning if no queue has a similar name, as another machine's site may define it.
    """
    document = TomlDocument(file.data)
    tables = {("defaults",): file.defaults} | {("users", n): t for n, t in file.users.items()}
    for key, settings in tables.items():
        if "queue" in settings and (name := str(settings["queue"])) not in config.queues:
            hint = format_suggestion(name, config.queues) or f" Add a table [queues.{name}]."
            is_typo = find_suggestion(name, config.queues)
            report = document.report_error if is_typo else document.report_warning
            report((*key, "queue"), "unknown-queue", f'there is no queue "{name}".{hint}')
    return document.diagnostics


def _find_ineffective_queue_keys(file: ConfigFile, config: Config) -> Iterator[tuple[KeyPath, str]]:
    for queue_name, fields in file.queues.items():
        scheduler = config.queues[queue_name].scheduler
        # The user's file may change the scheduler of a site's queue, whose keys it cannot remove.
        scheduler = fields.get("scheduler", scheduler)
        for name in fields:
            if name == "nodes" and scheduler and file is config.user_file:
                cause = (
                    f"it has a scheduler in {config.site_file.path}: {NODES_AND_SCHEDULER_MESSAGE}"
                )
            elif name == "python" and not scheduler:
                cause = "python is for batch jobs here: for nodes, put it in [nodes.NAME]"
            elif name not in _NODE_QUEUE_KEYS and not scheduler:
                cause = f"{name} has no effect without a scheduler: remove it"
            elif name in _GRID_ENGINE_KEYS and scheduler != "sge":
                cause = f'{name} has an effect only with scheduler = "sge": remove it'
            else:
                continue
            yield ("queues", queue_name, name), f"queue {queue_name}: {cause}"


def _find_ssh_keys(file: ConfigFile, config: Config) -> Iterator[tuple[KeyPath, str]]:
    """Yield the login keys of the node tables whose nodes all run without SSH."""
    for pattern, (node_names, fields) in file.node_tables.items():
        if all(config.nodes[name].transport == "local" for name in node_names):
            for name in _SSH_KEYS:
                if name in fields:
                    cause = f'{name} has no effect with transport = "local": remove it'
                    yield ("nodes", pattern, name), f"node {pattern}: {cause}"

"""The schema and parser of the user's and the site's configuration files."""

import os.path
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gridtui.config.settings import LOCAL_NAME, SettingOverrides
from gridtui.config.validation import format_key_path, parse_table
from gridtui.formats import nodesets
from gridtui.formats.diagnostics import Diagnostic
from gridtui.formats.toml import KeyPath, TomlDocument
from gridtui.runner.shared.gpu_ids import GPU_ID_PATTERN, MAX_GPUS
from gridtui.runner.shared.sizes import parse_memory_size

MAX_QUEUE_NODES = 128
_DEFAULT_HISTORY_DAYS = 90
NODES_AND_SCHEDULER_MESSAGE = (
    "give nodes or a scheduler, not both. A scheduler chooses its own hosts, which a placement, "
    "a partition or a directive can restrict"
)

PositiveInt = Annotated[int, Meta(ge=1)]
PositiveSeconds = Annotated[float, Meta(gt=0, le=86400)]
DIRECTIVE_VALUE_PATTERN = r"[\w.,:@+/\[\]-]+"
DirectiveValue = Annotated[
    str,
    Meta(pattern=rf"^{DIRECTIVE_VALUE_PATTERN}\Z", description="a word without spaces or quotes"),
]
"""A string that is safe as a value in a batch script's directive."""
Directive = Annotated[str, Meta(pattern=r"^-.*\Z", description="one line that starts with -")]
SetupLine = Annotated[str, Meta(min_length=1)]
GpuIndex = Annotated[int, Meta(ge=0, le=MAX_GPUS)]
GpuId = Annotated[
    str, Meta(pattern=rf"^{GPU_ID_PATTERN}\Z", description="one device's index or UUID")
]
AccessEntry = Annotated[
    str, Meta(pattern=r"^@?[^\s@,:*]([^,:*]*[^\s,:*])?\Z", description="one user, or one @group")
]
SocketPath = Annotated[str, Meta(pattern="^(/|~/)", description="an absolute path")]
SchedulerName = Literal["slurm", "sge", "pbspro", "torque"]
TableFields = dict[str, Any]

_BUILT_IN_QUEUES = {LOCAL_NAME: {"nodes": (LOCAL_NAME,)}}
_BUILT_IN_NODES = {LOCAL_NAME: {"transport": "local", "host": "localhost"}}


class NodeConfig(Struct, frozen=True):
    """The keys of a [nodes.NAME] table: how to connect to the node, and its capacity."""

    host: str | None = None
    user: str | None = None
    port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    transport: Literal["auto", "paramiko", "openssh", "local"] = "auto"
    slots: PositiveInt | None = None
    """None means one slot for each CPU."""
    memory: str | float | None = None
    """A size with a unit. None means the node's RAM, or its cgroup's limit if that is lower."""
    gpus: GpuIndex | Annotated[tuple[GpuIndex | GpuId, ...], Meta(max_length=MAX_GPUS)] | None = (
        None
    )
    """A count or a list of device ids. None means the devices that the runner finds."""
    python: str | None = None
    runner_dir: str | None = None

    @property
    def gpu_ids(self) -> tuple[str, ...] | None:
        """The declared devices. A count of N means the indexes from 0 to N - 1."""
        if self.gpus is None:
            return None
        return tuple(map(str, range(self.gpus) if isinstance(self.gpus, int) else self.gpus))


class QueueConfig(Struct, frozen=True, omit_defaults=True):
    """The keys of a [queues.NAME] table other than job settings: its nodes, or its scheduler."""

    nodes: tuple[str, ...] = ()
    scheduler: SchedulerName | None = None
    # The remaining keys apply only to a queue with a scheduler.
    partition: DirectiveValue | None = None
    account: DirectiveValue | None = None
    parallel_environment: DirectiveValue = "smp"
    """This key and the next three name what a Grid Engine site has configured."""
    mpi_parallel_environment: DirectiveValue | None = None
    """For ranks that may span hosts. The default is `parallel_environment`."""
    memory_resource: DirectiveValue = "h_vmem"
    gpu_resource: DirectiveValue = "gpu"
    directives: tuple[Directive, ...] = ()
    """More options for the submit command, as they would appear in a batch script."""
    setup: tuple[SetupLine, ...] = ()
    """Shell lines that each batch job runs first."""
    python: str | None = None
    spool: Annotated[str, Meta(pattern="^[/~]", description="an absolute path")] | None = None
    """A directory shared with the cluster's hosts. The default is in the state directory."""
    max_array_size: PositiveInt | None = None
    """By default, the scheduler is queried when a job is submitted."""
    max_memory: str | float | None = None
    """The most memory that one host gives a batch job, as a size with a unit."""
    poll_interval: PositiveSeconds = 30
    command_timeout: PositiveSeconds = 60
    result_wait: PositiveSeconds = 60
    """How many seconds a file may take to appear on the shared file system."""


class ConsoleConfig(Struct, frozen=True):
    """The keys of the [console] table."""

    theme: str = "dark"
    refresh_rate: Annotated[float, Meta(gt=0, le=60)] = 5
    """Updates per second."""
    encoding: Literal["utf-8", "cp932", "euc-jp"] = "utf-8"
    keys: dict[str, str] = {}


class AccessConfig(Struct, frozen=True):
    """The keys of the [access] table, which shares the engine with other Unix users."""

    socket: SocketPath | None = None
    viewers: tuple[AccessEntry, ...] = ()
    operators: tuple[AccessEntry, ...] = ()

    @property
    def socket_path(self) -> Path | None:
        return Path(os.path.expanduser(self.socket)) if self.socket else None


class _RootTable(Struct, frozen=True):
    ssh_config: str | None = None
    history_days: Annotated[float, Meta(gt=0)] | None = None
    defaults: TableFields = {}
    users: dict[str, TableFields] = {}
    queues: dict[str, TableFields] = {}
    nodes: dict[str, TableFields] = {}
    resources: dict[str, PositiveInt] = {}
    console: TableFields = {}
    access: TableFields = {}


class ConfigFile:
    """One parsed configuration file: its valid keys, and diagnostics for the invalid ones."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.data = data
        self._document = TomlDocument(data)
        self._report_error = self._document.report_error
        root = _RootTable(
            **parse_table(self._document.table, (), self._report_error, _RootTable)[0]
        )
        self.ssh_config = root.ssh_config and os.path.join(
            os.path.dirname(path), os.path.expanduser(root.ssh_config)
        )
        self.history_days = root.history_days
        self.resources = root.resources
        console = _join_dotted_action_ids(root.console)
        self.console = parse_table(console, ("console",), self._report_error, ConsoleConfig)[0]
        self.access = self._parse_access(root.access)
        self.defaults = self._parse_settings(root.defaults, ("defaults",))
        self.users = {
            name: self._parse_settings(table, ("users", name)) for name, table in root.users.items()
        }
        self.queues: dict[str, TableFields] = {}
        self.queue_settings: dict[str, SettingOverrides] = {}
        for name, table in root.queues.items():
            self._parse_queue(name, table)
        self.node_tables: dict[str, tuple[tuple[str, ...], TableFields]] = {}
        """The node names and the valid keys of each [nodes.PATTERN] table, by pattern."""
        self.nodes = self._parse_nodes(root.nodes)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return sorted(self._document.diagnostics, key=lambda diagnostic: diagnostic.line or 0)

    def _parse_settings(self, table: TableFields, key: KeyPath) -> SettingOverrides:
        return parse_table(table, key, self._report_error, allow_settings=True)[1]

    def _parse_access(self, table: TableFields) -> AccessConfig:
        if table and "socket" not in table:
            message = '[access] needs a socket, such as socket = "/srv/batch/gridtui.sock"'
            self._report_error(("access",), "missing-key", message)
        return AccessConfig(**parse_table(table, ("access",), self._report_error, AccessConfig)[0])

    def _parse_queue(self, name: str, table: TableFields) -> None:
        """Validate `[queues.NAME]`, and store it in `queues` and `queue_settings`."""
        key = ("queues", name)
        fields, settings = parse_table(
            table, key, self._report_error, QueueConfig, allow_settings=True
        )
        if settings.pop("queue", None):
            message = "a queue's table cannot set queue: put it under [defaults]"
            self._report_error((*key, "queue"), "misplaced-key", message)
        if "nodes" in fields and "scheduler" in fields:
            message = f"queue {name}: {NODES_AND_SCHEDULER_MESSAGE}"
            self._report_error((*key, "nodes"), "misplaced-key", message)
        elif "nodes" in fields:
            fields["nodes"] = self._expand_nodes(fields["nodes"], (*key, "nodes"))
            if len(fields["nodes"]) > MAX_QUEUE_NODES:
                message = (
                    f"queue {name} has more than {MAX_QUEUE_NODES} nodes: use a batch scheduler"
                )
                self._report_error((*key, "nodes"), "too-many-nodes", message)
        self._validate_memory_size(fields, (*key, "max_memory"))
        self.queues[name] = fields
        self.queue_settings[name] = settings

    def _parse_nodes(self, tables: dict[str, TableFields]) -> dict[str, TableFields]:
        """Return each node's fields. A table for fewer nodes overrides one for more."""
        for pattern, table in tables.items():
            key = ("nodes", pattern)
            fields = parse_table(table, key, self._report_error, NodeConfig)[0]
            self._validate_node_capacity(fields, key)
            self.node_tables[pattern] = self._expand_nodes([pattern], key), fields
        # The narrower range takes precedence, regardless of its position in the file.
        ranges = sorted(self.node_tables.values(), key=lambda entry: -len(entry[0]))
        nodes: dict[str, TableFields] = {}
        for names, fields in ranges:
            for name in names:
                nodes[name] = nodes.get(name, {}) | fields
        return nodes

    def _validate_node_capacity(self, fields: TableFields, key: tuple[str, ...]) -> None:
        """Report an invalid `memory` or a repeated device, and remove that key from `fields`."""
        node = NodeConfig(**fields)
        if node.gpu_ids and len(set(node.gpu_ids)) < len(node.gpu_ids):
            self._reject_field(fields, (*key, "gpus"), "lists a device twice")
        self._validate_memory_size(fields, (*key, "memory"))

    def _validate_memory_size(self, fields: TableFields, key: tuple[str, ...]) -> None:
        """Reject the field that `key` ends with, if it is set and is not a size with a unit."""
        try:
            if key[-1] in fields:
                parse_memory_size(fields[key[-1]])
        except ValueError as error:
            self._reject_field(fields, key, str(error))

    def _reject_field(self, fields: TableFields, key: tuple[str, ...], cause: str) -> None:
        del fields[key[-1]]
        self._report_error(key, "bad-value", f"{format_key_path(key)} {cause}")

    def _expand_nodes(self, patterns: Iterable[str], key: KeyPath) -> tuple[str, ...]:
        try:
            return nodesets.expand_node_patterns(patterns)
        except ValueError as error:
            self._report_error(key, "bad-value", f"{format_key_path(key)}: {error}")
            return ()


class Config:
    """The merged configuration. Each key of the user's file overrides the site's."""

    def __init__(self, user_file: ConfigFile, site_file: ConfigFile) -> None:
        self.user_file = user_file
        self.site_file = site_file
        self.ssh_config = user_file.ssh_config or site_file.ssh_config
        self.history_days = (
            user_file.history_days or site_file.history_days or _DEFAULT_HISTORY_DAYS
        )
        self.access = user_file.access
        self.resources = site_file.resources | user_file.resources
        self.console = ConsoleConfig(**site_file.console | user_file.console)
        queues = _merge_tables(_BUILT_IN_QUEUES, site_file.queues, user_file.queues)
        self.queues = {name: QueueConfig(**fields) for name, fields in queues.items()}
        nodes = _merge_tables(_BUILT_IN_NODES, site_file.nodes, user_file.nodes)
        self.nodes = {name: NodeConfig(**fields) for name, fields in nodes.items()}

    @cached_property
    def remote_node_names(self) -> frozenset[str]:
        """The nodes that have a table or belong to a queue, except for this machine."""
        queue_nodes = (queue.nodes for queue in self.queues.values())
        return frozenset(self.nodes).union(*queue_nodes) - {LOCAL_NAME}

    def get_node_config(self, name: str) -> NodeConfig:
        """Return the configuration of node `name`, or the defaults if it has no table."""
        return self.nodes.get(name) or NodeConfig()


def _join_dotted_action_ids(console: TableFields) -> TableFields:
    """Return `console` with `editor.save = ...`, which TOML reads as a table, as one action id."""
    if not isinstance(keys := console.get("keys"), dict):
        return console
    joined_keys: TableFields = {}
    for name, value in keys.items():
        if isinstance(value, dict):
            joined_keys |= {f"{name}.{suffix}": binding for suffix, binding in value.items()}
        else:
            joined_keys[name] = value
    return console | {"keys": joined_keys}


def _merge_tables(*levels: dict[str, TableFields]) -> dict[str, TableFields]:
    """Merge tables of the same name key by key. Later levels take precedence."""
    merged: dict[str, TableFields] = {}
    for level in levels:
        for name, fields in level.items():
            merged[name] = merged.get(name, {}) | fields
    return merged

"""The description of an operator's operation, which clients send and the core applies."""

from typing import Literal

from msgspec import Struct

from gridtui.config.settings import SettingOverrides
from gridtui.core.plan import JobPlan, StdinPlan

type OperationName = Literal[
    "cancel",
    "hold",
    "release",
    "rerun",
    "accept",
    "give-up",
    "forget",
    "priority",
    "move",
    "note",
    "signal",
    "suspend",
    "resume",
]


class OperationRequest(
    Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, tag="Act"
):
    """A request to apply an operation to jobs, steps or subjobs."""

    operation: OperationName
    target_ids: tuple[str, ...]
    operator: str = ""
    note: str = ""
    is_immediate: bool = False
    """For cancel: send SIGKILL without waiting."""
    priority: int | None = None
    signal_name: str = ""
    """For signal: a name or a number, as the user gave it."""
    node_name: str | None = None
    """For rerun and move: the node to run on. For give-up: the node whose subjobs to give up."""
    source_node_name: str | None = None
    """For move: select only the subjobs that wait for this node."""
    requires_own_node: bool = False
    """For move: reject a `node_name` that is not in a subjob's placement line or queue."""
    env: dict[str, str] = {}
    directory: str | None = None
    """For rerun: the absolute path of the new working directory."""
    reload: bool = False
    """For rerun: whether to apply `plan`, which the client builds from the job's files."""
    plan: JobPlan | None = None
    settings: SettingOverrides = {}
    force: bool = False
    """For rerun and accept: continue even if a later job has used the job's exclusive name."""
    stdin: StdinPlan | None = None
    """For rerun: the stored input, if `settings` has `stdin`."""
    separates_streams: bool = False
    """For rerun: whether the client will read standard output and error apart."""

    @property
    def changes_steps(self) -> bool:
        """Whether the request has settings, variables or a directory for the selected steps."""
        return bool(self.settings or self.env or self.directory)


def format_operator_reason(action: str, operator: str, note: str) -> str:
    """Return a reason such as "Held by OPERATOR: NOTE"."""
    return f"{action} by {operator}: {note}" if note else f"{action} by {operator}"

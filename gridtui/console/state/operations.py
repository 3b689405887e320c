"""The title, description, parameters and request of each operation that the console offers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.console.text import assignments
from gridtui.core.operations.request import OperationName, OperationRequest
from gridtui.errors import InvalidInputError
from gridtui.formats.signals import parse_signal_name
from gridtui.formats.text import format_count, format_list
from gridtui.protocol.access import Role
from gridtui.protocol.requests import DrainRequest

_MAX_LISTED_IDS = 8


class OperationTargets(NamedTuple):
    """The jobs, subjobs or nodes that an operation applies to."""

    kind: str
    """The noun for one target: "job", "subjob" or "node"."""
    ids: Sequence[str]
    detail: str = ""
    """Shown after the ids, such as a job's name or a subjob's state."""

    def __str__(self) -> str:
        if len(self.ids) == 1:
            return f"{self.kind} {self.ids[0]}"
        return format_count(len(self.ids), self.kind)

    def format_ids(self) -> str:
        """Return the first few ids as a list for display."""
        return format_list(self.ids, _MAX_LISTED_IDS)


class OperationParameter(NamedTuple):
    """An input field of an operation's dialog, which sets the request's field `name`."""

    name: str
    placeholder: str
    parse_value: Callable[[str], object] = str
    """Converts the typed text, or raises InvalidInputError."""
    completer: Callable[[str], Iterable[str]] | None = None
    label: str = ""
    """The default is derived from `name`."""
    required_role: Role = Role.OPERATOR

    def parse_fields(self, text: str) -> dict[str, Any]:
        """Return the request's fields for `text`. A parsed dict has several of them."""
        value = self.parse_value(text)
        return value if isinstance(value, dict) else {self.name: value}


def _parse_priority(text: str) -> object:
    try:
        return SETTING_DEFINITIONS["priority"].value_type.parse(text)
    except ValueError as error:
        raise InvalidInputError(f"The priority {error}.") from None


def _parse_signal(text: str) -> str:
    try:
        return parse_signal_name(text)
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


_SIGNAL_PARAMETER = OperationParameter("signal_name", "USR1, HUP or a number", _parse_signal)
NOTE_PARAMETER = OperationParameter("note", "optional, recorded in the event log")
_PRIORITY_PARAMETER = OperationParameter("priority", "0 to 256", _parse_priority)
_NODE_PARAMETER = OperationParameter("node_name", "any eligible node", lambda text: text or None)
_SOURCE_PARAMETER = _NODE_PARAMETER._replace(
    name="source_node_name", placeholder="any node", label="From"
)
_DESTINATION_PARAMETER = _NODE_PARAMETER._replace(placeholder="the next usable node", label="To")
_RERUN_NODE_PARAMETER = _NODE_PARAMETER._replace(required_role=Role.OWNER)
_NOTE_TEXT_PARAMETER = OperationParameter("note", "for the next shift")
_SETTINGS_PARAMETER = OperationParameter(
    name="settings",
    placeholder="unchanged, or time_limit=2h dir=/data DEBUG=1",
    parse_value=assignments.parse_rerun_changes,
    completer=assignments.complete_setting_name,
    required_role=Role.OWNER,
)

type _RequestFactory = Callable[[OperationTargets], OperationRequest | DrainRequest]


class OperationSpec(NamedTuple):
    """How the console presents one operation, and how it builds the operation's request."""

    title: str
    description: str
    request_factory: _RequestFactory
    is_destructive: bool = False
    parameters: tuple[OperationParameter, ...] = (NOTE_PARAMETER,)

    def restrict_to_role(self, role: Role) -> OperationSpec:
        """Return a copy with only the parameters that `role` may set."""
        parameters = (item for item in self.parameters if item.required_role <= role)
        return self._replace(parameters=tuple(parameters))

    def build_request(
        self, targets: OperationTargets, input_values: Mapping[OperationParameter, str]
    ) -> OperationRequest | DrainRequest:
        """Return the request for `targets`. Raise InvalidInputError if a value is invalid."""
        fields: dict[str, Any] = {}
        for parameter, text in input_values.items():
            fields |= parameter.parse_fields(text)
        return structs.replace(self.request_factory(targets), **fields)


def _create_request_factory(name: OperationName, **fields: Any) -> _RequestFactory:
    return lambda targets: OperationRequest(name, tuple(targets.ids), **fields)


def _create_drain_factory(*, resume: bool) -> _RequestFactory:
    return lambda targets: DrainRequest(tuple(targets.ids), resume)


def _build_give_up_request(targets: OperationTargets) -> OperationRequest:
    """Return a request to count as lost the unreachable subjobs of a node or of `targets`."""
    if targets.kind == "node":
        return OperationRequest("give-up", (), node_name=targets.ids[0])
    return OperationRequest("give-up", tuple(targets.ids))


OPERATION_SPECS = {
    "cancel": OperationSpec(
        "Cancel",
        "Running subjobs get SIGTERM, then SIGKILL if they do not exit.",
        _create_request_factory("cancel"),
        is_destructive=True,
    ),
    "kill": OperationSpec(
        "Kill",
        "Running subjobs get SIGKILL now, and cannot clean up.",
        _create_request_factory("cancel", is_immediate=True),
        is_destructive=True,
    ),
    "rerun": OperationSpec(
        "Rerun",
        "Starts new attempts, then the subjobs that depend on them.",
        _create_request_factory("rerun"),
        parameters=(NOTE_PARAMETER, _RERUN_NODE_PARAMETER, _SETTINGS_PARAMETER),
    ),
    "reload": OperationSpec(
        "Reload",
        "Reads the job's files again, keeps what succeeded, and runs the rest.",
        _create_request_factory("rerun", reload=True),
    ),
    "move": OperationSpec(
        "Move",
        "Pending subjobs run on another node, without the old node's files.",
        _create_request_factory("move"),
        parameters=(_SOURCE_PARAMETER, _DESTINATION_PARAMETER, NOTE_PARAMETER),
    ),
    "note": OperationSpec(
        "Annotate",
        "The note is recorded in the event log, and nothing else changes.",
        _create_request_factory("note"),
        parameters=(_NOTE_TEXT_PARAMETER,),
    ),
    "hold": OperationSpec(
        "Hold", "Pending subjobs wait until they are released.", _create_request_factory("hold")
    ),
    "release": OperationSpec(
        "Release", "Held subjobs may start.", _create_request_factory("release")
    ),
    "suspend": OperationSpec(
        "Suspend",
        "Running subjobs stop and keep their slots. Pending ones are held.",
        _create_request_factory("suspend"),
    ),
    "resume-subjobs": OperationSpec(
        "Resume",
        "Suspended subjobs continue, and those that were held with them may start.",
        _create_request_factory("resume"),
    ),
    "signal": OperationSpec(
        "Signal",
        "Every process of the running subjobs gets the signal once.",
        _create_request_factory("signal"),
        is_destructive=True,
        parameters=(_SIGNAL_PARAMETER, NOTE_PARAMETER),
    ),
    "accept": OperationSpec(
        "Accept",
        "The subjob counts as a warning, and its dependents may start.",
        _create_request_factory("accept"),
        is_destructive=True,
    ),
    "give-up": OperationSpec(
        "Give up",
        "Unreachable subjobs count as lost, though they may still run.",
        _build_give_up_request,
        is_destructive=True,
    ),
    "priority": OperationSpec(
        "Reprioritise",
        "Jobs start in order of highest priority, then of age.",
        _create_request_factory("priority"),
        parameters=(_PRIORITY_PARAMETER, NOTE_PARAMETER),
    ),
    "forget": OperationSpec(
        "Forget",
        "The job is removed from the history. Its output files are kept.",
        _create_request_factory("forget"),
        is_destructive=True,
    ),
    "drain": OperationSpec(
        "Drain",
        "Running subjobs finish, and no more start on the node.",
        _create_drain_factory(resume=False),
    ),
    "resume": OperationSpec(
        "Resume", "Subjobs may start on the node again.", _create_drain_factory(resume=True)
    ),
}

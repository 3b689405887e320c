"""The roles of the engine's callers, and the table of the role that each request requires."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

from msgspec import structs

from gridtui.core.operations.request import OperationRequest
from gridtui.errors import AccessDeniedError
from gridtui.protocol import requests


class Role(IntEnum):
    """What a caller may do. Each role includes the lower ones."""

    NONE = 0
    VIEWER = 1
    OPERATOR = 2
    OWNER = 3


_COMMON_OPERATION_FIELDS = ("operation", "target_ids", "operator", "note")
# An operation that is not listed, or that sets any other field, is the owner's.
_OPERATOR_FIELDS = {
    "cancel": ("is_immediate",),
    "hold": (),
    "release": ("force",),
    "priority": ("priority",),
    "rerun": ("force", "separates_streams"),
    "accept": ("force",),
    "give-up": ("node_name",),
    "move": ("node_name", "source_node_name", "requires_own_node"),
    "note": (),
    "signal": ("signal_name",),
    "suspend": (),
    "resume": (),
}


def _get_operation_role(request: OperationRequest) -> Role:
    if request.operation not in _OPERATOR_FIELDS:
        return Role.OWNER
    names = _COMMON_OPERATION_FIELDS + _OPERATOR_FIELDS[request.operation]
    permitted_request = OperationRequest(**{name: getattr(request, name) for name in names})
    return Role.OPERATOR if request == permitted_request else Role.OWNER


def _get_schedule_operation_role(request: requests.ScheduleOperationRequest) -> Role:
    return Role.OPERATOR if request.action in ("pause", "resume", "run") else Role.OWNER


def _get_control_role(request: requests.ControlRequest) -> Role:
    return Role.VIEWER if request.action == "status" else Role.OWNER


# A request that chooses code, a path or a host, or that returns an environment, is the owner's.
REQUIRED_ROLES: dict[type, Role | Callable[[Any], Role]] = {
    requests.ListJobsRequest: Role.VIEWER,
    requests.ResolveIdRequest: Role.VIEWER,
    requests.GetJobRequest: Role.VIEWER,
    requests.GetTimingsRequest: Role.VIEWER,
    requests.ListSubjobsRequest: Role.VIEWER,
    requests.InspectRequest: Role.VIEWER,
    requests.ListReportsRequest: Role.VIEWER,
    requests.ListResultsRequest: Role.VIEWER,
    requests.ExplainRequest: Role.VIEWER,
    requests.ReadOutputRequest: Role.VIEWER,
    requests.ScanOutputsRequest: Role.VIEWER,
    requests.StreamOutputRequest: Role.VIEWER,
    requests.ListEventsRequest: Role.VIEWER,
    requests.ListNodesRequest: Role.VIEWER,
    requests.ListSchedulesRequest: Role.VIEWER,
    requests.WatchRequest: Role.VIEWER,
    requests.ControlRequest: _get_control_role,
    requests.DrainRequest: Role.OPERATOR,
    OperationRequest: _get_operation_role,
    requests.ScheduleOperationRequest: _get_schedule_operation_role,
    requests.SubmitRequest: Role.OWNER,
    requests.GetPlanRequest: Role.OWNER,
    requests.WriteStdinRequest: Role.OWNER,
    requests.OpenShellRequest: Role.OWNER,
    requests.WriteShellRequest: Role.OWNER,
    requests.CheckNodesRequest: Role.OWNER,
    requests.AnswerPromptRequest: Role.OWNER,
    requests.AddScheduleRequest: Role.OWNER,
}


def require_role(request: requests.AnyRequest, role: Role, user_name: str) -> None:
    """Raise AccessDeniedError unless `role`, that of `user_name`, permits `request`."""
    entry = REQUIRED_ROLES.get(type(request))
    if entry is None:
        raise AccessDeniedError(f"Access denied: no role permits {type(request).__name__}.")
    required_role = entry if isinstance(entry, Role) else entry(request)
    if role >= required_role:
        return
    if required_role is Role.OPERATOR:
        raise AccessDeniedError(
            f"Access denied: {user_name} is a viewer of this engine, and cannot change anything. "
            "Its owner can add that user to access.operators."
        )
    raise AccessDeniedError(
        f"Access denied: only the engine's owner may do this, and not {user_name}. That covers "
        "submits, changed settings, reloads, new nodes, logins, deletions and the configuration.",
        "To use your own engine, unset GRIDTUI_ENGINE.",
    )


def restrict_request(request: requests.AnyRequest, user_name: str) -> requests.AnyRequest:
    """Return `request` as the engine runs it for `user_name`, who is not the owner."""
    if isinstance(request, requests.WatchRequest):
        return structs.replace(request, can_answer_prompts=False, attempt_token="")
    if isinstance(request, OperationRequest):
        request = structs.replace(request, requires_own_node=True)
    if hasattr(request, "operator"):
        request = structs.replace(request, operator=user_name)
    return request

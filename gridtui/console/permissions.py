"""The role that each of the console's actions requires. The engine enforces its own table."""

from gridtui.protocol.access import Role

_OPERATOR_ACTIONS = (
    "cancel kill rerun move note hold release accept give-up priority drain resume "
    "signal suspend resume-subjobs run-schedule pause-schedule resume-schedule"
)
_OWNER_ACTIONS = (
    "new open flow engine settings reload forget check login edit-schedule remove-schedule "
    "shell submit flow.run editor.submit"
)
_REQUIRED_ROLES = {
    **dict.fromkeys(_OPERATOR_ACTIONS.split(), Role.OPERATOR),
    **dict.fromkeys(_OWNER_ACTIONS.split(), Role.OWNER),
}


def is_action_permitted(action_id: str | None, role: Role) -> bool:
    """Return whether a user with `role` is offered `action_id`, a key of ACTIONS."""
    return role >= _REQUIRED_ROLES.get(action_id or "", Role.VIEWER)

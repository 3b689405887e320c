"""Identifies the Unix user who sent a request, and that user's role."""

import grp
import os
import pwd
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

from gridtui.config.schema import AccessConfig
from gridtui.protocol.access import Role


class Caller(NamedTuple):
    """A user whom the engine serves."""

    name: str
    role: Role

    @property
    def is_owner(self) -> bool:
        return self.role is Role.OWNER


current_caller: ContextVar[Caller] = ContextVar("current_caller")
"""The sender of the request that the current task handles."""


def identify_caller(uid: int, access: AccessConfig) -> Caller:
    """Return the name of `uid` and its role in `access`. This may block on a directory service."""
    name = str(uid)
    entries = {name}
    with suppress(KeyError):
        account = pwd.getpwuid(uid)
        name = account.pw_name
        entries.add(name)
        for gid in os.getgrouplist(name, account.pw_gid):
            with suppress(KeyError):
                entries.add(f"@{grp.getgrgid(gid).gr_name}")
    if uid == os.geteuid():
        return Caller(name, Role.OWNER)
    if not entries.isdisjoint(access.operators):
        return Caller(name, Role.OPERATOR)
    return Caller(name, Role.NONE if entries.isdisjoint(access.viewers) else Role.VIEWER)

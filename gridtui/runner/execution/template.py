"""A step template resolved for this node, with the values that its attempts can share."""

import os
from typing import Dict, NamedTuple, Optional, Set, Tuple

from ..process.spawn import find_executable
from ..shared import variables
from ..shared.filesystem import decode_utf8, encode_path, encode_utf8, select_existing_directory
from ..shared.node_info import NodeInfo
from ..shared.process_limits import ResourceLimits
from ..shared.protocol import StagingSpec, StartRequest, StepTemplate, StreamSpec
from .allocation import add_step_variables

# Most path templates use only these, which are much cheaper to build than all pseudo-variables.
_BASIC_PATH_VARIABLES = {"dir", "job", "name", "id", "attempt", "temp", "file", "out", "rep"}
# A nested gridtui must not pass its own attempt's files to the subjobs that it submits.
_UNINHERITED_ENV_NAMES = ["GRIDTUI_OUTPUT"]


class SetupResult(NamedTuple):
    """The state in which a queue's `setup` lines left their shell."""

    env: Dict[bytes, bytes]
    child_limits: ResourceLimits


class SetupRun:
    """One execution of a queue's `setup` lines, which all attempts of the job share."""

    def __init__(self) -> None:
        self.has_ended = False
        self.result: Optional[SetupResult] = None
        self.error_message = ""
        self.waiting_attempt_ids: Set[int] = set()


class PreparedTemplate:
    """A step template with its working directory, environment and executables cached."""

    def __init__(
        self, template: StepTemplate, node: NodeInfo, child_limits: ResourceLimits
    ) -> None:
        """Resolve `template`. `child_limits` are those that a child does not simply inherit."""
        self.child_limits = child_limits
        self.received_template = template
        if template.staging:
            template = template._replace(staging=StagingSpec(*template.staging))
        if not template.staging or template.staging.shared_directory:
            directories = template.working_directory, template.fallback_directory
            template = template._replace(working_directory=select_existing_directory(*directories))
        self.template = template
        self.node = node
        home = node.home_directory
        self.working_directory = variables.resolve_path(template.working_directory, home, home)
        self.needs_shell = template.exec_line.strip() not in ("", "$task", "${task}")
        self.streams = StreamSpec(*template.streams) if template.streams else None
        self.last_path_collisions: Dict[str, Tuple[str, int]] = {}
        """By setting, the last requested path that existed, and the suffix it received."""
        path_templates = [
            template.temp_path_template,
            template.output_path_template,
            self.streams.error_path_template if self.streams else "",
            template.report_path_template,
            template.hooks.get("use_file", ""),
        ]
        names = {name for path in path_templates for name in variables.find_path_variables(path)}
        self._node_variables = variables.find_node_variables(template.temp_path_template)
        names.difference_update(self._node_variables)
        self.unknown_variables = sorted(names - variables.PSEUDO_VARIABLE_NAMES)
        self._uses_basic_variables = names <= _BASIC_PATH_VARIABLES
        self._setup_result: Optional[SetupResult] = None
        self._common_env: Optional[Dict[bytes, bytes]] = None
        self._temp_parent: Optional[str] = None
        self._executable_cache: Dict[Tuple[str, Optional[bytes]], str] = {}

    def build_path_variables(self, start: StartRequest) -> Dict[str, str]:
        """Return the pseudo-variables that this template's paths use, for one attempt."""
        node = self.node
        if not self._uses_basic_variables:
            return variables.build_path_variables(
                self.template, start, node.user, node.home_directory, node.name
            )
        values = {
            "dir": self.working_directory,
            "job": str(self.template.job_id),
            "name": start.file_stem,
            "id": variables.escape_slashes(start.subjob_id),
            "attempt": str(start.attempt_number),
        }
        values.update(temp="", file="", out="", rep="")
        return values

    def build_env(self, start: StartRequest) -> Dict[bytes, bytes]:
        """Return a new environment for an attempt. Raise ValueError if it cannot be encoded."""
        env = self._get_common_env().copy()
        env.update(_encode_env(start.env))
        env[b"GRIDTUI_ID"] = encode_utf8(start.subjob_id)
        return env

    def _get_common_env(self) -> Dict[bytes, bytes]:
        if self._common_env is None:
            env = dict(self._setup_result.env) if self._setup_result else self.build_base_env()
            for name in self.template.unset_env_names + _UNINHERITED_ENV_NAMES:
                env.pop(encode_utf8(name), None)
            add_step_variables(env, self.template, self.node)
            # Output goes to a file, for which Python would buffer whole blocks.
            env.setdefault(b"PYTHONUNBUFFERED", b"1")
            env[b"PWD"] = encode_utf8(self.working_directory)
            self._common_env = {**env, **_encode_env(self.template.env)}
        return self._common_env

    def build_base_env(self) -> Dict[bytes, bytes]:
        """Return the submitter's or the node's variables, as they are before `setup`."""
        if self.template.base_env is not None:
            return _encode_env(self.template.base_env)
        env = dict(self.node.env)
        # Many submitters share a connection. A value that the node has changed is kept.
        for name, sent_value, value in self.template.forwarded_env or ():
            key = encode_utf8(name)
            if env.get(key) == (None if sent_value is None else encode_utf8(sent_value)):
                env.pop(key, None)
                if value is not None:
                    env[key] = encode_utf8(value)
        return env

    def apply_setup_result(self, result: SetupResult) -> None:
        """Use the environment and the limits of `result` for all later processes."""
        if result is not self._setup_result:
            self._setup_result = result
            self.child_limits = result.child_limits
            self._common_env = None
            self._temp_parent = None

    def get_temp_parent(self) -> str:
        """Return the directory in the subjobs' TMPDIR if it exists, or else the default one."""
        if self._temp_parent is None:
            path = decode_utf8(self._get_common_env().get(b"TMPDIR", b""))
            if not (os.path.isabs(path) and os.path.isdir(encode_path(path))):
                # A local runner's own TMPDIR is that of the shell that started the engine.
                path = self.node.temp_directory if self.template.base_env is None else "/tmp"
            self._temp_parent = path.rstrip("/")
        return self._temp_parent

    def get_node_variables(self) -> Dict[str, str]:
        """Return the value, or "" if it is unset, of each environment variable in `temp`."""
        env = self._get_common_env()
        return {name: decode_utf8(env.get(encode_utf8(name), b"")) for name in self._node_variables}

    def resolve_executable(self, name: str, env: Dict[bytes, bytes]) -> Optional[str]:
        """Find the program `name` on the PATH of `env`, and cache its path as a shell does."""
        key = (name, env.get(b"PATH"))
        path = self._executable_cache.get(key) or find_executable(name, env)
        if path:
            self._executable_cache[key] = path
        return path

    def clear_executable_cache(self) -> None:
        """Discard the paths that `resolve_executable` has cached."""
        self._executable_cache.clear()


def _encode_env(env: Dict[str, str]) -> Dict[bytes, bytes]:
    return {encode_utf8(name): encode_utf8(value) for name, value in env.items()}

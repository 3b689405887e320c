"""Reproduces an attempt's working directory, environment and process limits for a shell."""

import contextlib
import os
import signal
import tempfile
import time
from typing import Callable, Dict, Optional, Tuple

from ..execution import queue_setup
from ..execution.allocation import add_gpu_variables
from ..execution.template import PreparedTemplate
from ..process.child_limits import apply_worker_limits, parse_proc_limits
from ..process.tree import TOKEN_ENV_NAME
from ..shared.filesystem import encode_utf8, format_error_cause
from ..shared.node_info import collect_node_info, parse_environment, read_proc_file
from ..shared.process_limits import ProcessLimits, ResourceLimits
from ..shared.protocol import ResourceGrant, StartRequest, StepTemplate
from ..shared.shell_frames import ShellContext

_SETUP_POLL_SECONDS = 0.01


class ShellError(Exception):
    """The session cannot start. The message is shown to the user."""


def enter_attempt_context(
    context: ShellContext, is_interactive: bool, warn: Callable[[str], None]
) -> Tuple[Dict[bytes, bytes], ProcessLimits]:
    """Change to the attempt's directory and umask, and return its environment and limits.

    A missing directory or a failed `setup` raises ShellError, because a command must not run in
    the wrong one. If `is_interactive`, it is passed to `warn` instead, and the shell still opens.
    """

    def report_problem(problem: str) -> None:
        if not is_interactive:
            raise ShellError(problem)
        warn(problem)

    node = collect_node_info(context.node_name, b"")
    start = StartRequest(*context.start)
    template = StepTemplate(*context.template)
    child_limits: ResourceLimits = {}
    if template.process_limits:
        child_limits, _ = apply_worker_limits(ProcessLimits(*template.process_limits))
    prepared = PreparedTemplate(template, node, child_limits)
    env = _read_command_environment(context.pid, start)
    if env is None:
        if prepared.template.setup_lines:
            _apply_setup(prepared, report_problem)
        env = prepared.build_env(start)
        if start.grant:
            add_gpu_variables(env, ResourceGrant(*start.grant))
        if os.path.isdir(encode_utf8(context.temp_directory)):
            env[b"TEMP_DIR"] = encode_utf8(context.temp_directory)
        child_limits = prepared.child_limits
    else:
        child_limits = parse_proc_limits(read_proc_file(f"{context.pid}/limits"))
    # With the token, a runner would count the shell among the attempt's processes, and kill it.
    env.pop(TOKEN_ENV_NAME, None)
    os.umask(prepared.template.umask)
    directory = context.working_directory or prepared.working_directory
    try:
        os.chdir(encode_utf8(directory))
    except OSError as error:
        report_problem(f"{directory} is unusable on {node.name}: {format_error_cause(error)}.")
        directory = node.home_directory if os.path.isdir(encode_utf8(node.home_directory)) else "/"
        os.chdir(encode_utf8(directory))
    env[b"PWD"] = encode_utf8(directory)
    return env, ProcessLimits(child_limits)


def _read_command_environment(pid: int, start: StartRequest) -> Optional[Dict[bytes, bytes]]:
    """Return the variables of `pid`, or None unless they show that it is the attempt's command."""
    env = parse_environment(read_proc_file(f"{pid}/environ"))
    is_same_attempt = env.get(TOKEN_ENV_NAME, b"").endswith(b".%d" % start.attempt_id)
    is_same_subjob = env.get(b"GRIDTUI_ID") == encode_utf8(start.subjob_id)
    return env if is_same_attempt and is_same_subjob else None


def _apply_setup(prepared: PreparedTemplate, report_problem: Callable[[str], None]) -> None:
    """Run the queue's `setup` lines again, and give `prepared` their result."""
    env = prepared.build_base_env()
    limit_seconds = prepared.template.hook_time_limit_seconds
    with tempfile.TemporaryFile() as result_file, tempfile.TemporaryFile() as output_file:
        pid = queue_setup.spawn_setup_shell(prepared, env, result_file, output_file)
        deadline = time.monotonic() + limit_seconds
        while not os.waitpid(pid, os.WNOHANG)[0]:
            if time.monotonic() > deadline:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            time.sleep(_SETUP_POLL_SECONDS)
        result = queue_setup.read_setup_result(result_file, env)
        if result:
            prepared.apply_setup_result(result)
        else:
            output = queue_setup.read_setup_output(output_file)
            report_problem(f"setup failed on {prepared.node.name}: {output}.")

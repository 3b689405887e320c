"""Running the `setup` lines of a queue of nodes once for a job, to find its environment.

This module is loaded only when a queue has such lines. A batch script runs its own.
"""

import contextlib
import os
import tempfile
import time
from shlex import quote
from typing import IO, Dict, Generator, Iterator, List, Optional

from ..process.child_limits import parse_proc_limits, select_differing_limits, spawn_with_limits
from ..process.exits import format_process_exit
from ..process.inspection import get_session_id
from ..process.spawn import find_executable, spawn_process
from ..process.tree import TOKEN_ENV_NAME
from ..shared.filesystem import decode_utf8, encode_path, format_error_cause
from ..shared.node_info import parse_environment
from .base_attempt import NO_DEADLINE, BaseAttempt
from .template import PreparedTemplate, SetupResult, SetupRun
from .workspace import LaunchError

_MAX_CACHED_RUNS = 16
_MAX_OUTPUT_BYTES = 1000
_SHELL_VARIABLES = (b"_", b"SHLVL", b"OLDPWD", TOKEN_ENV_NAME)


def apply_queue_setup(attempt: BaseAttempt, prepared: PreparedTemplate) -> Iterator[float]:
    """Give `prepared` the result of its setup, which `attempt` runs unless another attempt does.

    Returns early if `attempt` is cancelled. Raises LaunchError if the setup fails. That failure is
    shared with the attempts that were waiting, and a later attempt tries again.
    """
    runs = attempt.context.setup_runs
    key = (prepared.template.job_id, tuple(prepared.template.setup_lines or ()))
    while not attempt.cancel_request:
        run = runs.get(key)
        if run is None:
            if len(runs) >= _MAX_CACHED_RUNS:
                del runs[next(iter(runs))]
            run = runs[key] = SetupRun()
            try:
                run.result = yield from _run_setup(attempt, prepared)
            except LaunchError as error:
                run.error_message = str(error)
            finally:
                run.has_ended = True
                if run.result is None:
                    runs.pop(key, None)
                for attempt_id in run.waiting_attempt_ids:
                    attempt.context.schedule_resume(attempt_id)
        while not (run.has_ended or attempt.cancel_request):
            run.waiting_attempt_ids.add(attempt.attempt_id)
            yield NO_DEADLINE
        if run.error_message:
            raise LaunchError(run.error_message)
        if run.result:
            prepared.apply_setup_result(run.result)
            return


def _run_setup(
    attempt: BaseAttempt, prepared: PreparedTemplate
) -> Generator[float, None, Optional[SetupResult]]:
    """Run the lines as a child of `attempt`, and return their result, or None if cancelled."""
    node = attempt.context.node
    problem = f"setup failed on {node.name}"
    launched_at = time.monotonic()
    limit_seconds = prepared.template.hook_time_limit_seconds
    with contextlib.ExitStack() as files:
        try:
            directory = encode_path(node.runner_directory)
            result_file = files.enter_context(tempfile.TemporaryFile(dir=directory))
            output_file = files.enter_context(tempfile.TemporaryFile(dir=directory))
            initial_env = prepared.build_base_env()
            env = {**initial_env, TOKEN_ENV_NAME: attempt.process_tree.token}
            pid = spawn_setup_shell(prepared, env, result_file, output_file)
        except (OSError, ValueError) as error:
            raise LaunchError(f"{problem}: bash: {format_error_cause(error)}.") from None
        reaper = attempt.context.reaper
        tree = attempt.process_tree
        reaper.register_child(tree, pid)
        yield from attempt.wait_for_process(
            pid, lambda: 0.0 if attempt.cancel_request else launched_at + limit_seconds
        )
        shell_exit = tree.exits_by_pid[pid]
        outcome = format_process_exit(shell_exit) or f"over the {limit_seconds:g} s hook_time_limit"
        result = read_setup_result(result_file, initial_env)
        if shell_exit and shell_exit.exit_status == 0 and result:
            attempt.add_timeline_event("setup", outcome, launched_at)
            return result
        yield from attempt.terminate_processes(
            lambda: {root for root in reaper.get_root_pids(tree) if get_session_id(root) == pid},
            lambda: attempt.kill_requested_at < NO_DEADLINE,
        )
        if attempt.cancel_request:
            return None
        if shell_exit and shell_exit.exit_status == 0:
            outcome = "a line or a login script ended the shell"
        output = read_setup_output(output_file)
        raise LaunchError(f"{problem} ({outcome}): {output}. Correct its lines.")


def read_setup_result(
    result_file: IO[bytes], initial_env: Dict[bytes, bytes]
) -> Optional[SetupResult]:
    """Return what the setup's shell has written, or None if it did not get to its end."""
    result_file.seek(0)
    limits, _, variables = result_file.read().partition(b"\0")
    if not variables:
        return None
    env = {k: v for k, v in parse_environment(variables).items() if k not in _SHELL_VARIABLES}
    env.update({name: initial_env[name] for name in _SHELL_VARIABLES if name in initial_env})
    return SetupResult(env, select_differing_limits(parse_proc_limits(limits)))


def read_setup_output(output_file: IO[bytes]) -> str:
    """Return the end of the setup's output as one line, for an error message."""
    output_file.seek(max(0, output_file.seek(0, os.SEEK_END) - _MAX_OUTPUT_BYTES))
    return " ".join(decode_utf8(output_file.read()).split()).rstrip(".") or "no output"


def spawn_setup_shell(
    prepared: PreparedTemplate,
    env: Dict[bytes, bytes],
    result_file: IO[bytes],
    output_file: IO[bytes],
) -> int:
    """Start bash in the job's directory, or in the home directory if the job's is not here."""
    template = prepared.template
    os.umask(template.umask)
    for directory in prepared.node.home_directory, prepared.working_directory:
        with contextlib.suppress(OSError):
            os.chdir(encode_path(directory))
    # On an SSH node, only a login shell has commands such as "module".
    options = ["--login"] if template.base_env is None else ["--norc"]
    argv = ["bash", *options, "-c", _build_script(template.setup_lines or [])]
    executable = find_executable("bash", env) or "/bin/bash"
    streams = (result_file.fileno(), output_file.fileno(), output_file.fileno())
    return spawn_with_limits(
        lambda: spawn_process(executable, argv, env, streams), prepared.child_limits
    )


def _build_script(lines: List[str]) -> str:
    """Return a script that runs `lines`, and writes its limits and variables to its input file."""
    return "\n".join(
        [
            "exec 19>&0 </dev/null",
            *(
                f"{{ {line}\n}} 19>&- || {{ gridtui_status=$?; "
                f"echo {quote('in: ' + line)}; exit $gridtui_status; }}"
                for line in lines
            ),
            "{ /bin/cat /proc/self/limits; printf '\\0'; /bin/cat /proc/self/environ; } >&19",
        ]
    )

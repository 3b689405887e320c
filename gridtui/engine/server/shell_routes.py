"""Decides how a shell session reaches an attempt's host, and describes the attempt to the relay."""

import socket
import sys
from typing import NamedTuple

from gridtui.batch.scheduler_client import DIALECTS
from gridtui.core.model import Attempt
from gridtui.engine.executors.nodes.connection_settings import read_connection_settings
from gridtui.engine.main_loop import Engine
from gridtui.engine.step_templates import build_start_request, build_step_template
from gridtui.runner.bootstrap.payload import build_bootstrap_command
from gridtui.runner.shared.protocol import AttemptTrace
from gridtui.runner.shared.shell_frames import ShellContext
from gridtui.transports.base import ConnectionTarget


class ShellRoute(NamedTuple):
    """The command that starts a relay, where to run it, and the context to send to the relay."""

    target: ConnectionTarget
    argv: list[str]
    context: ShellContext
    submitter_environ: dict[str, str]
    launcher_env: dict[str, str] | None
    """If set, `argv` is a scheduler's command, which runs on this host with these variables."""


def build_shell_route(engine: Engine, attempt: Attempt, trace: AttemptTrace) -> ShellRoute:
    """Return the route to a node, into a live batch job if its scheduler allows, or to its host."""
    step, config = attempt.subjob.step, engine.state.config
    environ, queue = step.job.submitter.environ, step.plan.queue_config
    node_name = attempt.batch_host or attempt.node_name
    target, python, _ = read_connection_settings(config, node_name, engine.state_directory.path)
    template = build_step_template(step, 0, attempt.is_batch or target.transport == "local")
    launcher: list[str] = []
    if attempt.is_batch and queue and queue.scheduler:
        template = template._replace(setup_lines=list(queue.setup))
        python = queue.python or python
        if attempt.ended_at is None and attempt.batch_job_id:
            dialect = DIALECTS[queue.scheduler].bind_queue(queue, environ)
            launcher = dialect.build_attach_command(attempt.batch_job_id, node_name)
        if not launcher and _is_engine_host(node_name):
            target = target._replace(transport="local")
            python = python or sys.executable
    context = ShellContext(
        node_name=node_name,
        template=template,
        start=build_start_request(attempt, template, config),
        pid=trace.pid if attempt.ended_at is None else 0,
        working_directory=trace.working_directory,
        temp_directory=trace.temp_directory,
    )
    return ShellRoute(
        target=target._replace(agent_socket_path=engine.node_executor.agent_socket_path),
        argv=[*launcher, *build_bootstrap_command(python)],
        context=context,
        submitter_environ=environ,
        launcher_env=environ if launcher else None,
    )


def _is_engine_host(host: str) -> bool:
    hostname = socket.gethostname()
    return host in ("localhost", hostname, hostname.partition(".")[0])

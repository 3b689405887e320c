"""A real engine on the console's event loop, with simulated nodes and jobs of every kind."""

import asyncio
import socket
from pathlib import Path

from gridtui.client import api
from gridtui.client.job_files import load_job_file
from gridtui.client.planner import build_plan
from gridtui.client.scheduled_job import load_scheduled_job
from gridtui.console.state.workers import run_blocking
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import JobKind
from gridtui.engine.directory_lease import DirectoryLease
from gridtui.engine.executors.nodes import connector
from gridtui.engine.main_loop import Engine
from gridtui.engine.schedules import manager as schedule_manager
from gridtui.engine.server.callers import Caller
from gridtui.engine.server.socket_server import serve_client
from gridtui.engine.storage.store import Store
from gridtui.protocol.access import Role
from gridtui.protocol.responses import ScheduledJob
from gridtui.state_directory import StateDirectory
from gridtui.transports.base import AuthenticationPrompt, TransportError, TransportErrorKind
from tests.stress.random_input.determinism import CooperativeSocket, loop
from tests.stress.random_input.simulated_runner import SimulatedRunner

_CONFIG = """\
defaults.queue = "main"
queues.main.nodes = ["node[1-3]"]
queues.short = {nodes = ["node1"], time_limit = "10m"}
nodes."node[1-3]".slots = 6
nodes.offline.slots = 1
"""
_FILES = {
    "sales.placement": "FORMATID=0201\n"
    + "".join(f"STORE{n:02},node{n % 3 + 1};[/a],東京\x1b[2J\n" for n in range(24)),
    "broken.placement": "FORMATID=101\r\nD1，node1\nD1\tnod2\n\udcff\x1b[2J",
    "売上 [bold].txt": "one\ntwo\nthree\n",
    "task.toml": 'kind = "task"\ncommand = ["fail", "[/a]\\u001b[2J"]\nretries = 1\n',
    "long.toml": 'kind = "task"\ncommand = ["hang"]\ngpus = 1\nmemory = "1G"\n',
    "stuck.toml": 'kind = "task"\ncommand = ["true"]\nnodes = ["offline"]\n',
    "grid.toml": 'kind = "grid"\nname = "sales"\nplacement = "sales.placement"\npost = "true"\n'
    'command = ["mixed"]\n[schedule]\ncron = "0 2 * * *"\n',
    "steps.toml": 'kind = "grid"\npre = "partition"\n'
    '[[steps]]\ncommand = ["true"]\n[[steps]]\ncommand = ["hang"]\n',
    "array.toml": 'kind = "array"\ncommand = ["probe"]\n',
    "each.toml": 'kind = "each"\nfiles = ["*.txt", "*.placement"]\ncommand = ["true", "{}"]\n',
    "sweep.toml": 'kind = "sweep"\ncommand = ["mixed", "{n}", "{city}"]\n'
    'params = {n = "1..4", city = ["東京", "[/a]"]}\n',
    "nodes.toml": 'kind = "nodes"\ncommand = ["mixed"]\n',
    "split.toml": 'kind = "split"\nfile = "sales.placement"\nparts = 2\ncommand = ["true"]\n',
    "close.flow": '売上>B,C,[/a](売上:k:p)>E!Z {"売上": {"class": "true", "kv": {"k": "[/]"}},'
    '"B": {"class": "fail"}, "C": {"class": "hang"}, "E": {"class": "true"},'
    '"[/a]": {"type": "job", "file": "array.toml"}, "Z": {"class": "true"}}',
}
_EARLIER_JOB_FILES = [
    f"{name}.toml" for name in ("grid", "task", "array", "each", "sweep", "nodes")
]
_CURRENT_JOB_FILES = ("stuck.toml", "long.toml", "steps.toml", "split.toml", "close.flow")


async def _read_scheduled_job(schedule, _occurrence):
    """Read a schedule's file in this process, as the sandbox denies the engine its child."""
    definition, spec = load_scheduled_job(schedule.definition.path, schedule.name)
    plan = build_plan(spec, StateDirectory.from_environ(), lambda _: None)
    return ScheduledJob(definition, plan, "")


class SimulatedGrid:
    """Serves every EngineClient of this process over a socket pair, in the working directory."""

    def __init__(self):
        for name, text in _FILES.items():
            Path(name).write_bytes(text.encode(errors="surrogateescape"))
        directory = StateDirectory.from_environ()
        directory.create_private_directory()
        directory.user_config_path.parent.mkdir(parents=True)
        directory.user_config_path.write_text(_CONFIG)
        self.client = api.EngineClient(directory, autostart=False)
        self._role = Role.OWNER
        self._runners = {}
        self._unreachable_nodes = {"offline"}
        self._client_tasks = []
        api.connect_to_engine = self._connect_client
        connector.open_transport = self._open_transport
        schedule_manager.read_scheduled_job = _read_scheduled_job
        lease = DirectoryLease(directory, previous_record=None)
        self.engine = Engine(directory, Store(directory.path / "store.sqlite"), lease)

    async def submit_jobs(self):
        """Leave some jobs ended, and others running, held, cancelled, blocked and scheduled."""
        kinds = {await self._submit_file(name) for name in _EARLIER_JOB_FILES}
        await asyncio.sleep(60)
        kinds |= {await self._submit_file(name) for name in _CURRENT_JOB_FILES}
        assert kinds == set(JobKind), f"there is no job of the kinds {set(JobKind) - kinds}"
        await asyncio.sleep(20)
        await self._submit_file("grid.toml")
        await self._run_operation("hold", "sales.STORE23")
        await self._run_operation("cancel", "sales.STORE22")
        await run_blocking(lambda: self.client.add_schedule(load_scheduled_job("grid.toml")[0]))

    async def _submit_file(self, name):
        plan = build_plan(load_job_file(name), self.client.state_directory, lambda _: None)
        await run_blocking(lambda: self.client.submit_job(plan, supersede=True))
        return plan.kind

    async def _run_operation(self, operation, target_id):
        request = OperationRequest(operation, (target_id,), "", note="[/a] 東京")
        await run_blocking(lambda: self.client.run_operation(request))

    def toggle_node(self, name):
        """Disconnect the node `name`, or allow it to connect again."""
        self._unreachable_nodes ^= {name}
        if name in self._unreachable_nodes and name in self._runners:
            self._runners[name].drop_connection("[/a] \x1b[31mconnection reset")

    def request_password(self):
        prompt = AuthenticationPrompt("[/a] \x1b[2J東京's password:", is_secret=True)
        self._client_tasks.append(
            loop.create_task(self.engine.prompt_broker.prompt_user("node1", prompt))
        )

    def reconnect_clients(self, role):
        """Close each client's connection, and serve the next ones with `role`."""
        self._role = role
        for task in self._client_tasks:
            task.cancel()
        self._client_tasks.clear()

    def _connect_client(self, _state_directory):
        client_end, engine_end = socket.socketpair()
        coroutine = serve_client(self.engine, engine_end, Caller("alice", self._role))
        self._client_tasks.append(loop.create_task(coroutine))
        return CooperativeSocket(fileno=client_end.detach())

    async def _open_transport(self, target, _argv, receiver, _prompt_handler):
        if target.node_name in self._unreachable_nodes:
            raise TransportError(TransportErrorKind.UNREACHABLE, "connection refused")
        runner = self._runners.setdefault(target.node_name, SimulatedRunner(target.node_name))
        runner.connect(receiver)
        return runner

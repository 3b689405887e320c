"""Drives the core's Scheduler as the engine does, with simulated nodes and a simulated clock."""

import tomli_w

from gridtui.config.precedence import SettingsResolver
from gridtui.config.schema import Config, ConfigFile
from gridtui.core import job_outcome
from gridtui.core.model import AttemptOutcome
from gridtui.core.operations.request import OperationRequest
from gridtui.core.plan import Submitter
from gridtui.core.reporting import explanations
from gridtui.core.scheduler import Scheduler
from gridtui.core.selection import resolve_selections, resolve_subjob
from gridtui.core.subjob_ranges import iter_members
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.grid import GridSpec, GridStepSpec
from gridtui.specs.planning_context import PlanningContext
from gridtui.specs.task import TaskSpec


def build_config(user=None, site=None):
    user, site = (tomli_w.dumps(tables or {}).encode() for tables in (user, site))
    return Config(ConfigFile("user.toml", user), ConfigFile("site.toml", site))


class CoreSimulator:
    """A scheduler whose default queue has the nodes of `slot_counts`.

    A node connects when the scheduler requests it, unless it is in `unreachable` or `slow`.
    `tables` are added to the configuration.
    """

    def __init__(self, slot_counts, *, unreachable=(), slow=(), **tables):
        nodes = {name: {"slots": count} for name, count in slot_counts.items()}
        queue = {"defaults": {"queue": "main"}, "queues": {"main": {"nodes": list(slot_counts)}}}
        self.scheduler = Scheduler(build_config({"nodes": nodes} | queue | tables), 1000.0)
        self.state = self.scheduler.state
        self.unreachable_nodes = set(unreachable)
        self.slow_nodes = set(slow)
        self.jobs = {}
        self.launched_attempts = []
        self.revoked_attempts = []
        self.notifications = []
        self.probed_nodes = []
        self.events = []

    @property
    def now(self):
        return self.state.now

    def build_plan(self, spec, placement=b""):
        resolver = SettingsResolver(self.state.config, {}, "operator")
        context = PlanningContext(resolver, "/work", lambda *_: placement, lambda _: None)
        return spec.build_plan(context)

    def prepare_job(self, plan):
        return self.scheduler.prepare_job(plan, Submitter("operator", {}, 0o22))

    def submit_plan(self, plan):
        job = self.prepare_job(plan)
        self.jobs[job.id] = job
        self.scheduler.handle_job_submitted(self.now, job)
        self.run_iteration()
        return job

    def submit_grid(self, *lines, format_id="0102", post=None, steps=(), name=None, **settings):
        spec = GridSpec(
            placement="p",
            post=post,
            name=name,
            command=() if steps else ("work",),
            steps=tuple(GridStepSpec(step, (step,)) for step in steps),
            settings=settings,
        )
        placement = "\n".join([f"FORMATID={format_id}", *lines]).encode()
        return self.submit_plan(self.build_plan(spec, placement))

    def submit_task(self, np=1, **settings):
        spec = TaskSpec(command=("work",), np=np, settings=settings)
        return self.submit_plan(self.build_plan(spec))

    def run_iteration(self, seconds=0):
        """Advance the clock by `seconds`, and dispatch until no connection is requested."""
        self.scheduler.advance_time(self.now + seconds)
        while True:
            self.scheduler.dispatch_subjobs()
            self.scheduler.update_blocked_jobs()
            requested_nodes = self.scheduler.take_connection_requests()
            effects = self.scheduler.take_effects()
            self.launched_attempts += effects.attempts_to_launch
            self.revoked_attempts += effects.attempts_to_revoke
            self.notifications += [(job.id, trigger) for job, trigger in effects.notifications]
            self.probed_nodes += effects.nodes_to_probe
            self.events += effects.events
            self.observe_effects(effects)
            nodes = [
                node
                for node in requested_nodes
                if node.name not in self.slow_nodes and not node.is_up
            ]
            if not (nodes or self.state.is_dispatch_incomplete):
                return
            for node in nodes:
                if node.name in self.unreachable_nodes:
                    self._report_disconnected(node, "connection refused")
                else:
                    self._report_connected(node, "journal", None)

    def observe_effects(self, effects):
        """Do nothing. A subclass overrides this to check each iteration's effects."""

    def _report_connected(self, node, journal_id, known_attempt_ids):
        if known_attempt_ids is None:
            known_attempt_ids = [attempt.id for attempt in node.attempts]
        self.scheduler.handle_node_connected(
            self.now,
            node,
            journal_id=journal_id,
            cpu_count=1,
            known_attempt_ids=set(known_attempt_ids),
        )

    def _report_disconnected(self, node, reason):
        self.scheduler.handle_node_disconnected(self.now, node, reason)
        self.scheduler.handle_reconnect_scheduled(self.now, node)

    def connect_node(self, name, journal_id="journal", known_attempt_ids=None):
        """Connect a node whose runner has `known_attempt_ids`, or by default all its attempts."""
        self.unreachable_nodes.discard(name)
        self.slow_nodes.discard(name)
        self._report_connected(self.scheduler.register_node(name), journal_id, known_attempt_ids)
        self.run_iteration()

    def disconnect_node(self, name):
        self.unreachable_nodes.add(name)
        self._report_disconnected(self.scheduler.register_node(name), "no response")
        self.run_iteration()

    def drain_node(self, name, reason="Drained by operator"):
        self.scheduler.handle_node_drained(self.now, self.scheduler.register_node(name), reason)
        self.run_iteration()

    def get_subjob(self, subjob_id):
        return resolve_subjob(str(subjob_id), self.jobs.get)

    def end_attempt(
        self, subjob_id, exit_status=0, end_reason=EndReason.EXITED, elapsed_seconds=1, **fields
    ):
        outcome = AttemptOutcome(
            end_reason=end_reason,
            end_message=fields.pop("end_message", end_reason.value),
            exit_status=exit_status if end_reason is EndReason.EXITED else None,
            started_at=self.now,
            elapsed_seconds=elapsed_seconds,
            **fields,
        )
        attempt = self.get_subjob(subjob_id).live_attempt
        self.scheduler.handle_attempt_ended(self.now, attempt, outcome)
        self.run_iteration()

    def finish_all_attempts(self):
        """End each live attempt successfully, oldest first, until none is dispatched."""
        while self.state.live_attempts:
            self.end_attempt(next(iter(self.state.live_attempts.values())).subjob.id)

    def run_operation(self, operation, *target_ids, **fields):
        request = OperationRequest(operation, tuple(map(str, target_ids)), "operator", **fields)
        selections = resolve_selections(request.target_ids, self.jobs.get)
        lines = self.scheduler.handle_operation(self.now, request, selections)
        self.run_iteration()
        return lines

    @property
    def active_subjob_nodes(self):
        attempts = self.state.live_attempts.values()
        return {attempt.subjob.id: attempt.node_name for attempt in attempts}

    @property
    def launch_order(self):
        return [attempt.subjob.id for attempt in self.launched_attempts]

    def get_subjob_states(self, job):
        return {subjob.id: subjob.state for subjob in iter_members(job.subjobs)}

    def explain_state(self, subjob_id):
        return explanations.explain_subjob(self.state, self.get_subjob(subjob_id))

    def get_job_result(self, job):
        return job_outcome.get_job_state(job), job_outcome.get_exit_code(job)

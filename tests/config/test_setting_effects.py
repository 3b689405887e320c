"""Each job setting has an effect in each table that takes it, or gets a message that says why not.

A setting is followed from the file's text to the scheduler's decisions, or to the message that a
runner receives. The runner's own tests cover what it does with that message.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import tomli_w

from gridtui.client.dry_run import describe_plan
from gridtui.config.precedence import SettingsResolver
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.core.scheduler import Scheduler
from gridtui.engine.step_templates import build_start_request, build_step_template
from gridtui.runner.shared.protocol import EndReason
from gridtui.specs.job_files import parse_job_file
from gridtui.specs.planning_context import PlanningContext
from tests.support.core_simulator import CoreSimulator, build_config

PLACEMENT = b"FORMATID=0201\nA,n1;a|b\nB,n1\nC,n1\n"
JOBS = {
    "task": {"command": "work"},
    "grid": {"command": "work", "placement": "p"},
    "array": {"command": "work", "count": 3},
    "each": {"command": "work", "files": ["a", "b", "c"]},
}
CONFIG_TABLES = [
    f"{file}:{table}"
    for file in ("user", "site")
    for table in ("defaults", "users.operator", "queues.main")
]
ORDER_TABLES = ["order:sh", "order:grid", "order:array"]
TABLES = [*CONFIG_TABLES, *(f"job:{kind}" for kind in (*JOBS, "flow")), "step:", *ORDER_TABLES]
SINGLE_SUBJOB_TABLES = ("job:task", "order:sh")
TABLES_WITHOUT_PLACEMENT = ("job:task", "job:array", "job:each", "step:", "order:sh", "order:array")


class Trial:
    """A simulated engine, and a job for which `table` contains `settings`."""

    def __init__(self, table, settings, *, is_batch):
        self.is_batch = is_batch
        location = {"scheduler": "slurm"} if is_batch else {"nodes": ["n1"]}
        site = {
            "defaults": {"queue": "main"},
            "queues": {"main": dict(location), "other": location},
            "nodes": {"n1": {"slots": 8, "memory": "8G", "gpus": 2}},
        }
        files = {"user": {}, "site": site}
        job = {"kind": "grid"} | JOBS["grid"]
        match table.split(":"):
            case "job", "flow":
                job = {"kind": "flow", "notation": "A", "orders": {"A": job}} | settings
                job["orders"]["A"] = {"type": "grid"} | JOBS["grid"]
            case "job", kind:
                job = {"kind": kind} | JOBS[kind] | settings
            case "step", _:
                job["steps"] = [{"command": job.pop("command")} | settings]
            case "order", kind:
                order = {"type": kind} | JOBS.get(kind, {"class": "work"}) | settings
                job = {"kind": "flow", "notation": "A", "orders": {"A": order}}
            case file, path:
                config_table = files[file]
                for name in path.split("."):
                    config_table = config_table.setdefault(name, {})
                config_table |= settings
        config = build_config(**files)
        self.simulator = CoreSimulator({})
        self.simulator.scheduler = Scheduler(config, 1000.0)
        self.simulator.state = self.simulator.scheduler.state
        spec, errors = parse_job_file(tomli_w.dumps(job).encode())
        errors += config.user_file.diagnostics + config.site_file.diagnostics
        self.messages = [error.message for error in errors]
        resolver = SettingsResolver(config, {}, "operator")
        context = PlanningContext(resolver, "/work", lambda *_: PLACEMENT, self.messages.append)
        self.plan = spec and spec.build_plan(context)

    def submit_job(self):
        """Submit the job, and return its first subjob."""
        return next(iter(self.simulator.submit_plan(self.plan).subjobs))

    def fail_attempt(self, **outcome):
        """Submit the job, end its first attempt with `outcome`, and return that subjob."""
        subjob = self.submit_job()
        self.simulator.end_attempt(subjob.id, **{"exit_status": 3} | outcome)
        return subjob


def read_template(path):
    """Return an observer of the field at the dotted `path` in the runner's step template."""

    def observe(trial):
        value = build_step_template(trial.submit_job().step)
        for name in path.split("."):
            value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
        return value

    return observe


def count_running(job_count):
    def observe(trial):
        for _ in range(job_count):
            trial.submit_job()
        return len(trial.simulator.state.live_attempts)

    return observe


def check_fills_node(directive):
    """Return an observer of whether a subjob takes a whole node, or requests it in a batch job."""

    def observe(trial):
        if trial.is_batch:
            return directive in describe_plan(trial.plan, trial.simulator.state.config)
        return count_running(2)(trial) == 1

    return observe


def get_first_job_to_start(trial):
    trial.simulator.slow_nodes.add("n1")
    trial.simulator.submit_task(priority=15)
    trial.submit_job()
    trial.simulator.connect_node("n1")
    return trial.simulator.launched_attempts[0].subjob.step.job.id


def get_state_after_delay(trial, seconds=20):
    subjob = trial.submit_job()
    trial.simulator.run_iteration(seconds)
    return subjob.state


def get_state_without_node(trial):
    trial.simulator.unreachable_nodes.add("n1")
    return get_state_after_delay(trial)


def count_attempts(trial):
    subjob = trial.fail_attempt()
    trial.simulator.run_iteration(20)
    return subjob.latest_attempt.number


def get_time_limit_of_retry(trial):
    subjob = trial.fail_attempt(end_reason=EndReason.TIMED_OUT)
    return subjob.effective_plan.settings.time_limit


def count_skipped(trial):
    return trial.fail_attempt().step.state_counts["skipped"]


def count_notifications(trial):
    trial.submit_job()
    trial.simulator.finish_all_attempts()
    return len(trial.simulator.notifications)


def get_job_state_after_one_failure(trial):
    job = trial.fail_attempt().step.job
    trial.simulator.finish_all_attempts()
    return trial.simulator.get_job_result(job)[0]


def get_node_after_failover(trial):
    """Return where a data id's second step runs, if its first ran on a node that is now drained."""
    simulator = trial.simulator
    simulator.slow_nodes.add("n1")
    subjob = trial.submit_job()
    simulator.run_operation("move", subjob.id, node_name="n2")
    simulator.drain_node("n2")
    simulator.connect_node("n1")
    simulator.finish_all_attempts()
    return subjob.step.job.steps[1].subjobs[0].node_name


def get_program(trial):
    return trial.submit_job().step.plan.command[0]


def get_second_info_value(trial):
    subjob = trial.submit_job()
    template = build_step_template(subjob.step)
    request = build_start_request(subjob.live_attempt, template, trial.simulator.state.config)
    return request.env.get("UGPSM_DATAINFO02")


class Effect(NamedTuple):
    """With the setting at `value`, `observe` returns `expected`. Without it, it does not."""

    value: object
    observe: Callable[[Trial], object]
    expected: object
    other_settings: dict = {}  # noqa: RUF012


def pass_to_runner(path, value, **other_settings):
    return Effect(value, read_template(path), value, other_settings)


EFFECTS = {
    "queue": pass_to_runner("queue_name", "other"),
    "priority": Effect(20, get_first_job_to_start, 2),
    "cpus": Effect(8, check_fills_node("--cpus-per-task=8"), True),
    "memory": Effect("8G", check_fills_node("--mem=8192M"), True),
    "gpus": Effect(2, check_fills_node("gpu:2"), True),
    "resources": Effect("db", count_running(2), 1),
    "temp": pass_to_runner("temp_path_template", "/scratch/$id"),
    "out": pass_to_runner("output_path_template", "$id.log"),
    "err": pass_to_runner("streams.error_path_template", "$id.err"),
    "stdin": Effect("input", read_template("streams.has_stdin_file"), True),
    "shell": Effect("bash", get_program, "bash"),
    "rep": pass_to_runner("report_path_template", "$id.log"),
    "send": Effect("a", lambda trial: bool(read_template("staging.shared_inputs_id")(trial)), True),
    "fetch": pass_to_runner("staging.fetch_patterns", ["*.json"]),
    "time_limit": pass_to_runner("time_limit_seconds", 7),
    "deadline": Effect(10, lambda trial: get_state_after_delay(trial).startswith("cancel"), True),
    "cancel_wait_time": pass_to_runner("cancel_wait_seconds", 7),
    "datainfo_delimiter": Effect("|", get_second_info_value, "b"),
    "warning_threshold": Effect(3, lambda trial: trial.fail_attempt().state, "succeeded"),
    "error_threshold": Effect(3, lambda trial: trial.fail_attempt().state, "warning"),
    "retries": Effect(1, count_attempts, 2),
    "retry_delay": Effect(100, count_attempts, 1, {"retries": 1}),
    "retry_growth": Effect(2, get_time_limit_of_retry, 20, {"retries": 1, "time_limit": 10}),
    "max_failures": Effect(1, count_skipped, 2, {"max_running": 1}),
    "tolerated_failures": Effect(1, get_job_state_after_one_failure, "warning"),
    "failover": Effect(
        True, get_node_after_failover, "n1", {"command": [], "steps": [{"command": "work"}] * 2}
    ),
    "max_running": Effect(1, count_running(1), 1),
    "node_wait_time": Effect(10, get_state_without_node, "skipped"),
    "hook_time_limit": pass_to_runner("hook_time_limit_seconds", 7),
    "just_exec_delay": pass_to_runner("just_exec_delay_seconds", 7, just_exec="hook"),
    "keep_background": pass_to_runner("keep_background", True),
    "coll_nodes": Effect(
        True, read_template("hooks.node_line"), "a", {"use_file": "f", "file_line": "a"}
    ),
    "notify": Effect("mail", count_notifications, 1),
    "exec_line": pass_to_runner("exec_line", "nice $task"),
    **{
        name: pass_to_runner(f"hooks.{name}", "text")
        for name in ("pre_exec", "just_exec", "kill_script", "post_exec", "use_file")
    },
    **{name: pass_to_runner(f"hooks.{name}", "text") for name in ("exec_write", "post_exec_write")},
    **{
        name: Effect("a\\t\\\\n\\n", read_template(f"hooks.{name}"), "a\t\\n\n", {"use_file": "f"})
        for name in ("file_head", "file_line", "file_tail")
    },
}


def expects_message(name, table):
    """Return whether `name` cannot apply in `table`, where a message must say so."""
    if name == "queue":
        return table.endswith("queues.main")
    if name == "shell":
        return table == "order:sh"
    if name == "datainfo_delimiter":
        return table in TABLES_WITHOUT_PLACEMENT
    return SETTING_DEFINITIONS[name].is_job_level and table in ("step:", *ORDER_TABLES)


def is_observable(name, table, is_batch):
    if name == "failover":
        return table in ("job:grid", "order:grid") and not is_batch
    if name in ("max_running", "max_failures"):
        return table not in SINGLE_SUBJOB_TABLES
    # These two observers need a node that connects late, and a batch queue has no nodes.
    return name not in ("priority", "node_wait_time") or not is_batch


def test_every_setting_is_listed():
    assert sorted(EFFECTS) == sorted(SETTING_DEFINITIONS), "add the setting's effect to EFFECTS"


@pytest.mark.parametrize("is_batch", [False, True], ids=["nodes", "batch"])
@pytest.mark.parametrize("name", EFFECTS)
def test_setting_has_an_effect_in_every_table(name, is_batch):
    value, observe, expected, other_settings = EFFECTS[name]
    for table in TABLES:
        if not is_observable(name, table, is_batch):
            continue
        trial = Trial(table, other_settings | {name: value}, is_batch=is_batch)
        if expects_message(name, table):
            assert any(name in message for message in trial.messages), table
        else:
            assert (trial.messages, observe(trial)) == ([], expected), table
            assert observe(Trial(table, other_settings, is_batch=is_batch)) != expected, table


@pytest.mark.parametrize("name", ["file_line", "retry_delay", "retry_growth", "just_exec_delay"])
def test_setting_without_its_prerequisite_gets_a_warning(name):
    for table in ("job:task", "job:flow", "step:", "order:sh"):
        (message,) = Trial(table, {name: EFFECTS[name].value}, is_batch=False).messages
        assert f"{name} has no effect without" in message

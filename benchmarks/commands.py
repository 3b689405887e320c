"""Wall time of every command and of the Python API, on a job of a usual size and ten times that.

SCALE_DIVISOR in the environment divides all sizes, to try the benchmark quickly.
"""

import json
import os
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterable

from benchmarks.measurement import open_local_environment, report_row, time_command, wait_for_job
from tests.support.cli_environment import CliEnvironment

SCALE_DIVISOR = int(os.environ.get("SCALE_DIVISOR", 1))
USUAL_SUBJOB_COUNT = 4000 // SCALE_DIVISOR
LARGE_SUBJOB_COUNT = 10 * USUAL_SUBJOB_COUNT
HUGE_SUBJOB_COUNT = 1_000_000 // SCALE_DIVISOR
RUN_COUNT = 3
SUBJOBS_PER_PROCESS = 250
"""A job of 4,000 subjobs is compared with 16 running subjobs, and with 16 schedules."""

# "{job}" in a command is replaced by the job's ID, and "{count}" by its number of subjobs.
QUERY_COMMANDS = [
    "status",
    "status {job}",
    "status --json {job}",
    "status --state failed {job}",
    "why {job}",
    "why {job}.7",
    "logs {job}.7",
    "report {job}.7",
    "report {job}",
    "report --json {job}",
    "results {job}",
    "results --csv {job}",
    "results --json {job}",
    "stats {job}",
    "stats --json {job}",
    "events {job}",
    "wait {job}",
    "wait {job}.7",
    "note {job} checked",
    "shell {job}.7 -- true",
    "nodes",
    "nodes check local",
    "nodes login local",
    "nodes run --local -- true",
    "config show",
    "engine status",
    "engine reload",
]
# Each reads all of the job's output files, and is run once.
OUTPUT_COMMANDS = [
    "logs {job}",
    "logs --grep do.e {job}",
    "logs --tail 1 --tag {job}",
    "logs --fold {job}",
]
# Each follows `job = gridtui.get_job(ID)` in a new process, and is timed without that.
API_STATEMENTS = [
    "job.get_status()",
    "job.wait()",
    "job.get_stats()",
    "job.get_results()",
    "list(job.iter_completed())",
    "job.read_output(7)",
    "job.read_output()",
    "gridtui.list_jobs()",
]
API_OPERATION_STATEMENTS = [
    "job.rerun(7)",
    "job.cancel()",
    "gridtui.submit(kind='sweep', params=dict(n=range({count})), command='true')",
    "gridtui.submit_file('job.toml')",
]
API_SCRIPT = """
import sys, time, gridtui
job = gridtui.get_job(sys.argv[1])
started_at = time.perf_counter()
exec(sys.argv[2])
print(time.perf_counter() - started_at)
"""
# Ordered so that each operation changes the job, whose subjobs wait for a drained node.
OPERATION_COMMANDS = [
    "hold {job}",
    "priority 20 {job}",
    "release {job}",
    "move --to spare {job}",
    "cancel {job}",
    "rerun --detach {job}",
    "cancel --now {job}",
    "accept {job}.7",
    "rerun --detach -m again {job}",
    "suspend {job}",
    "resume {job}",
    "cancel -m late {job}",
    "rerun --detach --reload {job}",
    "cancel -m reloaded {job}",
]
RUNNING_JOB_COMMANDS = [
    "status {job}",
    "why {job}",
    "signal CONT {job}",
    "suspend {job}",
    "resume {job}",
    "cancel --now {job}",
]
# These files have a tenth as many entries as the job has subjobs, to fit a placement's limit.
SUBMIT_COMMANDS = [
    "check job.placement job.flow job.toml",
    "run --detach -- true",
    "run --detach --at +90m --due +3h -- true",
    "run --detach --depends-on {job} --wait-for-file missing -- true",
    "grid --detach job.placement -- true",
    "submit --detach job.toml",
    "flow --detach job.flow",
    "flow --tree job.flow",
    "each --detach --from names -- true",
    "sweep --detach --commands names",
    "sweep --detach --param n=1..{count} -- true",
    "split --detach --parts 16 rows.csv -- cat",
    "sweep --detach --csv rows.csv -- true",
]
SCHEDULED_JOB_TEXT = 'kind = "task"\ncommand = "true"\n[schedule]\ncron = "0 2 1 1 *"\n'
SCHEDULE_COMMANDS = [
    "schedule add schedule0.toml",
    "schedule list",
    "schedule next schedule0.toml",
    "schedule pause schedule0",
    "schedule resume schedule0",
    "schedule run schedule0",
    "schedule remove schedule0",
]


class CommandTimer:
    """Runs commands on the job `job_id`, and collects their wall times in `durations` by label."""

    def __init__(self, cli_env: CliEnvironment, subjob_count: int) -> None:
        self.cli_env = cli_env
        self.subjob_count = subjob_count
        self.job_id = ""
        self.durations: dict[str, float] = {}

    def time_commands(self, commands: Iterable[str], run_count: int = 1, suffix: str = "") -> None:
        for command in commands:
            arguments = shlex.split(command.format(job=self.job_id, count=self.subjob_count))
            label = command.format(job="JOB", count="N") + suffix
            self.durations[label] = time_command(self.cli_env, *arguments, run_count=run_count)

    def time_statements(self, statements: Iterable[str], run_count: int = 1) -> None:
        for statement in statements:
            text = statement.format(count=self.subjob_count)
            durations = [self._time_statement(text) for _ in range(run_count)]
            self.durations[statement.format(count="N")] = statistics.median(durations)

    def _time_statement(self, statement: str) -> float:
        command = [sys.executable, "-Wignore", "-c", API_SCRIPT, self.job_id, statement]
        cli_env = self.cli_env
        return float(subprocess.check_output(command, env=cli_env.env, cwd=cli_env.work_directory))


def write_config(cli_env: CliEnvironment, wide_slot_count: int) -> None:
    nodes = {name: {"transport": "local", "slots": 1} for name in ("main", "spare")}
    nodes["wide"] = {"transport": "local", "slots": wide_slot_count}
    cli_env.write_config(nodes=nodes, queues={"pair": {"nodes": ["main", "spare"]}})


def write_inputs(cli_env: CliEnvironment, subjob_count: int) -> None:
    names = [f"D{number}" for number in range(subjob_count // 10)]
    cli_env.write_placement(*(f"{name},local" for name in names))
    cli_env.write_file("job.toml", 'kind = "grid"\nplacement = "job.placement"\ncommand = "true"\n')
    orders = {name: {"class": "D0"} for name in names}
    cli_env.write_file("job.flow", f"{','.join(names)}\n{json.dumps(orders)}")
    cli_env.write_file("names", "\n".join(cli_env.write_script(name, "true") for name in names))
    cli_env.write_file("rows.csv", "".join(f"{name},x{name}\n" for name in names))


def write_array_file(cli_env: CliEnvironment, subjob_count: int) -> None:
    array_text = f'kind = "array"\ncount = {subjob_count}\ncommand = "/bin/echo"\nqueue = "pair"\n'
    cli_env.write_file("array.toml", array_text)


def add_schedules(cli_env: CliEnvironment, schedule_count: int) -> None:
    for number in range(schedule_count):
        text = f'name = "schedule{number}"\n{SCHEDULED_JOB_TEXT}'
        cli_env.run_cli("schedule", "add", cli_env.write_file(f"schedule{number}.toml", text))


def time_ended_job(timer: CommandTimer) -> None:
    cli_env = timer.cli_env
    arguments = "--local", "--count", timer.subjob_count, "/bin/echo", "done"
    timer.job_id = cli_env.submit_detached("array", *arguments)
    wait_for_job(cli_env, timer.job_id)
    timer.time_commands(QUERY_COMMANDS, RUN_COUNT)
    timer.time_commands(OUTPUT_COMMANDS)
    timer.time_statements(API_STATEMENTS)
    timer.time_commands(["engine stop"])
    timer.time_commands(["status {job}"], suffix=", with no engine running")
    timer.time_commands(["forget {job}"])


def time_running_job(timer: CommandTimer, process_count: int) -> None:
    cli_env = timer.cli_env
    parameter = f"n=1..{process_count}"
    timer.job_id = cli_env.submit_detached(
        "sweep", "--nodes", "wide", "--param", parameter, "--", "sleep", "600"
    )
    cli_env.wait_for_state(timer.job_id, "running")
    timer.time_commands(RUNNING_JOB_COMMANDS, suffix=", on running subjobs")


def time_queued_job(timer: CommandTimer) -> None:
    timer.time_commands(["nodes drain local main spare"])
    timer.job_id = timer.cli_env.submit_detached("submit", "array.toml")
    timer.time_commands(OPERATION_COMMANDS)
    timer.time_statements(API_OPERATION_STATEMENTS)
    timer.job_id = timer.cli_env.submit_detached("submit", "array.toml")
    timer.time_commands(SUBMIT_COMMANDS, RUN_COUNT)


def time_all_commands(subjob_count: int) -> dict[str, float]:
    process_count = max(1, subjob_count // SUBJOBS_PER_PROCESS)
    with open_local_environment() as cli_env:
        write_config(cli_env, process_count)
        write_array_file(cli_env, subjob_count)
        write_inputs(cli_env, subjob_count)
        timer = CommandTimer(cli_env, subjob_count)
        time_ended_job(timer)
        time_running_job(timer, process_count)
        add_schedules(cli_env, process_count)
        timer.time_commands(SCHEDULE_COMMANDS)
        time_queued_job(timer)
        timer.time_commands(["nodes resume local"])
    return timer.durations


def measure_huge_job() -> None:
    with open_local_environment() as cli_env:
        write_config(cli_env, 1)
        write_array_file(cli_env, HUGE_SUBJOB_COUNT)
        timer = CommandTimer(cli_env, HUGE_SUBJOB_COUNT)
        cli_env.run_cli("nodes", "drain", "main", "spare")
        timer.job_id = cli_env.submit_detached("submit", "array.toml")
        timer.time_commands([*OPERATION_COMMANDS, "forget {job}"])
    for label, seconds in timer.durations.items():
        report_row(label, f"{seconds:.2f} s for {HUGE_SUBJOB_COUNT:,}")


def main() -> None:
    usual_durations = time_all_commands(USUAL_SUBJOB_COUNT)
    large_durations = time_all_commands(LARGE_SUBJOB_COUNT)
    for label, seconds in usual_durations.items():
        usual = f"{seconds:.2f} s for {USUAL_SUBJOB_COUNT:,}"
        report_row(label, f"{usual}, {large_durations[label]:.2f} s for {LARGE_SUBJOB_COUNT:,}")
    measure_huge_job()


if __name__ == "__main__":
    main()

"""The idle engine's CPU use with many schedules, and many jobs that wait to start."""

import os
import time
from unittest import mock

from benchmarks.measurement import open_local_environment, report_under
from gridtui.client.planner import build_plan
from gridtui.client.scheduled_job import load_scheduled_job
from gridtui.specs.task import TaskSpec
from tests.support.process_stats import read_cpu_seconds

SCHEDULE_COUNT = 1000
WAITING_JOB_COUNT = 10_000
IDLE_SECONDS = 65
JOB_FILE = 'kind = "task"\nname = "job{}"\ncommand = "true"\n[schedule]\ncron = "0 2 29 2 *"\n'


def main() -> None:
    with open_local_environment() as cli_env, mock.patch.dict(os.environ, cli_env.env):
        cli_env.run_cli("run", "--detach", "--hold", "--", "true")
        client = cli_env.client
        for index in range(SCHEDULE_COUNT):
            path = cli_env.write_file(f"{index}.toml", JOB_FILE.format(index))
            client.add_schedule(load_scheduled_job(str(path))[0])
        for index in range(WAITING_JOB_COUNT):
            conditions = [
                {"at": "+24h"},
                {"depends_on": 1},
                {"wait_for_file": f"{cli_env.work_directory}/{index}.csv"},
            ]
            spec = TaskSpec(command="true", **conditions[index % len(conditions)])
            client.submit_job(build_plan(spec, client.state_directory, print))
        time.sleep(10)
        pid = cli_env.get_engine_pid()
        cpu_seconds = read_cpu_seconds(pid)
        time.sleep(IDLE_SECONDS)
        percent = 100 * (read_cpu_seconds(pid) - cpu_seconds) / IDLE_SECONDS
        title = f"Idle engine, {SCHEDULE_COUNT:,} schedules and {WAITING_JOB_COUNT:,} waiting jobs"
        report_under(title, percent, 1, "%")


if __name__ == "__main__":
    main()

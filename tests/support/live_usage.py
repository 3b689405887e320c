"""The check of a running subjob's usage, which is the same on every kind of queue."""

import sys

from gridtui.runner.shared.sizes import MEBIBYTE
from tests.support.polling import wait_until

_SCRIPT = """
import time
data = b"x" * (40 << 20)
while time.process_time() < 0.2: pass
print("loaded \\x1b]0;title\\x07", flush=True)
time.sleep(600)
"""


def assert_status_shows_usage(cli_env, *options):
    """Start a task with `options`, whose child uses memory, and check `status` and `why`."""
    command = "sh", "-c", '"$0" -c "$1"; true', sys.executable, _SCRIPT
    job_id = cli_env.submit_detached("run", *options, "--", *command)

    def find_sampled_row():
        [row] = cli_env.run_cli_json("status", job_id)["subjobs"]
        is_complete = row["last_line"] and row["memory_used"] > 40 * MEBIBYTE
        return is_complete and row["cpu_time"] >= 0.15 and row

    row = wait_until(find_sampled_row, "a sample of the loaded subjob")
    assert row["state"] == "running" and row["last_line"].startswith("loaded")
    assert row["memory_used"] <= row["peak_memory"] < 100 * MEBIBYTE
    output = cli_env.run_cli("status", job_id).stdout
    assert "MEMORY" in output and "> loaded" in output and "\x1b" not in output
    assert "%, memory " in cli_env.run_cli("why", job_id).stdout
    cli_env.run_cli("cancel", "--now", job_id)
    cli_env.wait_for_state(job_id, "cancelled")

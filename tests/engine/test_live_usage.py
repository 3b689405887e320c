"""Live usage, time left and stragglers through a real engine."""

from gridtui.protocol.requests import WatchRequest
from tests.support.cli_environment import wait_until
from tests.support.engine_patch import patch_engine
from tests.support.live_usage import assert_status_shows_usage

# Records each request for a sample and each pass of the sampling loop, which it speeds up.
RECORDING_PATCH = """
import asyncio, types
from gridtui.engine import runner_connection
from gridtui.engine.monitoring import sampler

def record(text):
    with open({log_path!r}, "a") as file:
        print(text, file=file)

encode_runner_frames = runner_connection.encode_runner_frames

def record_and_encode(messages):
    for message in messages:
        if "Usage" in type(message).__name__:
            record(type(message).__name__)
    return encode_runner_frames(messages)

async def record_and_sleep(_):
    record("tick")
    await asyncio.sleep(0.02)

runner_connection.encode_runner_frames = record_and_encode
sampler.asyncio = types.SimpleNamespace(sleep=record_and_sleep)
"""
# No request is answered, and each looks as if another client had just renewed it.
RENEWED_REQUEST_PATCH = """
from gridtui.engine.executors.nodes.executor import NodeExecutor
from gridtui.engine.monitoring import sampler
NodeExecutor.request_usage = lambda *_: None
sampler.UsageSampler._is_recent = lambda *_: True
sampler._RESPONSE_TIMEOUT_SECONDS = 0.1
"""
IMMEDIATE_STRAGGLER_PATCH = """
from gridtui.core.monitoring import stragglers
stragglers._MIN_EXCESS_SECONDS = 0
"""


def test_status_and_why_show_the_usage_of_an_ssh_subjob(ssh_env):
    assert_status_shows_usage(ssh_env, "--nodes", "n1")


def test_nothing_is_sampled_unless_a_console_watches(cli_env):
    log_path = cli_env.write_file("log", "")
    patch_engine(cli_env, RECORDING_PATCH.format(log_path=str(log_path)))
    job_id = int(cli_env.submit_detached("run", "--", "sh", "-c", "touch ready; exec sleep 600"))
    client = cli_env.client

    def list_requests_during_ticks():
        """Return the requests in the log, once the loop has made ten more passes."""
        tick_count = cli_env.read_lines("log").count("tick")
        wait_until(lambda: cli_env.read_lines("log").count("tick") > tick_count + 10)
        return [line for line in cli_env.read_lines("log") if line != "tick"]

    wait_until(lambda: client.get_job(str(job_id)).job.state_counts == {"running": 1})
    with client.watch_changes(WatchRequest(job_id, (job_id,))):
        client.inspect_subjobs(str(job_id))
        assert not list_requests_during_ticks()
    has_node_usage = has_subjob_usage = False
    with client.watch_changes(WatchRequest(None, (job_id,), samples_usage=True)) as updates:
        for update in updates:
            has_node_usage |= any(node.usage and node.usage.cpu_history for node in update.nodes)
            has_subjob_usage |= any(row.usage for row in update.subjobs_by_job.get(job_id, []))
            if has_node_usage and has_subjob_usage:
                break
    wait_until(lambda: list_requests_during_ticks() == list_requests_during_ticks())


def test_status_returns_although_other_clients_renew_an_unanswered_request(cli_env):
    patch_engine(cli_env, RENEWED_REQUEST_PATCH)
    job_id = cli_env.submit_detached("run", "--", "sleep", "600")
    cli_env.wait_for_state(job_id, "running")
    [row] = cli_env.run_cli_json("status", job_id)["subjobs"]
    assert (row["state"], row["memory_used"]) == ("running", None)


def test_earlier_job_gives_the_time_left_and_a_straggler(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 3}})
    patch_engine(cli_env, IMMEDIATE_STRAGGLER_PATCH)
    command = "--", "sh", "-c", "sleep 0.1; if [ -e slow ]; then sleep 600; fi"
    sweep = "sweep", "--name", "nightly", "--param", "n=1"
    cli_env.run_cli(*sweep, *command)
    cli_env.run_cli("run", *command)
    cli_env.write_file("slow", "")
    job_id = cli_env.submit_detached(*sweep, *command)
    same_id = cli_env.submit_detached("run", *command)
    other_id = cli_env.submit_detached("run", "--", "sh", "-c", "sleep 600")
    wait_until(lambda: cli_env.run_cli_json("status", job_id)["stragglers"])
    assert "× its usual time" in cli_env.run_cli("why", job_id).stdout
    assert f"straggler {job_id}.n=1: " in cli_env.run_cli("status").stdout
    wait_until(lambda: cli_env.run_cli_json("status", same_id)["time_left"] is not None)
    cli_env.wait_for_state(other_id, "running")
    # Both tasks are called "sh", but this one has other arguments.
    assert cli_env.run_cli_json("status", other_id)["time_left"] is None

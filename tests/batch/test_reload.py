"""A reload applies to the subjobs that wait in a batch scheduler's queue."""

import subprocess

from tests.support.cli_environment import wait_until


def test_pending_batch_subjobs_run_the_reloaded_command(paused_env):
    cli_env = paused_env

    def write_job(word):
        command = f"echo {word} >> ran"
        cli_env.write_file(
            "job.toml", f'kind = "array"\ncount = 2\nmax_jobs = 1\ncommand = "{command}"'
        )

    write_job("old")
    cli_env.submit_detached("submit", "job.toml")
    wait_until(lambda: cli_env.get_subjob_reasons(1).count("is Q") == 2)
    write_job("new")
    cli_env.run_cli("rerun", "--reload", "--detach", 1)
    script = cli_env.scheduler.directory / "2.server.run"
    wait_until(lambda: script.exists() and script.read_text(), "a second batch job")
    subprocess.run(["sh", script], check=True, capture_output=True)
    cli_env.run_cli("wait", 1)
    assert cli_env.read_lines("ran") == ["new", "new"]

"""A submit during which the engine dies is sent again, and its job is stored exactly once."""

import pytest

from tests.support.engine_patch import patch_engine

_CRASH_ONCE = """
import os
from gridtui.engine.storage.store import Store
add_job = Store.add_job
def add_job_and_crash(*arguments):
    marker_path = os.environ["HOME"] + "/work/crashed"
    is_first = not os.path.exists(marker_path)
    if {is_stored} or not is_first:
        add_job(*arguments)
    if is_first:
        os.mkdir(marker_path)
        os.kill(os.getpid(), 9)
Store.add_job = add_job_and_crash
"""


@pytest.mark.parametrize("is_stored", [False, True])
def test_job_runs_once_if_the_engine_dies_during_its_submit(cli_env, is_stored):
    patch_engine(cli_env, _CRASH_ONCE.format(is_stored=is_stored))
    cli_env.write_file("input", "data\n")
    command = ["sh", "-c", f"cat input >>{cli_env.work_directory}/runs"]
    cli_env.run_cli("run", "--send=input", "--", *command)
    assert (cli_env.work_directory / "crashed").exists()
    assert cli_env.read_lines("runs") == ["data"]
    assert [job["id"] for job in cli_env.run_cli_json("status")] == [1]

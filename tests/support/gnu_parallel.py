"""Runs GNU parallel, as the reference for differential tests."""

import shutil
import subprocess

from tests.support.prerequisites import require_prerequisite


def run_parallel(cli_env, *arguments, input=""):
    require_prerequisite(shutil.which("parallel"), "GNU parallel")
    command = ["parallel", "--will-cite", "-k", *arguments]
    options = {"cwd": cli_env.work_directory, "env": cli_env.env, "errors": "surrogateescape"}
    return subprocess.run(command, input=input, capture_output=True, check=True, **options).stdout

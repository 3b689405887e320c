"""The `--th:` options and TUTHPC_ variables of qsubarray."""

import pytest
from click.testing import CliRunner

from gridtui.cli.array import array_command


@pytest.fixture
def dry_run(cli_env):
    """Return a function that returns the output of qsubarray's dry run of 100 tasks."""
    site = {"scheduler": "slurm", "account": "lab", "setup": ["module load a"], "cpus": 2}
    cli_env.write_config(queues={"main": {"nodes": ["n1"]}, "site": site})

    def invoke(*options, **env):
        arguments = ["--th:show", "--count=100", *options, "./sweep"]
        result = CliRunner().invoke(array_command, arguments, env=cli_env.env | env)
        assert result.exit_code == 0, result.exception
        assert "Nothing was submitted" in result.output
        return result.output

    return invoke


def test_documented_defaults_undo_default_arguments(dry_run):
    defaults = "--th:g=5,--th:s=2,--th:mem=8,--th:w=3"
    script = dry_run("--scheduler=slurm", TUTHPC_DEFAULT_ARGS=defaults)
    assert all(text in script for text in ("--array=0-19%2", "--mem=8192M", "--time=3:00:00"))
    for memory in ("0", "-1"):
        options = ("--th:g=0", "--th:s=0", f"--th:mem={memory}", "--th:w=0", "--scheduler=slurm")
        assert dry_run(*options, TUTHPC_DEFAULT_ARGS=defaults) == dry_run("--scheduler=slurm")


def test_memory_per_cpu_is_multiplied_by_the_effective_cpus(dry_run):
    assert "memory = 12288M" in dry_run("--th:q=site", "--th:pmem=6")
    assert "--mem=36864M" in dry_run("--th:q=site", "--th:pmem=6", "--th:p=3", "--th:g=2")


def test_variables_add_to_the_directives_and_setup_of_the_queue(dry_run):
    variables = {"TUTHPC_QSUB_ARGS": "--qos=long", "TUTHPC_STARTUP_SCRIPT": "source ~/.bashrc"}
    script = dry_run("--th:q=site", **variables)
    assert "#SBATCH --qos=long" in script
    assert script.index("module load a") < script.index("source ~/.bashrc")


def test_queue_name_is_a_partition_if_another_option_chooses_the_scheduler(dry_run):
    assert "100 subjobs on n1" in dry_run("--th:q=main")
    assert "--partition=main" in dry_run("--scheduler", "slurm", "--th:q=main")
    script = dry_run("--th:q=main", "--queue=site", "--scheduler=slurm")
    assert "--partition=main" in script and "--account=lab" in script


def test_startup_script_runs_on_a_local_queue(cli_env):
    arguments = ("array", "--local", "--count=1", "sh", "-c", "echo $GREETING > greeting")
    cli_env.run_cli(*arguments, env={"TUTHPC_STARTUP_SCRIPT": "export GREETING=hello"})
    assert cli_env.read_lines("greeting") == ["hello"]

"""The wall time, partition and packing keys, which every kind of job has."""

import json

import pytest

OPTIONS = "--scheduler slurm --dry-run --partition gpu --walltime 5m --max-running-jobs 2"


def get_directives(result):
    return {line.removeprefix("#SBATCH ") for line in result.stdout.splitlines()}


@pytest.mark.parametrize(
    ("command", "arguments", "expected_directives"),
    [
        ("run", "--np 3 -- true", "--ntasks=3"),
        ("grid", "job.placement -- true", "--ntasks=2 --array=0-2%2"),
        ("each", "a b c d e f g h -- true", "--ntasks=2 --array=0-2%2"),
        ("submit", "job.toml", "--ntasks=2 --array=0-2%2"),
    ],
)
def test_options_apply_to_every_kind(cli_env, command, arguments, expected_directives):
    for name in "abcdefgh":
        cli_env.write_file(name, "")
    cli_env.write_placement(*(f"{name},n1" for name in "abcdefgh"))
    cli_env.write_file("job.toml", 'kind = "array"\ncommand = "true"\ncount = 8\nwalltime = "9h"')
    words = f"{OPTIONS} --group-size 2 --max-jobs 3 {arguments}".split()
    directives = get_directives(cli_env.run_cli(command, *words))
    assert directives >= {"--partition=gpu", "--time=0:05:00", *expected_directives.split()}


def test_order_inherits_keys_of_flow_unless_it_has_its_own(cli_env):
    orders = json.dumps({"a": {"class": "a.sh", "walltime": "1h"}})
    directives = get_directives(cli_env.run_cli("flow", *OPTIONS.split(), "a", "--orders", orders))
    assert directives >= {"--partition=gpu", "--time=1:00:00"}


def test_time_limit_over_walltime_is_rejected(cli_env):
    cli_env.write_config(queues={"short": {"scheduler": "slurm", "directives": ["-t 10"]}})
    arguments = "--queue", "short", "--time-limit", "11m", "--dry-run", "--", "true"
    assert "batch jobs, 10m" in cli_env.run_cli("run", *arguments, expected_exit_code=2).stderr
    cli_env.run_cli("run", "--walltime", "11m", *arguments)


def test_partition_cannot_add_a_directive(cli_env):
    arguments = "--scheduler", "slurm", "--dry-run", "--partition", "a --exclusive", "--", "true"
    assert "must be a word" in cli_env.run_cli("run", *arguments, expected_exit_code=2).stderr


def test_walltime_without_scheduler_is_reported(cli_env):
    result = cli_env.run_cli("run", "--walltime", "5m", "--dry-run", "--", "true")
    assert "has no effect without a batch scheduler" in result.stderr


@pytest.mark.parametrize(
    ("line", "arguments", "expected_warning"),
    [
        ("#SBATCH --time=5", "run --scheduler slurm -- ./job.sh", "#SBATCH lines in ./job.sh"),
        ("#$ -l h_rt=300", "run --scheduler sge -- bash job.sh", "#$ lines in job.sh"),
        ("#PBS -q long", "array --scheduler pbspro --count 2 ./job.sh", "#PBS lines in ./job.sh"),
        ("#SBATCH -t 5", "run --scheduler slurm --shell sh -- ./job.sh", "#SBATCH lines"),
        ("##SBATCH --time=5", "run --scheduler slurm -- ./job.sh", None),
        ("#SBATCH --time=5", "run --scheduler slurm -- cat job.sh", None),
        ("#SBATCH --time=5", "run --scheduler slurm -- ./missing.sh", None),
        ("#SBATCH --time=5", "run --local -- ./job.sh", None),
    ],
)
def test_directives_in_script_are_reported(cli_env, line, arguments, expected_warning):
    cli_env.write_script("job.sh", line)
    command, *words = arguments.split()
    stderr = cli_env.run_cli(command, "--dry-run", *words).stderr
    assert expected_warning in stderr if expected_warning else "warning" not in stderr

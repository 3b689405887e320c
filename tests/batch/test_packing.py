"""Array announcements, the rules that pack subjobs into batch jobs, and the batch script."""

import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.batch.script import render_environment_file
from gridtui.config.schema import QueueConfig
from gridtui.config.settings import DEFAULT_SETTINGS, Settings
from gridtui.core.plan import BatchOptions, StepPlan, SubjobSpec
from gridtui.core.resources import GrownLimits
from gridtui.core.scheduling.batch_packing import BatchRequirements, HostSelector, plan_submissions
from gridtui.errors import GridtuiError
from gridtui.formats.array_protocol import parse_round_sizes

fast_settings = settings(derandomize=True, max_examples=60, deadline=None)


@pytest.mark.parametrize(
    ("task_count", "options", "job_count", "cpu_count"),
    [
        (100, "g=20 m=2", 2, 20),
        (100, "g=7", 15, 7),
        (250, "m=100", 100, 1),
        (100, "p=4 g=5", 20, 20),
        (100, "p=4 g=5 m=2", 2, 20),
    ],
)
def test_packing_options_set_array_size_and_cpus(
    cli_env, task_count, options, job_count, cpu_count
):
    options = [f"--th:{option}" for option in [*options.split(), "show=true"]]
    lines = cli_env.run_cli(
        "array", "--scheduler", "slurm", "--count", task_count, *options, "x"
    ).stdout.split("\n")
    assert f"#SBATCH --array=0-{job_count - 1}" in lines
    directives = dict(line.split("=", 1) for line in lines if re.match("#SBATCH .*=", line))
    assert (
        int(directives["#SBATCH --ntasks"]) * int(directives["#SBATCH --cpus-per-task"])
        == cpu_count
    )


@fast_settings
@given(st.integers(1, 400), st.integers(1, 25), st.integers(1, 120), st.integers(1, 50))
def test_batch_job_count_follows_group_size_and_limits(
    task_count, group_size, max_jobs, max_array_size
):
    queue = QueueConfig(scheduler="slurm", max_array_size=max_array_size)
    plan = StepPlan(
        "r1", DEFAULT_SETTINGS, queue_config=queue, batch_options=BatchOptions(group_size, max_jobs)
    )
    sizes = [
        item.batch_job_count for item in plan_submissions(plan, BatchRequirements(), task_count)
    ]
    assert sum(sizes) == min(-(-task_count // group_size), max_jobs)
    assert sizes[:-1] == [max_array_size] * (len(sizes) - 1)
    assert 0 < sizes[-1] <= max_array_size


def test_subjobs_with_resource_get_one_batch_job_each():
    plan = StepPlan("main", DEFAULT_SETTINGS, batch_options=BatchOptions(group_size=4))
    (group,) = plan_submissions(plan, BatchRequirements(resource_name="db"), 2)
    assert (group.batch_job_count, group.group_size) == (2, 1)


def test_retries_with_grown_memory_get_one_batch_job_each():
    plan = StepPlan("main", Settings(memory="2G"), batch_options=BatchOptions(group_size=4))
    requirements = BatchRequirements(grown_limits=GrownLimits(plan.memory_bytes, None))
    (group,) = plan_submissions(plan, requirements, 3)
    assert (group.batch_job_count, group.group_size) == (3, 1)


def test_node_group_is_assigned_round_robin_and_retry_uses_next_host():
    select_host = HostSelector().select_host
    hosts = ("a", "b")
    group_spec = SubjobSpec("x", is_node_group=True)
    assert [select_host(group_spec, hosts) for _ in range(3)] == ["a", "b", "a"]
    assert [select_host(SubjobSpec("x"), hosts, count) for count in (0, 0, 1)] == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("scheduler", "directives"),
    [
        (
            "slurm",
            "--array=0-2%2|--time=1:30:00|--mem=2048M|--partition=gpu|--dependency=afterany:9",
        ),
        ("sge", "-t 1-3|-tc 2|-pe smp 4|-l h_rt=1:30:00|-l h_vmem=512M|-q gpu|-hold_jid 9|-r n"),
        ("torque", "-t 0-2%2|-l nodes=1:ppn=4|-l mem=2048mb|-l walltime=1:30:00|-q gpu|-r n"),
        ("pbspro", "-J 0-2%2|-l select=1:ncpus=4:mem=2048mb|-W depend=afterany:9|-q gpu|-r y"),
    ],
)
def test_dry_run_prints_batch_script_without_environment(cli_env, scheduler, directives):
    options = [f"--th:{option}" for option in ("p=4", "s=2", "w=1.5", "mem=2", "q=gpu", "a=9")]
    arguments = "array", "--dry-run", "--scheduler", scheduler, "--count", 3, *options, "x"
    output = cli_env.run_cli(*arguments, env={"TOKEN": "hunter2"}).stdout
    actual_directives = {
        line.partition(" ")[2] for line in output.splitlines() if line.startswith("#")
    }
    assert actual_directives >= set(directives.split("|"))
    assert "hunter2" not in output


@fast_settings
@given(st.lists(st.integers(0, 1000), min_size=1, max_size=20), st.sampled_from(["\n", "\r\n"]))
def test_announcements_are_parsed_among_other_output(counts, ending):
    lines = [f"TUTHPCLIB4D:submit:{n}{ending}said TUTHPCLIB4D:submit:7{ending}" for n in counts]
    assert parse_round_sizes(b"\xef\xbb\xbf" + "".join(lines).encode() + b"\xff") == counts


@pytest.mark.parametrize(
    "suffix", ["submit:-1", "submit:1.5", "submit:", "other:1", "submit:" + "9" * 5000]
)
def test_malformed_announcement_is_rejected(suffix):
    with pytest.raises(GridtuiError):
        parse_round_sizes(f"TUTHPCLIB4D:submit:1\nTUTHPCLIB4D:{suffix}\n".encode())


def test_round_count_is_limited_to_1000():
    assert len(parse_round_sizes(b"TUTHPCLIB4D:submit:1000\n" * 1000)) == 1000
    with pytest.raises(GridtuiError, match="1,000 rounds"):
        parse_round_sizes(b"TUTHPCLIB4D:submit:0\n" * 1001)


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_environment_file_quotes_values_and_keeps_scheduler_variables(shell):
    special_value = "$(touch x) 'a'\n\"b\" \\ \udcff"
    environ = {
        "UID": "7",
        "OPTIND": "x",
        "ODD": special_value,
        "SLURM_NTASKS": "old",
        "SLURM_HINT": "mine",
    }
    script = render_environment_file(environ) + 'printf "%s|" "$ODD" $SLURM_NTASKS $SLURM_HINT'
    job_environ = {"PATH": os.defpath, "SLURM_NTASKS": "new"}
    output = subprocess.check_output([shell, "-c", script], env=job_environ)
    assert os.fsdecode(output) == f"{special_value}|new|mine|"

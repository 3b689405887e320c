"""The directives of each scheduler, from a job's requests and its queue's own directives."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.batch.dialect import SubmissionSpec
from gridtui.batch.scheduler_client import DIALECTS, SchedulerClient
from gridtui.config.schema import QueueConfig

fast_settings = settings(derandomize=True, max_examples=60, deadline=None)

RANKS = {"rank_count": 4, "cpus_per_task": 2, "memory_megabytes": 800}
PACKED = {"group_size": 3, "cpus_per_task": 2, "memory_megabytes": 600, "gpu_count": 3}
FIXED_PREFIXES = ("--job-name", "--no-requeue", "--output", "-N ", "-S ", "-j ", "-o ", "-r ")
FIXED_PREFIXES += ("-notify", "-w ")


def build_lines(scheduler, directives, request):
    queue = QueueConfig(scheduler=scheduler, directives=tuple(directives))
    submission = SubmissionSpec("name", 1, **request)
    return list(map(str, DIALECTS[scheduler].build_directives(submission, queue, "/bin/sh")))


@pytest.mark.parametrize(
    ("scheduler", "directives", "job_request", "expected"),
    [
        ("slurm", [], RANKS, "--ntasks=4 --cpus-per-task=2 --mem-per-cpu=100M"),
        ("slurm", [], PACKED, "--nodes=1 --ntasks=3 --cpus-per-task=2 --mem=600M --gres=gpu:3"),
        (
            "slurm",
            ["-N2 --mem 1G", "-n 9  # a comment"],
            RANKS,
            "--nodes=2 --ntasks=4 --cpus-per-task=2 --mem-per-cpu=100M",
        ),
        (
            "slurm",
            ["--gres=scratch:10,gpu:a100:1 -c8", "--comment='a -b'", "-C avx2"],
            {"gpu_count": 2},
            "--nodes=1 --ntasks=1 --cpus-per-task=8 --comment='a -b' -C avx2"
            " --gres=gpu:a100:2,scratch:10",
        ),
        ("sge", [], RANKS, "-pe smp 8 -l h_vmem=100M"),
        ("sge", ["-pe orte 2-4"], PACKED, "-pe orte 6 -l h_vmem=100M -l gpu=3"),
        ("sge", ["-pe orte 4 -p -5"], {}, "-pe orte 4 -p -5"),
        ("sge", ["-pe orte 4"], {"cpus_per_task": 1}, ""),
        (
            "sge",
            ["-l h_rt=4:00:00,arch=x,h=n9", "-soft -l fast"],
            {"walltime_seconds": 300, "host": "n1"},
            "-l arch=x -soft -l fast -hard -l h_rt=0:05:00 -l hostname=n1",
        ),
        ("torque", [], {"rank_count": 4, "cpus_per_task": 1}, "-l procs=4"),
        ("torque", ["-l nodes=1:fast,mem=1gb"], RANKS, "-l mem=800mb -l nodes=4:ppn=2:fast"),
        ("torque", [], PACKED, "-l mem=600mb -l nodes=1:ppn=6:gpus=3"),
        ("torque", ["-l nodes=2:ppn=8"], {}, "-l nodes=2:ppn=8"),
        (
            "torque",
            ["-lwalltime=4:00:00"],
            {"walltime_seconds": 300},
            "-l nodes=1:ppn=1 -l walltime=0:05:00",
        ),
        ("pbspro", [], RANKS, "-l select=4:ncpus=2:mpiprocs=1:ompthreads=2:mem=200mb"),
        ("pbspro", [], PACKED, "-l select=1:ncpus=6:mpiprocs=1:ompthreads=2:mem=600mb:ngpus=3"),
        (
            "pbspro",
            [],
            RANKS | {"host": "n1"},
            "-l select=1:ncpus=8:mpiprocs=4:ompthreads=2:mem=800mb:host=n1",
        ),
        (
            "pbspro",
            ["-l select=1:ngpus=1:ncpus=8", "-l mem=1gb,place=excl"],
            {"cpus_per_task": 2},
            "-l place=excl -l select=1:ncpus=2:ngpus=1:mem=1gb",
        ),
        ("pbspro", ["-l select=2:ncpus=4+ncpus=1"], {}, "-l select=2:ncpus=4+ncpus=1"),
        ("pbspro", ["-l walltime=9", "-l walltime=5"], {}, "-l walltime=5 -l select=1:ncpus=1"),
        ("pbspro", ["-l nodes=2:ppn=4:fast"], {}, "-l select=2:ncpus=4:fast=True"),
    ],
)
def test_job_request_is_merged_with_queue_directives(scheduler, directives, job_request, expected):
    lines = build_lines(scheduler, directives, job_request)
    assert " ".join(line for line in lines if not line.startswith(FIXED_PREFIXES)) == expected


@pytest.mark.parametrize(
    ("scheduler", "directive", "expected_seconds"),
    [
        ("slurm", "--time=90", 5400),
        ("slurm", "-t1:30", 90),
        ("slurm", "--time '1:00:05'", 3605),
        ("slurm", "--time=2-3", 183600),
        ("slurm", "--time=1-0:30", 88200),
        ("slurm", "--time=UNLIMITED --time-min=5", None),
        ("sge", "-l h_vmem=1G,h_rt=2::", 7200),
        ("sge", "-l h_rt=INFINITY", None),
        ("pbspro", "-lwalltime=10:00", 600),
        ("torque", "-q long", None),
    ],
)
def test_walltime_is_read_from_directives(scheduler, directive, expected_seconds):
    queue = QueueConfig(scheduler=scheduler, directives=(directive,))
    assert DIALECTS[scheduler].find_directive_walltime(queue) == expected_seconds


def test_sbatch_variable_is_passed_only_if_queue_does_not_set_its_option():
    queue = QueueConfig(scheduler="slurm", account="a", directives=("--part=p", "-qhigh"))
    names = "SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_RESERVATION"
    client = SchedulerClient.from_queue(queue, dict.fromkeys(names, "x"))
    assert client.environ == (("SBATCH_RESERVATION", "x"),)


@fast_settings
@given(st.sampled_from(list(DIALECTS)), st.text("ab -#,=:", min_size=1))
def test_quoted_value_of_unknown_option_is_unchanged(scheduler, text):
    directive = f"-X {shlex.quote(f' {text}')}"
    assert directive in build_lines(scheduler, [directive], RANKS)


@fast_settings
@given(
    st.sampled_from(list(DIALECTS)),
    st.lists(st.sampled_from(["-l ", "-pe ", "--gres=", "select=", "nodes=", *"-t1:+, '\"\\#"])),
)
def test_malformed_directive_is_left_for_scheduler_to_reject(scheduler, fragments):
    lines = build_lines(scheduler, ["-" + "".join(fragments), "".join(["-l ", *fragments])], PACKED)
    assert any(line.endswith("name") for line in lines)

"""Ranks, packed subjobs and their variables, on real clusters of two hosts with 4 CPUs each."""

import pytest

slurm_group = pytest.mark.xdist_group("two_host_slurm")
sge_group = pytest.mark.xdist_group("two_host_sge")

MPI_ENV = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# The hosts declare more CPUs than the machine has.
MPIRUN = "mpirun --bind-to none --map-by slot"
WAIT_FOR_TWO_SCRIPT = """
echo "$@" >> began
until [ $(wc -l < began) -ge 2 ]; do sleep 0.05; done
"""


def run_ranks(cli_env, *options, script):
    """Run `script` as a task, and return its output lines and its description of the hosts."""
    result = cli_env.run_cli(
        "run",
        *options,
        *("--use-file", "hosts", "--file-line", "$node"),
        *("--pre-exec", "cp $file used; echo $mpi_nodes > described"),
        # srun reports on stderr that it waits for the previous step.
        *("--", "sh", "-c", f"exec 2> errors; {script}"),
        env=MPI_ENV,
    )
    return result.stdout.split(), *cli_env.read_lines("described"), cli_env.read_lines("used")


@slurm_group
def test_slurm_ranks_span_hosts_for_mpirun_and_srun(two_host_slurm_env):
    script = f"{MPIRUN} hostname | sort; srun hostname | sort; {MPIRUN} -np 6 true"
    options = "--np", 6, "--memory", "6G"
    output, mpi_nodes, host_file = run_ranks(two_host_slurm_env, *options, script=script)
    assert mpi_nodes in ("n1:4,n2:2", "n1:3,n2:3")
    assert output == host_file * 2


@slurm_group
def test_slurm_ranks_get_their_cpus(two_host_slurm_env):
    script = "srun sh -c 'echo $(hostname):$SLURM_CPUS_PER_TASK' | sort"
    output, *_ = run_ranks(two_host_slurm_env, "--np", 2, "--cpus", 3, script=script)
    assert output == ["n1:3", "n2:3"]


@sge_group
@pytest.mark.parametrize(("rank_count", "cpu_count"), [(6, 1), (3, 2)])
def test_sge_ranks_span_hosts_for_mpirun(two_host_sge_env, rank_count, cpu_count):
    two_host_sge_env.configure_queue(mpi_parallel_environment="mpi")
    options = "--np", rank_count, "--cpus", cpu_count
    output, _, host_file = run_ranks(two_host_sge_env, *options, script=f"{MPIRUN} hostname")
    assert (len(output), set(output)) == (rank_count, {"n1", "n2"})
    assert sorted(host_file) == sorted(output)


@slurm_group
@pytest.mark.parametrize("options", [(), ("--memory", "1G", "--gpus", 1)])
def test_steps_of_packed_subjobs_run_concurrently(two_host_slurm_env, options):
    cli_env = two_host_slurm_env
    step = cli_env.write_script("step", WAIT_FOR_TWO_SCRIPT)
    script = f"srun {step} $SLURM_CPUS_PER_TASK $OMP_NUM_THREADS ${{SLURM_MEM_PER_NODE}}"
    cli_env.run_cli("array", "--count", 2, "--group-size", 2, *options, "sh", "-c", script)
    assert cli_env.read_lines("began") == ["1 1 1024" if options else "1 1 0"] * 2


@sge_group
def test_packed_sge_subjobs_see_own_slots_and_users_thread_count(two_host_sge_env):
    cli_env = two_host_sge_env
    script = f"echo $NSLOTS $OMP_NUM_THREADS $({MPIRUN} echo rank) >> seen"
    options = "--count", 2, "--group-size", 2, "--cpus", 2
    cli_env.run_cli("array", *options, "sh", "-c", script, env=MPI_ENV | {"OMP_NUM_THREADS": "7"})
    assert cli_env.read_lines("seen") == ["2 7 rank rank"] * 2


@slurm_group
def test_submit_from_inside_allocation_passes_none_of_its_variables(two_host_slurm_env):
    cli_env = two_host_slurm_env
    cli_env.configure_queue(directives=["--export=NONE", "--mem=100"])
    cli_env.run_cli("engine", "start")
    outer_job = ["srun", "--mem-per-cpu=900", "--gres=gpu:1", "--nodelist=n1", "--input=none"]
    script = "env > batch; srun printenv KEPT 2> errors"
    result = cli_env.run_cli(
        *("run", "--", "sh", "-c", script),
        command_prefix=outer_job,
        env={"KEPT": "kept", "SLURM_ARRAY_TASK_ID": "3"},
    )
    assert result.stdout == "kept\n"
    prefixes = "SLURM_MEM_PER_CPU", "SLURM_ARRAY_", "SLURM_STEP", "CUDA_VISIBLE_DEVICES"
    assert [line for line in cli_env.read_lines("batch") if line.startswith(prefixes)] == []


@slurm_group
def test_job_overrides_directives_and_directives_override_variables(two_host_slurm_env):
    cli_env = two_host_slurm_env
    cli_env.configure_queue(directives=["-t 4:00:00 -p urgent", "--mem-per-cpu=5"])
    script = "squeue --noheader --format='%l %P %m' --jobs=$SLURM_JOB_ID > listed"
    options = "--count", 1, "--walltime", "5m", "--memory", "200M"
    cli_env.run_cli("array", *options, "sh", "-c", script, env={"SBATCH_PARTITION": "main"})
    assert cli_env.read_lines("listed") == ["5:00 urgent 200M"]

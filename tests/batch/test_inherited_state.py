"""What a subjob in a batch job inherits from its submitter: limits, TMPDIR and bash's functions."""

import os

import pytest


def build_ulimit_prefix(options):
    return ["bash", "-c", f'ulimit -S {options}; exec "$@"', "bash"]


def test_subjob_gets_the_submitters_limits_and_functions(cluster_env):
    cli_env = cluster_env
    cli_env.run_cli("engine", "start", command_prefix=build_ulimit_prefix("-s 4096 -v 8000000"))
    cli_env.configure_queue(setup=["module load x"])
    env = {"BASH_FUNC_module%%": '() {  export LOADED="$LOADED$2"\n}', "a.b": "c"}
    script = "ulimit -s; ulimit -v; module load y; echo $LOADED; printenv a.b"
    prefix = build_ulimit_prefix("-s unlimited")
    result = cli_env.run_cli("run", "--", "bash", "-c", script, env=env, command_prefix=prefix)
    assert result.stdout.split() == ["unlimited", "unlimited", "xy", "c"]


@pytest.mark.xdist_group("slurm")
def test_slurm_subjob_gets_tmpdir_and_lowered_limit(slurm_env, tmp_path):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    slurm_env.run_cli("engine", "start")
    command = "--", "sh", "-c", "echo $TMPDIR ${TEMP_DIR%/*} $(ulimit -s) $SLURM_JOB_ID"
    options = {"env": {"TMPDIR": str(scratch)}, "command_prefix": build_ulimit_prefix("-s 5000")}
    output = slurm_env.run_cli("run", *command, **options).stdout
    assert output.split()[:3] == [str(scratch), str(scratch), "5000"]
    temp_option = f"--temp={scratch}/$SLURM_JOB_ID"
    result = slurm_env.run_cli("run", temp_option, *command, env={"TMPDIR": f"{scratch}/absent"})
    tmpdir, temp_parent, _, batch_job_id = result.stdout.split()
    assert (tmpdir, temp_parent) == ("/tmp", f"{scratch}/{batch_job_id}")
    assert os.listdir(temp_parent) == []

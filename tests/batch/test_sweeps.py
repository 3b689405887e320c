"""Sweeps and split jobs on a batch queue."""


def test_sweep_and_split_print_in_order(slurm_env):
    result = slurm_env.run_cli(
        "sweep", "--scheduler", "slurm", "--print", "--param", "n=1..3", "--", "echo", "{n}"
    )
    assert result.stdout == "1\n2\n3\n"
    options = ["--scheduler", "slurm", "--parts", 2]
    assert slurm_env.run_cli("split", *options, "--", "tac", input="a\nb\nc\nd\n").stdout == (
        "b\na\nd\nc\n"
    )
    assert slurm_env.run_cli("logs", "--grep", "[13]", "1").stdout == "n=1\t1\nn=3\t3\n"

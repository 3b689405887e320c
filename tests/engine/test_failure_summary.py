"""The closing summary separates failures by their last line of output."""


def test_failures_are_grouped_by_masked_last_line_and_survive_a_restart(cli_env):
    placement = cli_env.write_file("p", "FORMATID=0101\nA,n\nB,n\nC,n\n")
    script = cli_env.write_script(
        "work",
        'case $UGPSM_DATAID in C) echo "disk full";; *) echo "/t/$$ is locked";; esac; exit 1',
    )
    result = cli_env.run_cli("grid", "--local", placement, "--", script, expected_exit_code=1)
    cli_env.run_cli("engine", "stop")
    for summary in (result.stderr, cli_env.run_cli("wait", "1", expected_exit_code=1).stderr):
        assert "2 failed on local (1.A 1.B): exit status 1: <path> is locked" in summary
        assert "1 failed on local (1.C): exit status 1: disk full" in summary

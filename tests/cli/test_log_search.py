"""The options of `logs` that select, search and fold the outputs of many subjobs."""

from pathlib import Path

from tests.support.polling import wait_until

RULE = "-" * 15


def run_sweep(cli_env, values, script, *options, expected_exit_code=0):
    arguments = ["--param", f"n={values}", *options, "--", "sh", "-c", script]
    cli_env.run_cli("sweep", *arguments, expected_exit_code=expected_exit_code)


def test_outputs_on_two_nodes_are_searched_tailed_and_folded(ssh_env):
    script = "seq 100000; echo ERROR {n} >&2; printf 'end %d' $(({n} / 3)); [ {n} != 2 ]"
    run_sweep(ssh_env, "1..3", script, "--nodes", "n1,n2", expected_exit_code=1)
    numbers = "".join(f"{number}\n" for number in range(1, 100_001))

    def read_logs(*options, target_id="1", **keywords):
        return ssh_env.run_cli("logs", *options, target_id, **keywords).stdout

    assert read_logs() == "".join(f"{numbers}ERROR {n}\nend {n // 3}" for n in (1, 2, 3))
    assert read_logs("--grep", "^ERROR [13]") == "n=1\tERROR 1\nn=3\tERROR 3\n"
    assert read_logs("--grep", "ERROR", target_id="1.n=2") == "ERROR 2\n"
    assert read_logs("--grep", "ERROR", "--tail", 1, expected_exit_code=1) == ""
    assert read_logs("--state", "failed", "--tail", 2, "--tag") == "n=2\tERROR 2\nn=2\tend 0\n"
    assert read_logs("--tail", 1, "--fold") == (
        f"{RULE}\nn=1,n=2 (2)\n{RULE}\nend 0\n{RULE}\nn=3\n{RULE}\nend 1\n"
    )

    # The node is gone, and only the files that this host shares with it can be searched.
    path = Path(next(ssh_env.client.list_subjobs("1.n=2")).output_path)
    path.unlink()
    ssh_env.sshd.stop()
    result = ssh_env.run_cli("logs", "--grep", "ERROR", "1", expected_exit_code=2)
    assert result.stdout == "n=1\tERROR 1\nn=3\tERROR 3\n"
    assert "n=2: n" in result.stderr
    assert "unreachable" in result.stderr
    assert "1 of 3 outputs could not be searched." in result.stderr
    assert read_logs("--grep", "ERROR", target_id="1.n=2", expected_exit_code=2) == ""


def test_bad_patterns_are_rejected_and_error_files_are_searched(cli_env):
    run_sweep(cli_env, "1,2", f"echo {'a' * 50}!; echo bad {{n}} >&2", "--err", "$out.err")
    result = cli_env.run_cli("logs", "--grep", "bad 2", "1")
    assert (result.stdout, result.stderr) == ("", "n=2\tbad 2\n")
    # The slow pattern is last, as its timeout would also fail the searches queued behind it.
    causes = {"(": "not a regular expression", "[[:digit:]]": "POSIX", "(a+)+$": "CPU time"}
    for pattern, cause in causes.items():
        result = cli_env.run_cli("logs", "--grep", pattern, "1", expected_exit_code=2)
        # On a stalled machine, the reader's timeout expires before the CPU time limit.
        assert cause in result.stderr or "does not respond" in result.stderr


def test_following_starts_at_the_tail_and_prints_only_matches(cli_env):
    script = "printf 'x1\\nx2\\ny\\n'; until [ -e go ]; do sleep 0.05; done; echo y; echo x3"
    job_id = cli_env.submit_detached("run", "--", "sh", "-c", script)
    wait_until(lambda: cli_env.run_cli("logs", job_id).stdout.endswith("y\n"), "the first lines")
    process = cli_env.start_cli("logs", "-f", "--tail", 2, "--grep", "x", job_id)
    assert process.stdout.readline() == "x2\n"
    cli_env.write_file("go", "")
    assert process.communicate()[0] == "x3\n"
    assert process.returncode == 0

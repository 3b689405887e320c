"""Blocked jobs are shown and notified, one job cannot spoil a node, and nested jobs run."""

from gridtui.protocol.requests import WatchRequest
from tests.support import blocking_job
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.polling import wait_until
from tests.support.ssh_server import SshServer


def read_until(stream, text):
    """Read lines from `stream` up to the first that contains `text`, and return them."""
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(stream.readline())
        assert lines[-1], f"the stream ended before {text!r}: {lines}"
    return "".join(lines)


def test_job_on_an_unreachable_node_is_shown_as_blocked_and_notifies(ssh_env):
    cli_env = ssh_env
    cli_env.write_config(nodes={"n1": {"slots": 1}})
    cli_env.run_cli("nodes", "check", "n1")
    options = ["--node-wait-time=1", "--notify={ echo @$GRIDTUI_EVENT; cat; } >>pager"]
    job = blocking_job.submit_job(cli_env, "A,n1", "B,n1", options=options)
    blocking_job.wait_until_running(cli_env, job, "A")
    assert cli_env.run_cli_json("status", job)["blocked"] is False
    waiter = cli_env.start_cli("wait", job)
    cli_env.sshd.stop()

    remedy = "gridtui give-up --node n1"
    assert "Job 1 is blocked:\n  n1 is unreachable" in read_until(waiter.stderr, remedy)
    table = cli_env.run_cli("status", "--state=blocked").stdout
    assert table.splitlines()[1].split()[3] == "blocked" and remedy in table
    (status,) = cli_env.run_cli_json("status")
    assert (status["state"], status["blocked"]) == ("running", True)
    assert "n1 is unreachable" in status["reason"] and remedy in status["remedy"]
    wait_until(lambda: remedy in "".join(cli_env.read_lines("pager")).partition("@blocked")[2])

    cli_env.sshd.start()
    cli_env.run_cli("nodes", "check", "n1", expected_exit_code=None)
    read_until(waiter.stderr, "Job 1 is no longer blocked")
    blocking_job.release_subjobs(cli_env)
    assert waiter.wait() == 0


def test_removed_program_fails_its_job_and_drains_no_node(ssh_env):
    cli_env = ssh_env
    names = ["n1", "n2", "n3", "n4"]
    cli_env.write_config(nodes={"n[1-4]": {"slots": 1}})
    lines = [*(f"D{index},*" for index in range(24)), f"*={','.join(names)}"]
    job = blocking_job.submit_job(cli_env, *lines)
    blocking_job.wait_until_running(cli_env, job, "D0", "D1", "D2", "D3")
    (cli_env.work_directory / "blocking").unlink()
    blocking_job.release_subjobs(cli_env)
    cli_env.run_cli("wait", job, expected_exit_code=1)
    assert cli_env.run_cli_json("status")[0]["counts"] == {"succeeded": 4, "failed": 20}
    assert not any(node["drained"] for node in cli_env.run_cli_json("nodes"))
    cli_env.run_cli("grid", cli_env.write_placement(*(f"{n},{n}" for n in names)), "--", "true")


def test_subjobs_move_from_a_node_that_lacks_their_directory(tmp_path):
    (directory := tmp_path / "only-here/data").mkdir(parents=True)
    with (
        SshServer(tmp_path / "sshd", hidden_directories=[directory.parent]) as sshd,
        CliEnvironment(tmp_path, sshd) as cli_env,
    ):
        nodes = {"bad": {"slots": 1}, "good": {"slots": 1, "transport": "local"}}
        cli_env.write_config(nodes=nodes)
        placement = cli_env.write_placement(*(f"D{n},*" for n in range(10)), "*=bad,good")
        result = cli_env.run_cli("grid", placement, "--dir", directory, "--", "true")
        assert "bad is excluded from job 1" in result.stderr and str(directory) in result.stderr


def test_subjobs_that_fill_every_slot_can_wait_for_the_jobs_they_submit(cli_env):
    cli_env.write_config(nodes={"local": {"slots": 1}})
    script = f'"{GRIDTUI_EXECUTABLE}" run -- echo child; echo $UGPSM_DATAID >>ends'
    placement = cli_env.write_placement("A,local", "B,local")
    cli_env.run_cli("grid", placement, "--", "sh", "-c", script)
    assert cli_env.read_lines("ends") == ["A", "B"]
    assert [job["state"] for job in cli_env.run_cli_json("status")] == ["succeeded"] * 3


def test_unconfigured_node_is_dropped_when_its_job_ends(ssh_env):
    cli_env = ssh_env
    cli_env.sshd.stop()
    job = cli_env.submit_detached("run", "--nodes=nod3", "--node-wait-time=1h", "--", "true")
    wait_until(lambda: cli_env.client.get_job(job).job.is_blocked)
    with cli_env.client.watch_changes(WatchRequest()) as stream:
        updates = iter(stream)
        assert "nod3" in [node.name for node in next(updates).nodes]
        cli_env.run_cli("cancel", job)
        assert any("nod3" in update.dropped_node_names for update in updates)
    assert [node["name"] for node in cli_env.run_cli_json("nodes")] == ["local"]


def test_rerun_of_named_subjobs_exits_with_their_result(cli_env):
    placement = cli_env.write_placement("a,local", "b,local", "c,local")
    command = ["sh", "-c", "test -e $UGPSM_DATAID.fixed"]
    cli_env.run_cli("grid", placement, "--", *command, expected_exit_code=1)
    cli_env.write_file("a.fixed", "")
    cli_env.run_cli("rerun", "1.a", "1.b", expected_exit_code=1)
    cli_env.write_file("b.fixed", "")
    cli_env.run_cli("rerun", "1.a", "1.b")

"""The commands `signal`, `suspend` and `resume`, on real processes."""

import signal

import pytest

from gridtui.formats.signals import parse_signal_name
from tests.support.polling import wait_until
from tests.support.process_control import (
    PROCESS_TREE_SCRIPT,
    list_stopped_flags,
    wait_for_tree_pids,
    wait_until_continued,
    wait_until_stopped,
)


@pytest.mark.parametrize("text", ["USR1", "SIGUSR1", "usr1", " SigUsr1 ", f"{signal.SIGUSR1:d}"])
def test_signal_has_several_spellings(text):
    assert parse_signal_name(text) == "SIGUSR1"


def test_real_time_signal_stays_a_number():
    assert parse_signal_name("40") == "40"


@pytest.mark.parametrize("text", ["", "0", "-9", "65", "SIG", "USR3", "1.0", "9" * 5000])
def test_invalid_signal_is_rejected(text):
    with pytest.raises(ValueError, match="is not a signal"):
        parse_signal_name(text)


def test_suspended_job_holds_its_pending_subjobs_and_survives_the_engine(ssh_env):
    ssh_env.write_config(nodes={"n1": {"slots": 1}})
    script = ssh_env.write_script("tree.sh", PROCESS_TREE_SCRIPT)
    placement = ssh_env.write_placement("A,n1", "B,n1", "C,n1")
    ssh_env.submit_detached("grid", placement, "--", script)
    pids = wait_for_tree_pids(ssh_env.work_directory, "1.A")

    assert ssh_env.run_cli("signal", "usr1", "1").stdout == "Job 1: sent SIGUSR1 to 1 subjob.\n"
    wait_until(lambda: ssh_env.read_lines("1.A.signals"))
    assert "1.B is queued" in ssh_env.run_cli("signal", "1", "1.B", expected_exit_code=2).stderr
    ssh_env.run_cli("hold", "1.C")
    result = ssh_env.run_cli("suspend", "-m", "backup", "1")
    assert result.stdout == "Job 1: suspended 1 subjob, and held 2 not yet started.\n"
    assert result.stderr == ""
    wait_until_stopped(pids)

    ssh_env.kill_engine()
    ssh_env.run_cli("engine", "start")
    ssh_env.wait_for_state("1.A", "running")
    job = ssh_env.run_cli_json("status", "1")
    assert (job["state"], job["suspended"]) == ("running", True)
    rows = [(subjob["state"], subjob["suspended"]) for subjob in job["subjobs"]]
    assert rows == [("running", True), ("held", False), ("held", False)]
    table = ssh_env.run_cli("status", "--state", "suspended", "1").stdout
    assert table.splitlines()[1].split()[:2] == ["1.A", "suspended"]
    assert "is suspended: 2 held, 1 suspended." in table
    assert "is suspended: Suspended by operator: backup." in ssh_env.run_cli("why", "1.A").stdout
    assert all(list_stopped_flags(pids))

    ssh_env.run_cli("resume", "1")
    wait_until_continued(pids)
    assert ssh_env.get_subjob_states(1) == {"A": "running", "B": "queued", "C": "held"}
    assert ssh_env.get_subjob_rows(1)["A"].suspended_seconds > 0
    assert ssh_env.read_lines("1.A.signals") == ["USR1"]
    kinds = [event["kind"] for event in ssh_env.run_cli_json("events", "1")]
    assert kinds == ["submit", "signal", "hold", "suspend", "resume"]


def test_unreachable_node_gets_a_suspend_on_its_return_but_no_signal(ssh_env):
    script = ssh_env.write_script("tree.sh", PROCESS_TREE_SCRIPT)
    ssh_env.submit_detached("run", "--nodes", "n1", "--", script)
    pids = wait_for_tree_pids(ssh_env.work_directory, "1")
    ssh_env.sshd.stop()
    ssh_env.wait_for_state(1, "unknown")

    error = ssh_env.run_cli("signal", "USR1", "1", expected_exit_code=1).stderr
    assert "Sending SIGUSR1 to 1 failed: n1 is unreachable" in error
    assert "Not yet applied" in ssh_env.run_cli("suspend", "1").stderr
    assert not any(list_stopped_flags(pids))

    ssh_env.sshd.start()
    wait_until_stopped(pids)
    ssh_env.run_cli("cancel", "1")
    ssh_env.wait_for_state(1, "cancelled")
    assert ssh_env.read_lines("1.signals") == ["TERM"]


def test_sigkill_from_an_operator_is_not_attributed_to_memory(cli_env):
    cli_env.submit_detached("run", "--", "sh", "-c", "touch ready; exec sleep 600")
    wait_until((cli_env.work_directory / "ready").exists)
    cli_env.wait_for_state(1, "running")
    cli_env.run_cli("signal", "9", "1")
    cli_env.wait_for_state(1, "failed")
    [row] = cli_env.get_subjob_rows(1).values()
    assert row.reason == 'killed by signal 9 (Killed), sent with "gridtui signal"'

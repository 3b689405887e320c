"""Attempts whose own worker is blocked on a file system that does not respond."""

import pytest

from gridtui.runner.shared.protocol import AttemptProgress, CancelRequest, UserMessage
from tests.support.cli_environment import is_process_alive
from tests.support.hung_mount import HungMount
from tests.support.runner_harness import summarize_result

pytestmark = pytest.mark.parametrize("node", ["current"], indirect=True)


@pytest.fixture
def mount(node, tmp_path):
    with HungMount(tmp_path / "mount") as mount:
        node.connect_runner(mount.command_prefix)
        mount.set_hung(True)
        yield mount


def test_time_limit_holds_in_a_blocked_worker_and_the_blocked_attempt_resumes(node, mount):
    limited_id = node.start_attempt("echo $$ > pid; exec sleep 100", time_limit_seconds=1)
    blocked_id = node.start_attempt("true", output_path_template=f"{mount.directory}/out")
    result = node.wait_for_attempt_end(limited_id)
    assert summarize_result(result) == ("timed_out", "Time limit exceeded", 143)
    assert not is_process_alive(result.trace.pid)
    reason = f"{mount.directory}/out does not respond on Node1"
    node.connection.expect_message(AttemptProgress, attempt_id=blocked_id, wait_reason=reason)
    mount.set_hung(False)
    assert "out cannot be created" in node.wait_for_attempt_end(blocked_id).end_message
    assert not list(node.temp_directory.iterdir())


def test_attempt_that_blocks_in_its_end_sequence_can_be_cancelled(node, mount):
    directory = node.work_directory / "directory"
    directory.mkdir()
    attempt_id = node.start_attempt(
        f"mv {directory} {directory}.old; ln -s {mount.directory}/gone {directory}",
        working_directory=str(directory),
        report_path_template="",
        hooks={"post_exec": "true"},
    )
    remedy = "Check its file system, or cancel the subjob"
    progress = node.connection.expect_message(AttemptProgress, wait_remedy=remedy)
    assert progress.phase == "finishing" and progress.wait_reason.startswith(str(directory))
    node.connection.send_messages(CancelRequest(attempt_id, "Cancelled by alice", False))
    result = node.wait_for_attempt_end(attempt_id)
    assert summarize_result(result) == ("cancelled", "Cancelled by alice", 0)
    assert "were skipped" in node.connection.expect_message(UserMessage).text

"""Other Unix users on the shared socket: each request's role, and what they can see."""

import socket
from pathlib import Path
from typing import get_args

import pytest

from gridtui.client.planner import build_plan
from gridtui.client.scheduled_job import load_scheduled_job
from gridtui.core.operations.request import OperationName, OperationRequest
from gridtui.core.plan import StdinPlan, StdinSource, Submitter
from gridtui.engine.server.shared_access import MAX_CONNECTIONS_PER_USER
from gridtui.errors import AccessDeniedError
from gridtui.protocol import requests
from gridtui.protocol.access import REQUIRED_ROLES, Role, require_role
from gridtui.specs.task import TaskSpec
from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.polling import wait_until
from tests.support.pseudo_terminal import PseudoTerminal
from tests.support.unix_users import OPERATOR, UNLISTED_USER, VIEWER, SharedEngine

DENIED = "access-denied"
SECRET = "s3cr3t-value"
STDOUT, STDERR = requests.OutputStream.STDOUT, requests.OutputStream.STDERR
SCHEDULE_FILE = 'kind = "task"\nname = "leap"\ncommand = "true"\n[schedule]\ncron = "0 2 29 2 *"\n'


@pytest.fixture
def shared(cli_env):
    with SharedEngine(cli_env) as shared:
        cli_env.write_config(access=shared.access_table)
        cli_env.run_cli("engine", "start")
        yield shared
        cli_env.client.stop_engine()


def list_requests_by_role(cli_env):
    """Return requests of every type, by the lowest role that may send them. Job 1 must exist."""
    directory = cli_env.state_directory
    plan = build_plan(TaskSpec(command=("true",)), directory, print)
    definition = load_scheduled_job(str(cli_env.work_directory / "leap.toml"))[0]
    submitter, config_paths = Submitter("x", {}, 0o22), tuple(map(str, directory.config_paths))
    rerun_changes = {
        "settings": {"pre_exec": "true"},
        "env": {"A": "b"},
        "directory": "/",
        "node_name": "local",
        "reload": True,
        "plan": plan,
        "stdin": StdinPlan(StdinSource.FILE, str(directory.user_config_path)),
    }
    operations = "hold", "release", "move", "note", "rerun", "cancel", "accept", "give-up"
    return {
        Role.VIEWER: [
            requests.ListJobsRequest(),
            requests.ResolveIdRequest("last"),
            requests.GetJobRequest("1"),
            requests.GetTimingsRequest("1"),
            requests.ListSubjobsRequest("1"),
            requests.InspectRequest(("1",)),
            requests.ListReportsRequest("1"),
            requests.ListResultsRequest(("1",)),
            requests.ExplainRequest("1"),
            requests.ReadOutputRequest("1", 0),
            requests.ScanOutputsRequest((("1", requests.OutputStream.OUT_FILE),)),
            requests.StreamOutputRequest("1", 0, 1, requests.OutputStream.OUT_FILE),
            requests.ListEventsRequest(),
            requests.ListNodesRequest(),
            requests.ListSchedulesRequest(),
            requests.WatchRequest(),
            requests.ControlRequest("status"),
        ],
        Role.OPERATOR: [
            *(OperationRequest(name, ("1",), note="text") for name in operations),
            OperationRequest("signal", ("1",), signal_name="WINCH"),
            OperationRequest("suspend", ("1",)),
            OperationRequest("resume", ("1",)),
            OperationRequest("priority", ("1",), priority=5),
            requests.DrainRequest(("local",)),
            requests.DrainRequest(("local",), resume=True),
            *(
                requests.ScheduleOperationRequest(name, "leap")
                for name in ("pause", "resume", "run")
            ),
        ],
        Role.OWNER: [
            requests.SubmitRequest(plan, submitter, config_paths, "id"),
            requests.AddScheduleRequest(definition, submitter, config_paths),
            requests.GetPlanRequest("1"),
            requests.WriteStdinRequest(1),
            requests.OpenShellRequest("1", "session", command=("true",)),
            requests.WriteShellRequest("session"),
            requests.CheckNodesRequest(("local",)),
            requests.AnswerPromptRequest(1, "yes"),
            requests.ScheduleOperationRequest("remove", "leap"),
            requests.ControlRequest("reload"),
            requests.ControlRequest("stop"),
            OperationRequest("forget", ("1",)),
            OperationRequest("hold", ("1",), plan=plan),
            *(OperationRequest("rerun", ("1",), **dict([item])) for item in rerun_changes.items()),
        ],
    }


def test_every_request_type_as_unlisted_user_viewer_and_operator(cli_env, shared):
    cli_env.write_file("leap.toml", SCHEDULE_FILE)
    cli_env.run_cli("schedule", "add", "leap.toml")
    cli_env.run_cli("run", "--", "echo", "text")
    requests_by_role = list_requests_by_role(cli_env)
    cases = [(role, request) for role, items in requests_by_role.items() for request in items]
    all_requests = [request for _, request in cases]
    assert set(map(type, all_requests)) == set(get_args(requests.AnyRequest)) == set(REQUIRED_ROLES)
    operations = {item.operation for item in all_requests if isinstance(item, OperationRequest)}
    assert operations == set(get_args(OperationName.__value__))

    events = cli_env.client.list_events(requests.ListEventsRequest())
    for user, role in (UNLISTED_USER, Role.NONE), (VIEWER, Role.VIEWER), (OPERATOR, Role.OPERATOR):
        assert cli_env.client.list_events(requests.ListEventsRequest()) == events
        responses = shared.send_requests(user, *all_requests)
        for (required_role, request), (code, body) in zip(cases, responses, strict=True):
            if role < required_role:
                assert code == DENIED, (user, request, body)
            else:
                # An operation may not apply to the job's current state.
                is_operation = isinstance(request, OperationRequest)
                assert code == "ok" or (is_operation and code == "invalid-input"), (request, body)
    new_events = cli_env.client.list_events(requests.ListEventsRequest())[len(events) :]
    assert {event.operator for event in new_events if event.operator} == {OPERATOR}


def test_request_missing_from_table_is_denied(monkeypatch):
    monkeypatch.delitem(REQUIRED_ROLES, requests.ListJobsRequest)
    with pytest.raises(AccessDeniedError):
        require_role(requests.ListJobsRequest(), Role.OPERATOR, "night1")


def test_commands_of_other_users(cli_env, shared):
    cli_env.run_cli("run", "--name", "load", "--", "echo", "loaded")
    assert shared.run_cli(VIEWER, "logs", "load").stdout == "loaded\n"
    assert "loaded" in shared.run_cli(OPERATOR, "rerun", "load.load").stdout
    last_rerun = [item for item in cli_env.run_cli_json("events") if item["kind"] == "rerun"][-1]
    assert last_rerun["operator"] == OPERATOR != cli_env.env["GRIDTUI_OPERATOR"]
    for user, arguments, expected in [
        (UNLISTED_USER, ["status"], "nobody is neither a viewer nor an operator"),
        (VIEWER, ["cancel", "1"], "bin is a viewer"),
        (OPERATOR, ["run", "--", "true"], "only the engine's owner"),
        (OPERATOR, ["engine", "stop"], "cannot be stopped"),
    ]:
        assert expected in shared.run_cli(user, *arguments, expected_exit_code=77).stderr

    cli_env.client.stop_engine()
    result = shared.run_cli(OPERATOR, "status", expected_exit_code=4)
    assert "Only its owner can start it" in result.stderr
    assert not shared.socket_path.exists() and not cli_env.state_directory.socket_path.exists()


def test_operator_moves_only_among_own_nodes(cli_env, shared):
    cli_env.write_config(access=shared.access_table, nodes={"n[1-3]": {"transport": "local"}})
    cli_env.submit_detached("grid", "--hold", cli_env.write_placement("A,n1,n2"), "--", "true")
    moves = (OperationRequest("move", ("1",), node_name=name) for name in ("n3", "n2"))
    (_, error), (_, response) = shared.send_requests(OPERATOR, *moves)
    assert "n3 is not one of the nodes of 1.A" in error["message"]
    assert "1 subjob to n2" in response["text"]


def test_viewer_sees_no_environment_hook_or_file_excerpt(cli_env, shared):
    cli_env.write_file("leap.toml", SCHEDULE_FILE)
    cli_env.run_cli("schedule", "add", "leap.toml")
    cli_env.write_file("leap.toml", f'env = {{ A = "{SECRET}" }} x\n{SCHEDULE_FILE}')
    options = "--env", f"queue_name={SECRET}", "--notify", f": {SECRET}"
    cli_env.run_cli("run", *options, "--", "echo", "text")
    with cli_env.state_directory.user_config_path.open("a") as file:
        file.write(f'[defaults]\nnotfy = ": {SECRET}"\n')
    assert SECRET in cli_env.run_cli("engine", "reload", expected_exit_code=2).stderr
    schedule_run = requests.ScheduleOperationRequest("run", "leap")
    assert SECRET in str(shared.send_requests("root", schedule_run))
    assert SECRET not in str(shared.send_requests(OPERATOR, schedule_run))

    queries = [
        requests.GetJobRequest("1"),
        requests.InspectRequest(("1",)),
        requests.ListEventsRequest(),
        requests.WatchRequest(after_event_id=0),
        requests.ControlRequest("status"),
    ]
    for user in "root", VIEWER:
        for query, (code, body) in zip(queries, shared.send_requests(user, *queries), strict=True):
            assert (code, SECRET in str(body)) == ("ok", user == "root"), query


def test_viewer_sees_no_error_output_of_notify(cli_env, shared):
    cli_env.run_cli("run", "--notify", f"echo {SECRET} >&2; false", "--", "true")
    wait_until(lambda: SECRET in cli_env.run_cli("events").stdout)
    events = str(shared.send_requests(VIEWER, requests.ListEventsRequest()))
    assert "notify failed with status 1" in events and SECRET not in events


@pytest.mark.parametrize("options", [[], ["--fetch", "result"]], ids=["in-place", "fetched"])
def test_replaced_output_shows_nothing(cli_env, shared, options):
    script = "touch result; echo out; echo err >&2"
    cli_env.run_cli("run", "--out=o", "--err=e", *options, "--", "sh", "-c", script)
    secret_path = cli_env.write_file("secret", f"{SECRET} {'a' * 50}!")
    # On that file, this pattern would exceed the CPU time limit, and so confirm the secret.
    probe_filter = requests.OutputFilter(f"{SECRET} (a+)+$")
    for name, stream in ("o", STDOUT), ("e", STDERR):
        path = cli_env.work_directory / name
        read = requests.ReadOutputRequest("1", 0, stream=stream)
        reads = read, requests.StreamOutputRequest("1", 0, 1, stream)
        responses = shared.send_requests(VIEWER, *reads)
        assert [body["file_size_bytes"] for _, body in responses] == [4, 4]
        original_path = path.rename(path.with_suffix(".old"))
        # A new file may get the inode number of a deleted one, so no symbolic link is followed.
        for create_link, target_path in [
            (Path.symlink_to, secret_path),
            (Path.hardlink_to, secret_path),
            (Path.symlink_to, original_path),
        ]:
            create_link(path, target_path)
            scan = requests.ScanOutputsRequest((("1", stream),))
            search = requests.ScanOutputsRequest((("1", stream),), filter=probe_filter)
            responses = shared.send_requests(VIEWER, *reads, scan, search)
            assert [code for code, _ in responses[:2]] == ["output-unavailable"] * 2
            for _, page in responses[2:]:
                ((*_, error_message),) = page["segments"]
                assert error_message and not page["data"]
            assert cli_env.client.read_output(read).data == target_path.read_bytes()
            path.unlink()


def test_access_follows_configuration(cli_env, shared):
    status = requests.ControlRequest("status")
    job = cli_env.submit_detached("run", "--hold", "--", "true")
    cli_env.kill_engine()
    cli_env.run_cli("engine", "start")
    waiter = cli_env.start_cli("wait", job, **shared.build_cli_options(VIEWER))
    wait_until(lambda: count_shared_connections(shared), "the viewer to connect")
    cli_env.write_config(access=shared.access_table | {"viewers": []})
    # Only a watch connects again, so a request that precedes it reports a lost connection.
    assert waiter.wait() in (4, 77)
    assert shared.send_requests(VIEWER, status)[0][0] == DENIED

    shared.socket_path.unlink()
    wait_until(
        lambda: shared.socket_path.exists() and shared.socket_path.stat().st_mode & 0o002,
        "the socket to be created again",
    )
    cli_env.client.control_engine(status)
    assert shared.send_requests(OPERATOR, status)[0][0] == "ok"
    cli_env.write_config()
    cli_env.run_cli("engine", "reload")
    assert not shared.socket_path.exists()

    shared.socket_path.write_text("data")
    cli_env.write_config(access=shared.access_table)
    assert (
        "Shared access is off" in cli_env.run_cli("engine", "reload", expected_exit_code=2).stderr
    )
    assert shared.socket_path.read_text() == "data"


def count_shared_connections(shared):
    """Return the number of connections that the engine has accepted on the shared socket."""
    return Path("/proc/net/unix").read_text().count(str(shared.socket_path)) - 1


def test_connections_and_request_size_are_limited(cli_env, shared):
    large_request = OperationRequest("note", ("1",), note="x" * 5 * 2**20)
    assert "limit of 4 MiB" in shared.send_requests(OPERATOR, large_request)[0][1]["message"]
    connections = [socket.socket(socket.AF_UNIX) for _ in range(MAX_CONNECTIONS_PER_USER + 1)]
    for connection in connections:
        connection.connect(str(shared.socket_path))
    assert b"limit of 64 connections" in connections[-1].recv(1000)
    assert cli_env.client.list_jobs() == []
    assert shared.send_requests(VIEWER, requests.ListJobsRequest()) == [("ok", [])]
    for connection in connections:
        connection.close()


@pytest.mark.parametrize(
    ("file_name", "text", "expected"),
    [
        ("config.toml", 'viewers = ["a"]', "[access] needs a socket"),
        ("config.toml", 'socket = "x.sock"', "expected an absolute path"),
        ("config.toml", 'socket = "/x"\noperators = "a, b"', "expected one user, or one @group"),
        ("site.toml", 'socket = "/x"', "would share every user's engine"),
    ],
)
def test_invalid_access_table_is_rejected(cli_env, file_name, text, expected):
    (cli_env.root_directory / file_name).write_text(f"[access]\n{text}\n")
    assert expected in cli_env.run_cli("config", "show", expected_exit_code=2).stderr


def test_console_offers_only_what_role_permits(cli_env, shared):
    cli_env.run_cli(
        "run", "--", "sh", "-c", "echo no such $0; exit 1", "ledger", expected_exit_code=1
    )
    options = shared.build_cli_options(VIEWER)
    command = [*options["command_prefix"], GRIDTUI_EXECUTABLE]
    with PseudoTerminal(command, cli_env.env | options["env"], "/") as terminal:
        terminal.wait_for_text("Viewer of the shared engine", 120)
        terminal.wait_for_text("no such ledger", 60)
        terminal.press_keys("r")
        terminal.wait_for_text('The viewer role does not permit "Rerun"')
        assert "r Rerun" not in terminal.get_screen_text()

        cli_env.write_config(access=shared.access_table | {"operators": [VIEWER]})
        terminal.wait_for_text("r Rerun", 60)
        terminal.press_and_wait("r", "Yes, rerun", "Note")
        screen = terminal.get_screen_text()
        assert "Settings" not in screen and "New job" not in screen
        terminal.press_keys("\r")
        wait_until(
            lambda: cli_env.client.inspect_subjobs("1")[0].subjob.attempt_count == 2, "a rerun"
        )

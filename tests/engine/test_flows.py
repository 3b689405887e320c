"""Flows run by a real engine, locally and over SSH."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings

from gridtui.client.planner import build_plan
from gridtui.specs.job_files import parse_flow_file
from tests.support.cli_environment import CliEnvironment
from tests.support.flow_examples import EXAMPLE_FLOW, EXAMPLE_FLOW_DEPENDENCIES, random_flows
from tests.support.polling import wait_until
from tests.support.prerequisites import require_prerequisite
from tests.support.sample_configs import SAMPLE_CONFIGS_DIRECTORY

# A script template that logs its start and end. The script's first argument is the order's id.
LOGGING_SCRIPT = 'echo "start $*" >> log\n{}\necho "end $1" >> log'
JAVA_SOURCE = """
import java.nio.file.*;
public class Sum {
    public static void main(String[] words) throws Exception {
        int sum = Integer.parseInt(words[2]) + Integer.parseInt(words[4]);
        Files.write(Paths.get(System.getenv("GRIDTUI_OUTPUT")), ("sum=" + sum).getBytes());
        System.out.println(String.join(" ", words));
    }
}
"""


@pytest.fixture
def cli_env(tmp_path):
    with CliEnvironment(tmp_path) as cli_env:
        cli_env.write_config(nodes={"local": {"slots": 8}})
        cli_env.write_script("ok.sh", LOGGING_SCRIPT.format(""))
        cli_env.write_script(
            "blocking.sh", LOGGING_SCRIPT.format("until [ -e open ]; do sleep 0.02; done")
        )
        cli_env.write_script("last.sh", 'echo "$GRIDTUI_FLOW_STATE $*" >> finally')
        yield cli_env


def build_flow(notation, **overrides):
    """Return the text of a flow file for `notation`.

    Order Z runs last.sh and the others ok.sh, unless `overrides` has a class or a definition.
    """
    orders = {}
    for order_id in parse_flow_file(notation.encode(), allow_missing_orders=True).spec.graph.orders:
        order = overrides.get(order_id, "last" if order_id == "Z" else "ok")
        orders[order_id] = {"class": order, "exec": order_id} if isinstance(order, str) else order
    return notation + json.dumps(orders)


def assert_dependency_order(log, dependencies):
    """Assert that `log` shows each order running once, after all of its dependencies ended."""
    events = [tuple(line.split()[:2]) for line in log]
    assert sorted(events) == sorted(
        (event, order_id) for order_id in dependencies for event in ("start", "end")
    )
    for order_id, dependency_ids in dependencies.items():
        assert all(
            events.index(("end", dependency)) < events.index(("start", order_id))
            for dependency in dependency_ids
        )


def test_example_flow_runs_in_dependency_order_and_passes_values_between_ssh_nodes(ssh_env):
    cli_env = ssh_env
    write_outputs = 'for key in a a2 b d j; do echo "$key=$key-of-$1" >> "$GRIDTUI_OUTPUT"; done'
    cli_env.write_script("give.sh", LOGGING_SCRIPT.format(f"sleep 0.05; {write_outputs}"))
    nodes = {
        order_id: f"n{number % 3}" for number, order_id in enumerate(EXAMPLE_FLOW_DEPENDENCIES)
    }
    orders = {
        order_id: {"class": "give", "exec": order_id, "node": node}
        for order_id, node in nodes.items()
    }
    cli_env.run_cli("flow", "--nodes", "n[0-2]", build_flow(EXAMPLE_FLOW, **orders))
    log = cli_env.read_lines("log")
    assert_dependency_order(log, EXAMPLE_FLOW_DEPENDENCIES | {"Z": "HI"})
    assert {line for line in log if " -" in line} == {
        "start D -c a-of-A",
        "start E -e d-of-D",
        "start F -f a2-of-A -f2 b-of-B",
        "start I -i j-of-J",
    }
    assert {name: row.node_name for name, row in cli_env.get_subjob_rows(1).items()} == nodes


def test_jar_order_receives_and_returns_values_over_ssh(ssh_env):
    cli_env = ssh_env
    require_prerequisite(shutil.which("javac"), "a JDK (Debian: default-jdk-headless)")
    cli_env.write_file("Sum.java", JAVA_SOURCE)
    for command in ("javac Sum.java", "jar cfe Sum.jar Sum Sum.class"):
        subprocess.run(command.split(), cwd=cli_env.work_directory, check=True)
    cli_env.write_script("ok.sh", LOGGING_SCRIPT.format("echo 40"))
    jar = {"type": "jar", "class": "Sum", "exec": "add", "kv": {"x": 2}}
    cli_env.run_cli(
        "flow", "--nodes", "n1", build_flow("A>J(A:_result:y)>B(J:sum:s J:_result:stdout)", J=jar)
    )
    assert "start B -s 42 -stdout add -x 2 -y 40" in cli_env.read_lines("log")


def test_values_are_passed_as_arguments_without_shell_expansion(cli_env):
    cli_env.write_file("words.sh", 'printf "[%s]" "$@" > words')
    cli_env.write_file(
        "make.py", "def main(**kv):\n    return {'text': kv['a b'] + '\\n*', 'n': 7}\n"
    )
    producer = {"type": "process", "class": "make", "kv": {"a b": "$(x); 'y"}}
    consumer = {"class": "words", "kv": {"z": "", "--long": "売上", "old": "1", "a": "2"}}
    cli_env.run_cli("flow", build_flow("P>T(P:text:new, P:n:old)", P=producer, T=consumer))
    expected = "[-z][][--long][売上][-old][7][-a][2][-new][$(x); 'y\n*]"
    assert (cli_env.work_directory / "words").read_text() == expected


@pytest.mark.parametrize(
    ("output", "expected_reason"),
    [("other=1", 'give/it gave no value "v"'), ("v=" + "x" * 65537, "of give/it is over 64 KiB")],
    ids=["missing", "too large"],
)
def test_unavailable_value_fails_its_consumer_but_not_finally(cli_env, output, expected_reason):
    cli_env.write_script("give.sh", f'echo {output} > "$GRIDTUI_OUTPUT"')
    text = build_flow("give/it>take(give/it:v:p)!Z(give/it:v:p)", **{"give/it": "give"})
    cli_env.run_cli("flow", text, expected_exit_code=1)
    row = cli_env.get_subjob_rows(1)["take"]
    assert (row.state, row.attempt_count) == ("failed", 0)
    assert expected_reason in row.reason
    assert "take" in row.reason
    assert cli_env.read_lines("finally") == ["failed Z -p "]


def test_failure_skips_dependents_and_rerun_resumes_at_the_failed_order(cli_env):
    cli_env.write_script(
        "give.sh", LOGGING_SCRIPT.format('echo "v=$$" > "$GRIDTUI_OUTPUT"; echo $$ > given')
    )
    cli_env.write_script("fixable.sh", LOGGING_SCRIPT.format("[ -e fixed ] || exit 3"))
    cli_env.run_cli(
        "flow", build_flow("A>B>C(A:v:p)+A>D!Z", A="give", B="fixable"), expected_exit_code=1
    )
    succeeded = dict.fromkeys("ADZ", "succeeded")
    assert cli_env.get_subjob_states(1) == succeeded | {"B": "failed", "C": "skipped"}
    assert cli_env.read_lines("finally") == ["failed Z"]

    cli_env.write_file("fixed", "")
    cli_env.write_file("log", "")
    cli_env.run_cli("engine", "stop")
    cli_env.run_cli("rerun", 1)
    assert cli_env.read_lines("log") == [
        "start B",
        "end B",
        f"start C -p {cli_env.read_lines('given')[0]}",
        "end C",
    ]
    assert cli_env.read_lines("finally") == ["failed Z", "succeeded Z"]


def test_error_threshold_lets_the_flow_continue(cli_env):
    cli_env.write_script("bad.sh", "exit 9")
    cli_env.run_cli("flow", build_flow("A>B", A={"class": "bad", "error_threshold": 255}))
    assert cli_env.get_subjob_states(1) == {"A": "warning", "B": "succeeded"}


def start_blocking_flow(cli_env, *options, notation="A>B!Z", **orders):
    cli_env.submit_detached("flow", *options, build_flow(notation, **{"A": "blocking"} | orders))
    wait_until(lambda: "start A" in cli_env.read_lines("log"))


def test_finally_runs_once_after_a_cancel(cli_env):
    start_blocking_flow(cli_env)
    cli_env.run_cli("cancel", 1)
    cli_env.run_cli("wait", 1, expected_exit_code=3)
    assert cli_env.get_subjob_states(1) == {"A": "cancelled", "B": "cancelled", "Z": "succeeded"}
    assert cli_env.read_lines("finally") == ["cancelled Z"]


def test_finally_runs_once_after_the_deadline_and_is_exempt_from_it(cli_env):
    cli_env.write_script("slow.sh", 'sleep 0.6; echo "$GRIDTUI_FLOW_STATE" >> finally')
    cli_env.run_cli(
        "flow",
        "--deadline",
        "0.3",
        build_flow("A>B!Z", A="blocking", Z="slow"),
        expected_exit_code=3,
    )
    assert cli_env.get_subjob_states(1) == {"A": "cancelled", "B": "cancelled", "Z": "succeeded"}
    assert cli_env.read_lines("finally") == ["cancelled"]


@pytest.mark.parametrize("notation", ["A>B!Z", "B>Z!A"], ids=["before finally", "during finally"])
def test_finally_runs_once_when_the_engine_is_killed(cli_env, notation):
    start_blocking_flow(cli_env, notation=notation)
    cli_env.kill_engine()
    cli_env.write_file("open", "")
    wait_until(lambda: "end A" in cli_env.read_lines("log"))
    cli_env.run_cli("wait", 1)
    assert sorted(cli_env.read_lines("log")) == ["end A", "end B", "start A", "start B"]
    assert len(cli_env.read_lines("finally")) == 1


@pytest.mark.parametrize("cancel_arguments", [["1.A"], ["--now", "1"]])
def test_running_finally_is_cancelled_only_by_its_id_or_by_now(cli_env, cancel_arguments):
    start_blocking_flow(cli_env, notation="B!A")
    cli_env.run_cli("cancel", 1, expected_exit_code=None)
    cli_env.wait_for_state("1.A", "running")
    cli_env.run_cli("cancel", *cancel_arguments)
    cli_env.wait_for_state("1.A", "cancelled")


def test_finally_has_its_own_time_limit(cli_env):
    cli_env.run_cli(
        "flow", build_flow("A!Z", Z={"class": "blocking", "time_limit": 0.2}), expected_exit_code=1
    )
    assert cli_env.get_subjob_states(1) == {"A": "succeeded", "Z": "timed_out"}


def test_grid_order_receives_values_and_returns_those_of_its_end_program(cli_env):
    cli_env.write_script("give.sh", 'echo day=31 > "$GRIDTUI_OUTPUT"')
    grid = {
        "type": "grid",
        "pre": r'printf "FORMATID=0101\nD$2,n1\nD0,n2\n"',
        "command": [cli_env.write_script("part.sh", 'echo "$UGPSM_DATAID $*" >> parts')],
        "post": 'echo "count=$(wc -l < parts)" > "$GRIDTUI_OUTPUT"; echo merged',
    }
    text = build_flow("A>G(A:day:d)>B(G:count:n, G:_result:r, G:d:d)", A="give", G=grid)
    cli_env.run_cli("flow", "--local", text)
    assert sorted(cli_env.read_lines("parts")) == ["D0 -d 31", "D31 -d 31"]
    assert cli_env.read_lines("log")[0] == "start B -n 2 -r merged -d 31"


def test_failed_grid_subjob_skips_dependents_and_a_grid_can_be_finally(cli_env):
    grid = {"type": "grid", "placement": cli_env.write_placement("D1,n1", "D2,n2")}
    failing = grid | {"command": '[ "$UGPSM_DATAID" = D1 ]'}
    cleanup = grid | {"steps": [{"command": "true"}, {"command": ["./last.sh"]}]}
    cli_env.run_cli(
        "flow", "--local", build_flow("G>B!Z", G=failing, Z=cleanup), expected_exit_code=1
    )
    assert cli_env.get_subjob_states(1)["B"] == "skipped"
    assert cli_env.read_lines("finally") == ["failed "] * 2


def test_failure_propagates_through_the_join_of_wide_stages(cli_env):
    first, second = (",".join(f"{prefix}{n}" for n in range(9)) for prefix in "ab")
    cli_env.run_cli("flow", build_flow(f"{first}>{second}", a4="missing"), expected_exit_code=1)
    rows = cli_env.get_subjob_rows(1)
    assert len(rows) == 18
    assert "missing.sh is not in" in rows["a4"].reason
    assert (rows["b0"].state, "a4" in rows["b0"].reason) == ("skipped", True)


def test_weblog_sample_runs_from_any_directory_and_deletes_its_temporary_files(cli_env):
    directory = shutil.copytree(
        SAMPLE_CONFIGS_DIRECTORY / "weblog", cli_env.root_directory / "sample"
    )
    cli_env.run_cli("flow", directory / "weblog.flow")
    assert cli_env.run_cli_json("status", 1)["name"] == "weblog"
    report = cli_env.run_cli("logs", "1.report").stdout.split()
    assert (report[2], report[-1]) == ("/search", "verified")
    assert float(report[4].rstrip("%")) == pytest.approx(3, abs=0.2)
    assert not Path(cli_env.run_cli("logs", "1.prepare").stdout.split()[-1]).exists()


def test_random_flow_runs_in_dependency_order(cli_env, monkeypatch):
    cli_env.write_script("ok.sh", LOGGING_SCRIPT.format('echo value=1 > "$GRIDTUI_OUTPUT"'))
    cli_env.run_cli("engine", "start")
    monkeypatch.chdir(cli_env.work_directory)

    @settings(
        derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
    )
    @given(random_flows())
    def check_flow(example):
        cli_env.write_file("log", "")
        spec = parse_flow_file(build_flow(example.text).encode()).spec
        (job_id,) = cli_env.client.submit_job(
            build_plan(spec, cli_env.state_directory, lambda _: None)
        ).job_ids
        wait_until(lambda: cli_env.client.get_job(str(job_id)).job.ended_at)
        finally_dependencies = (
            {example.finally_order: set(example.dependencies)} if example.finally_order else {}
        )
        assert_dependency_order(
            cli_env.read_lines("log"), example.dependencies | finally_dependencies
        )

    check_flow()

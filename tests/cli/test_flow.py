"""The parts of `gridtui flow` that need no engine."""

import pytest

from tests.support.cli_environment import CliEnvironment

ORDERS = '{"A": {"class": "a.sh"}, "B": {"class": "b.sh"}}'
TREE = "1 ─ A\n2 ─ B\n"


@pytest.fixture
def cli_env(tmp_path):
    with CliEnvironment(tmp_path) as cli_env:
        yield cli_env
        assert not cli_env.state_directory.socket_path.exists()


def test_tree_is_printed_for_every_input_form_without_running(cli_env):
    cli_env.write_file("a.flow", f"A>B\n{ORDERS}")
    cli_env.write_file("orders.json", ORDERS)
    cli_env.write_file(
        "a.toml", 'kind = "flow"\nnotation = "A>B"\norders.A.class = "a"\norders.B.class = "b"'
    )
    for arguments in (
        ["A>B"],
        [f"A>B{ORDERS}"],
        ["A>B", "--orders", ORDERS],
        ["A>B", "--orders", "orders.json"],
        ["a.flow"],
        ["a.toml"],
    ):
        result = cli_env.run_cli("flow", "--tree", *arguments)
        assert (result.stdout, result.stderr) == (TREE, "")
    assert cli_env.run_cli("flow", "--tree", "-", input="A>B\n").stdout == TREE


def test_dry_run_begins_with_tree(cli_env):
    assert cli_env.run_cli("flow", "--dry-run", f"A>B{ORDERS}").stdout.startswith(TREE)


def test_tree_falls_back_to_ascii(cli_env):
    result = cli_env.run_cli("flow", "--tree", "A>B,C(A:x:y)", env={"PYTHONIOENCODING": "latin-1"})
    assert result.stdout == "1 - A\n2 + B\n  ` C  y < A:x\n"


def test_notation_error_prints_caret_and_no_tree(cli_env):
    result = cli_env.run_cli("flow", "--tree", "A>>B", expected_exit_code=2)
    assert result.stdout == ""
    assert result.stderr == 'notation:1:3: error: expected an order, not ">"\n  A>>B\n    ^\n'


def test_tree_is_printed_despite_undefined_order(cli_env):
    result = cli_env.run_cli("flow", "--tree", 'A>B{"A": {"class": "a"}}', expected_exit_code=2)
    assert result.stdout == TREE
    assert 'order "B" is not defined' in result.stderr


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["A>B"], "no order is defined"),
        (["missing.flow"], "missing.flow cannot be read"),
        (["A>B", "--orders", "missing.json"], "missing.json cannot be read"),
        (["A>B", "--orders", '{"A": {"class": "a",}}'], "--orders:1:21: error"),
        (["A", "B"], "in quotes"),
        ([""], "there is no notation"),
        (["-", "--orders", "-"], "only once"),
    ],
)
def test_invalid_input_is_rejected_before_submit(cli_env, arguments, expected_error):
    assert expected_error in cli_env.run_cli("flow", *arguments, expected_exit_code=2).stderr


def test_check_warns_of_order_used_only_as_dependency(cli_env):
    cli_env.write_file("a.flow", f"A<B\n{ORDERS}")
    (entry,) = cli_env.run_cli_json("check", "a.flow")
    assert entry["valid"]
    assert [(d["code"], d["column"]) for d in entry["diagnostics"]] == [("only-in-wait", 3)]


def test_dry_run_shows_order_values(cli_env):
    flow = 'A>B(A:k:p){"A": {"class": "a", "kv": {"k": "x y"}}, "B": {"class": "b"}}'
    lines = cli_env.run_cli("flow", "--dry-run", flow).stdout.splitlines()
    assert {"A: a -k 'x y'", "B: b -p '<A:k>'"} <= set(lines)

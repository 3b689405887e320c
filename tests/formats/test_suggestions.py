"""A suggestion is a known synonym, else a near spelling, else nothing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.config.schema import ConfigFile
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.formats.suggestions import NodeNameMatcher, find_suggestion


@pytest.mark.parametrize(
    ("table", "key", "expected_key"),
    [
        ("defaults", "timeout", "time_limit"),
        ("defaults", "TimeLimit", "time_limit"),
        ("defaults", "time-limt", "time_limit"),
        ("defaults", "max_retries", "retries"),
        ("defaults", "stdout", "out"),
        ("defaults", "gpu", "gpus"),
        ("defaults", "cores", "cpus"),
        ("nodes.a", "cores", "slots"),
        ("nodes.a", "cpus", "slots"),
        ("queues.q", "hosts", "nodes"),
        ("defaults", "colour", None),
        ("defaults", "sender", "send"),
        ("defaults", "layout", None),
        ("defaults", "xpus", None),
    ],
)
def test_unknown_key_gets_expected_suggestion(table, key, expected_key):
    (diagnostic,) = ConfigFile("c.toml", f"[{table}]\n{key} = 1".encode()).diagnostics
    hint = f' Did you mean "{expected_key}"?' if expected_key else ""
    assert diagnostic.message == f'unknown key "{table}.{key}".{hint}'


@settings(derandomize=True, max_examples=100)
@given(st.sampled_from([name for name in SETTING_DEFINITIONS if len(name) > 6]), st.data())
def test_one_transposition_is_corrected(name, data):
    index = data.draw(st.integers(0, len(name) - 2))
    typo = name[:index] + name[index + 1] + name[index] + name[index + 2 :]
    assert find_suggestion(typo, SETTING_DEFINITIONS) == name


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        *((typo, "node3") for typo in ("nod3", "Node3", "node03", "noed3", "node-3")),
        *((name, None) for name in ("node3", "node5", "node33", "db3", "n3")),
    ],
)
def test_node_with_another_number_is_not_a_misspelling(name, expected_name):
    matcher = NodeNameMatcher(["node1", "node2", "node3"])
    assert matcher.find_intended_name(name) == expected_name


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        (["run", "--timeout", "1", "--", "true"], '"--time-limit"'),
        (["run", "--timeout", "1", "true"], '"--time-limit"'),
        (["run", "--without", "--", "true"], None),
        (["kill", "1"], '"cancel"'),
        (["config", "shwo"], '"show"'),
    ],
)
def test_command_line_uses_the_same_suggestions(cli_env, arguments, expected_hint):
    message = cli_env.run_cli(*arguments, expected_exit_code=2).stderr
    assert (message.partition("Did you mean ")[2].partition("?")[0] or None) == expected_hint


def test_misspelled_resource_gets_a_warning(cli_env):
    cli_env.write_config(resources={"orders_db": 2})
    result = cli_env.run_cli("run", "--dry-run", "--resources=order_db,licence", "--", "true")
    assert result.stderr.count("warning") == 1 and 'Did you mean "orders_db"?' in result.stderr

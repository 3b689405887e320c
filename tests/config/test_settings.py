"""Settings, their precedence, and the validation of configuration files."""

import pytest

from gridtui.config.precedence import SettingsResolver
from gridtui.config.schema import ConfigFile
from gridtui.config.settings import DEFAULT_SETTINGS, SETTING_DEFINITIONS
from gridtui.errors import GridtuiError
from tests.support.core_simulator import build_config


@pytest.mark.parametrize("name", SETTING_DEFINITIONS)
def test_each_default_is_valid_for_its_type(name):
    default = getattr(DEFAULT_SETTINGS, name)
    assert SETTING_DEFINITIONS[name].value_type.parse(default) == default


def test_queue_is_resolved_first_and_none_overrides_lower_level():
    site = {"defaults": {"queue": "a"}, "queues": {"a": {"time_limit": 5}, "b": {"time_limit": 7}}}
    config = build_config(site=site)
    for environ, expected in [({}, 5), ({"QS_QUEUE": "b"}, 7), ({"QS_TIMELIM": "none"}, None)]:
        assert SettingsResolver(config, environ, "u").resolve_settings({}).time_limit == expected


def test_queue_name_in_wrong_case_gets_a_suggestion():
    config = build_config({"queues": {name: {"nodes": ["n"]} for name in ("main", "short")}})
    with pytest.raises(GridtuiError, match='Did you mean "main"'):
        SettingsResolver(config, {}, "u").resolve_settings({"queue": "MAIN"})


def test_invalid_variable_and_unknown_queue_are_named():
    with pytest.raises(GridtuiError, match=r"QS_PRIORITY=257 .* from 0 to 256"):
        SettingsResolver(build_config(), {"QS_PRIORITY": "257"}, "u").resolve_settings({})
    with pytest.raises(GridtuiError, match=r'no queue "mian"\. Did you mean "main"'):
        SettingsResolver(build_config({"queues": {"main": {}}}), {}, "u").resolve_settings(
            {"queue": "mian"}
        )


def test_narrower_node_range_and_user_file_take_precedence_by_key():
    site = {"nodes": {"n1": {"slots": 2, "host": "db1"}, "n[1-4]": {"slots": 8, "port": 22}}}
    node = build_config({"nodes": {"n[1-2]": {"port": 2222}}}, site).get_node_config("n1")
    assert (node.slots, node.host, node.port) == (2, "db1", 2222)


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("[defaults]\n\ntime_limt = 5", 3, 'Did you mean "time_limit"'),
        ("[defaults]\nretries = true", 2, "defaults.retries must be an integer"),
        ("[nodes.a]\nslots = 'many'", 2, "nodes.a.slots: expected an integer, got a string"),
        ("[nodes.a]\ntransport = 'ssh'", 2, "no choice named 'ssh'"),
        ("[queues.q]\nqueue = 'r'", 2, "cannot set queue"),
        ("[queues.q]\nnodes = ['n[1-129]']", 2, "more than 128"),
        ("retries = 1", 1, "put it under [defaults]"),
        ("[resources]\ndb = 0", 2, "resources.db: expected an integer >= 1"),
        ("[defaults]\nout = '$nmae.out'", 2, 'no pseudo-variable $nmae. Did you mean "name"'),
        ("[queues.q]\nscheduler = 'sge'\nspool = 'here'", 3, "expected an absolute path"),
        ("[defaults]\nout = 'logs/'", 2, "logs/$name"),
        ("[defaults]\nretries =\u00a01", 2, "NO-BREAK SPACE"),
        ("[defaults]\nqueue = main", 2, "not valid TOML"),
        ("[defaults]\rretries = 1\r", 1, "LF or CRLF line endings"),
        ("# note\r[defaults]\r", 1, "LF or CRLF line endings"),
    ],
)
def test_config_error_has_expected_line_and_message(text, line, message):
    (diagnostic,) = ConfigFile("c.toml", text.encode()).diagnostics
    assert diagnostic.line == line and message in diagnostic.message


def test_config_with_bom_and_crlf_is_accepted():
    file = ConfigFile("c.toml", b"\xef\xbb\xbf[defaults]\r\nretries = 2\r\n")
    assert (file.diagnostics, file.defaults) == ([], {"retries": 2})

"""Input past a limit gets a short, clear rejection, in bounded time and memory."""

import json

import pytest

# The limit on CPU time bounds the work even if the machine stalls, and `timeout` catches a hang.
LIMITED = ("sh", "-c", 'ulimit -v 300000; ulimit -t 10; exec timeout 120 "$@"', "sh")
MAX_MESSAGE_LENGTH = 3000
LONG_WORD = "x" * 10_000_000
LONG_KEY = ".".join(["a"] * 28_000)
PLACEMENT = "FORMATID=0101\n" + "".join(f"D{number},n1\n" for number in range(4095))
SUBJOB_LIMIT = "more than 2,000,000 subjobs"


def run_limited(cli_env, *arguments, expected_exit_code=2):
    result = cli_env.run_cli(
        *arguments, command_prefix=LIMITED, expected_exit_code=expected_exit_code
    )
    output = result.stdout + result.stderr
    assert len(output) < MAX_MESSAGE_LENGTH
    return output


def build_flow(order, order_count):
    orders = {f"o{number}": order for number in range(order_count)}
    return ",".join(orders) + json.dumps(orders)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.toml", f"{LONG_KEY} = 1", "more than 16 dotted parts"),
        ("c.toml", f"[{LONG_KEY}]", "more than 16 dotted parts"),
        ("c.toml", f"a = {{ {LONG_KEY.replace('a', '"a" ')} = 1 }}", "more than 16 dotted parts"),
        ("c.toml", f"a = '''\n{LONG_KEY} = 1\n'''", 'unknown key "a"'),
        ("c.toml", f"{LONG_WORD} = 1", "unknown key"),
        ("c.toml", f"[queues.q]\nnodes = ['{'n,' * 4_000_000}n']", "more than 4,096 node names"),
        ("c.flow", f'A {{"A": {{"class": "a", "{LONG_WORD}": 1}}}}', "unknown key"),
        (
            "c.flow",
            build_flow({"type": "array", "command": "a", "count": 10**6}, 100),
            SUBJOB_LIMIT,
        ),
        (
            "c.flow",
            build_flow({"type": "grid", "command": "a", "placement": "p"}, 999),
            SUBJOB_LIMIT,
        ),
    ],
    ids=lambda value: value[:24],
)
def test_check_rejects_file(cli_env, name, text, cause):
    cli_env.write_file("p", PLACEMENT)
    cli_env.write_file(name, text)
    assert cause in run_limited(cli_env, "check", "--json", name, expected_exit_code=1).replace(
        '\\"', '"'
    )


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("n[1-9_999_999_9]", "is not a range"),
        ("n[1-+99999999]", "is not a range"),
        ("n" + "[1,2,3,4,5,6,7,8,9]" * 12, "more than 4,096 node names"),
        ("n" + "[1]" * 30_000, "more than 255 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_node_range_is_rejected(cli_env, nodes, cause):
    assert cause in run_limited(cli_env, "run", "--dry-run", "--nodes", nodes, "--", "true")


def test_steps_times_lines_are_rejected(cli_env):
    cli_env.write_file("p", PLACEMENT)
    cli_env.write_file("j.toml", "kind='grid'\nplacement='p'\n" + "[[steps]]\ncommand='a'\n" * 4500)
    assert SUBJOB_LIMIT in run_limited(cli_env, "submit", "--dry-run", "j.toml")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a\n" * 16_000_000, "more than 100,000 files"), (LONG_WORD, "File name too long")],
    ids=["many", "long"],
)
def test_file_list_is_rejected(cli_env, text, cause):
    cli_env.write_file("list", text)
    assert cause in run_limited(cli_env, "each", "--from", "list", "--", "true")


def test_long_option_value_is_cut(cli_env):
    message = run_limited(cli_env, "run", "--time-limit", "9" * 100_000 + "x", "--", "true")
    assert "must be seconds" in message


def test_long_probe_output_is_cut(cli_env):
    script = "head -c 20000000 /dev/zero | tr '\\0' x; echo; echo last line"
    result = cli_env.run_cli("array", "--local", "sh", "-c", script, expected_exit_code=None)
    output = result.stdout + result.stderr
    assert result.returncode and "last line" in output and len(output) < 20_000

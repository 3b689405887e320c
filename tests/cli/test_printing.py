"""`--print` and `--tag`: exact output in input order, as GNU parallel gives it."""

import random
from types import SimpleNamespace

import pytest

from gridtui.cli.printing import tag_lines
from gridtui.client.output_reader import read_outputs
from gridtui.errors import EngineUnavailableError
from gridtui.protocol.requests import OutputStream, ScanOutputsRequest
from gridtui.protocol.responses import OutputPage, OutputSegment
from tests.support.gnu_parallel import run_parallel


def test_sweep_and_command_list_match_gnu_parallel(cli_env):
    values = ["0.10", "a b", "'\"$(x)\udcff"]
    params = ["--param", f"x={','.join(values)}", "--param", "n=1..3"]
    result = cli_env.run_cli("sweep", "--print", *params, "--", "printf", "%s/%s", "{x}", "{n}")
    expected = run_parallel(cli_env, "printf %s/%s {1} {2}", ":::", *values, ":::", *"123")
    assert result.stdout == expected
    commands = "sleep 0.1; seq 90000\ntrue\nprintf a; echo note >&2\necho b | tr b c\n"
    result = cli_env.run_cli("sweep", "--print", "--commands", "-", input=commands)
    assert result.stdout == run_parallel(cli_env, input=commands)
    assert result.stderr.count("note\n") == 1


def test_output_is_exact_through_retries_cut_link_and_killed_engine(ssh_env):
    ssh_env.write_config(nodes={"n1": {"slots": 5}})
    script = (
        "echo {n}; until [ -e go{n} ]; do sleep 0.03; done; "
        "mkdir tried{n} 2> /dev/null && exit 1; test {n} != 4 && echo end"
    )
    options = ["--nodes", "n1", "--tag", "--retries", 1, "--retry-delay", 0, "--param", "n=1..5"]
    process = ssh_env.start_cli("sweep", *options, "--", "sh", "-c", script)
    for number, cause_fault in [(1, ssh_env.sshd.kill_sessions), (2, ssh_env.kill_engine)]:
        ssh_env.write_file(f"go{number}", "")
        assert process.stdout.readline() == f"n={number}\t{number}\n"
        assert process.stdout.readline() == f"n={number}\tend\n"
        cause_fault()
    for number in (5, 4, 3):
        ssh_env.write_file(f"go{number}", "")
    assert process.stdout.read() == "n=3\t3\nn=3\tend\nn=5\t5\nn=5\tend\n"
    assert process.wait() == 1


def test_generated_steps_and_tasks_are_printed_and_closed_pipe_cancels(cli_env):
    programs = ["--pre", "printf 'FORMATID=0101\\nA,local\\nB,local\\n'", "--post", "echo merged"]
    result = cli_env.run_cli("grid", "--print", *programs, "--", "printenv", "UGPSM_DATAID")
    assert result.stdout == "A\nB\nmerged\n"
    assert cli_env.run_cli("run", "--tag", "--", "cat", input="x").stdout == "cat\tx\n"
    process = cli_env.start_cli("sweep", "--print", "--commands", "-")
    process.stdout.close()
    process.stdout = None
    process.communicate("echo first\nsleep 600\n")
    assert process.returncode == 141


def test_tags_do_not_depend_on_chunk_boundaries():
    generator = random.Random(1)
    for _ in range(200):
        chunks = [bytes(generator.choices(b"a\n", k=generator.randint(1, 4))) for _ in range(3)]
        expected = b"".join(b"t\t" + line + b"\n" for line in b"".join(chunks).splitlines())
        assert b"".join(tag_lines(chunks, b"t")) == expected


@pytest.mark.parametrize("scanned_bytes", range(5))
@pytest.mark.parametrize("is_engine_lost", [False, True])
def test_interrupted_scan_continues_at_the_same_byte(scanned_bytes, is_engine_lost):
    contents = {"1.a": b"abcde", "1.b": b"fgh"}

    def iter_output_pages(_request):
        segment = OutputSegment(0, scanned_bytes, scanned_bytes, is_last=False)
        yield OutputPage([segment], contents["1.a"][:scanned_bytes])
        if is_engine_lost:
            raise EngineUnavailableError("The connection was lost.")
        segments = [OutputSegment(0, error_message="n1 is unreachable"), OutputSegment(1, 3, 3)]
        yield OutputPage(segments, contents["1.b"])

    def follow_output(subjob_id, _stream):
        return iter([contents[subjob_id][:2], contents[subjob_id][2:]])

    client = SimpleNamespace(iter_output_pages=iter_output_pages)
    request = ScanOutputsRequest(tuple((name, OutputStream.STDOUT) for name in contents))
    outputs = [b"".join(chunks) for chunks in read_outputs(client, request, follow_output)]
    assert outputs == list(contents.values())

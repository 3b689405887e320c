"""`split`: its parts, its joined output, and the placements that it writes."""

import json
import random

from gridtui.console.screens.submit.form import JobForm
from gridtui.core.plan import SplitPlan
from gridtui.engine.transfer.file_parts import find_part_ranges, read_joined_ranges
from tests.support.gnu_parallel import run_parallel
from tests.support.manual_examples import REPOSITORY_ROOT


def test_parts_are_whole_lines_that_join_to_input(tmp_path, monkeypatch):
    monkeypatch.setattr("gridtui.engine.transfer.file_parts._SCAN_BYTES", 3)
    generator = random.Random(1)
    with (tmp_path / "input").open("w+b", buffering=0) as file:
        for _ in range(500):
            data = bytes(generator.choices(b"abc\n", k=generator.randrange(40)))
            file.seek(0)
            file.write(data)
            plan = SplitPlan(generator.randint(1, 9), header_line_count=generator.randrange(3))
            header = b"".join(data.splitlines(keepends=True)[: plan.header_line_count])
            joined = header
            for index in range(plan.part_count):
                ranges = find_part_ranges(file.fileno(), len(data), plan, index)
                part = b"".join(
                    read_joined_ranges(file.fileno(), ranges, offset, 4)
                    for offset in range(0, 40, 4)
                )
                assert part.startswith(header)
                joined += part[len(header) :]
                assert joined.endswith(b"\n") or joined == data
            assert joined == data


def test_piped_input_matches_gnu_parallel(cli_env):
    text = "".join(f"line {number} \udcff\n" for number in range(200_000)) + "unterminated"
    result = cli_env.run_cli("split", "--block", "1M", "--", "tr", "a-z", "A-Z", input=text)
    assert result.stdout == run_parallel(cli_env, "--pipe", "tr a-z A-Z", input=text)
    assert len(cli_env.get_subjob_rows(1)) == 3


def test_output_is_exact_through_retries_cut_link_and_killed_engine(ssh_env):
    ssh_env.write_config(nodes={"n1": {"slots": 3}})
    parts = [f"{digit * 99}\n" * 400 for digit in "012"]
    ssh_env.write_file("input", "header\n" + "".join(parts))
    script = (
        "n=$GRIDTUI_INDEX; cat; until [ -e go$n ]; do sleep 0.03; done; ! mkdir tried$n 2>/dev/null"
    )
    options = ["--nodes", "n1", "--parts", 3, "--header", 1, "--retries", 1, "--retry-delay", 0]
    process = ssh_env.start_cli("split", *options, "input", "--", "sh", "-c", script)
    for index, cause_fault in enumerate([ssh_env.sshd.kill_sessions, ssh_env.kill_engine]):
        ssh_env.write_file(f"go{index}", "")
        expected = f"header\n{parts[index]}"
        assert process.stdout.read(len(expected)) == expected
        cause_fault()
    ssh_env.write_file("go2", "")
    assert process.stdout.read() == f"header\n{parts[2]}"
    assert process.wait() == 0


def test_written_placement_runs_as_grid_job(ssh_env):
    ssh_env.write_file("input", "a\nb\nc\n")
    options = ["--nodes", "n1,n2", "--parts", 3, "--copies", 2]
    ssh_env.run_cli("split", *options, "--placement", "p", "input")
    holders = [line.partition(";")[0] for line in ssh_env.read_lines("p")[1:]]
    assert holders == ["PART0000,n1,n2", "PART0001,n2,n1", "PART0002,n1,n2"]
    result = ssh_env.run_cli("grid", "--tag", "p", "--", "sh", "-c", 'cat "$UGPSM_DATAINFO"')
    assert result.stdout == "PART0000\ta\nPART0001\tb\nPART0002\tc\n"


def test_placement_replaces_only_placement(cli_env):
    cli_env.write_file("sales.csv", "a\nb\n")
    cli_env.write_file("old", "FORMATID=0101\n")
    options = ["split", "--parts", 1, "--placement"]
    for path, expected in [("sales.csv", "is not a placement"), ("missing/p", "No such file")]:
        assert expected in cli_env.run_cli(*options, path, input="", expected_exit_code=2).stderr
    assert cli_env.read_lines("sales.csv") == ["a", "b"]
    cli_env.run_cli(*options, "old", "sales.csv")
    assert cli_env.read_lines("old")[1].startswith("PART0000,local;")


def test_split_runs_from_sample_and_on_file_of_earlier_order(cli_env):
    samples = REPOSITORY_ROOT / "sample_configs"
    result = cli_env.run_cli("submit", "--dir", ".", samples / "split/upper.toml")
    assert result.stdout == (samples / "each/texts/rain.txt").read_text().upper()
    orders = {
        "A": {"class": cli_env.write_script("write.sh", "seq 4 > numbers")},
        "B": {"type": "split", "file": "numbers", "parts": 2, "command": "tac"},
    }
    cli_env.write_file("j.flow", f"A>B {json.dumps(orders)}")
    assert cli_env.run_cli("flow", "--print", "j.flow").stdout == "2\n1\n4\n3\n"


def test_form_builds_split(tmp_path):
    spec = JobForm(command="wc", file_path=f"{tmp_path}/a", extra_settings="parts=4").to_spec()
    assert (spec.kind, spec.input_path, spec.parts) == ("split", f"{tmp_path}/a", 4)

"""Values in job files, flows and the configuration, in the forms that people write them."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.client.dry_run import describe_plan
from gridtui.client.file_validation import FileKind, validate_file
from gridtui.config.schema import ConfigFile
from gridtui.formats.durations import parse_duration
from gridtui.formats.shell_syntax import Quoting, split_script
from gridtui.specs.job_files import parse_flow_file, parse_job_file, serialize_job_file
from tests.support.core_simulator import CoreSimulator


@pytest.fixture
def check_text(cli_env, monkeypatch):
    """Return a function that validates text as `gridtui check` does."""
    for name, value in cli_env.state_directory.to_environ().items():
        monkeypatch.setenv(name, value)
    return lambda kind, text: validate_file(FileKind(kind), text.encode(), "/file")


def parse_job(text):
    spec, diagnostics = parse_job_file(text.encode())
    assert diagnostics == []
    return spec


def get_first_command(spec):
    simulator = CoreSimulator({"n1": 1})
    return describe_plan(simulator.build_plan(spec), simulator.state.config).splitlines()[3]


def test_numbers_are_passed_as_written():
    flow = parse_job("kind='flow'\nnotation='A'\n[orders.A]\nclass='a'\nkv={ version = 3.10 }")
    assert get_first_command(flow) == "A: a -version 3.10"
    assert get_first_command(parse_job(serialize_job_file(flow).decode())) == "A: a -version 3.10"
    task = parse_job(
        "kind='task'\nname=2027\nnp='2'\ncommand=['sleep', 1, 0.50]\npost_exec=''\n"
        "env={ N = 4, V = 3.10, DEBUG = true, DAY = 2027-01-05 }\nretry_delay=1.5\nretries=2.0"
    )
    assert (task.name, task.np, task.command) == ("2027", 2, ("sleep", "1", "0.50"))
    assert task.env == {"N": "4", "V": "3.10", "DEBUG": "true", "DAY": "2027-01-05"}
    assert task.settings == {"post_exec": None, "retry_delay": 1.5, "retries": 2}
    array = parse_job("kind='array'\ncommand='a'\nafter=123\nwalltime=01:30:00\nbatch_memory=1.5")
    assert (array.after, array.walltime, array.batch_memory) == ("123", "01:30:00", 1.5)


def test_single_string_is_a_list_of_one():
    file = ConfigFile("c", b"[queues.q]\nscheduler='sge'\naccount=42\nsetup='module load x'")
    assert file.queues["q"] == {"scheduler": "sge", "account": "42", "setup": ("module load x",)}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *((text, 600) for text in ("10min", "10 minutes", "600sec", "0:10:00", "0-00:10")),
        *((text, 86400) for text in ("1-00:00:00", "1-0", "1 day", "24hrs")),
        ("2-12", 216_000),
        ("1h 30min", 5400),
        ("500ms", 0.5),
    ],
)
def test_duration_has_expected_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["10 months", "1-24", "1-", "-1", "1:30", "10mm"])
def test_ambiguous_duration_is_rejected(text):
    with pytest.raises(ValueError, match=r"must be|could mean"):
        parse_duration(text)


def test_home_directory_is_expanded_in_a_job_file(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    spec = parse_job("kind='grid'\ncommand='a'\nplacement='~/p'\ndir='~/d'").resolve_paths("/base")
    assert (spec.placement, spec.dir) == ("/home/me/p", "/home/me/d")


@pytest.mark.parametrize(
    ("fields", "expected_command"),
    [
        (
            '"_kind": "sh", "_main": "a.sh", "-k": "v", "n": 1.10, "x": NaN',
            "a.sh -k v n 1.10 x NaN",
        ),
        ('"_type": "sh", "_class": "a.sh", "_exec": "go", "retries": 2', "a.sh go retries 2"),
        ('"_kind": "sh", "_main": "ls -l"', "ls -l"),
    ],
)
def test_flat_order_passes_its_other_keys_as_written(fields, expected_command):
    flow = parse_flow_file(f'A {{"A": {{{fields}}}}}'.encode())
    assert flow.diagnostics == [] and get_first_command(flow.spec) == f"A: {expected_command}"


def test_flat_order_timeout_is_in_milliseconds():
    flow = parse_flow_file(b'A {"A": {"_main": "a", "__timeout": "1500"}}')
    assert flow.spec.parsed_orders.specs["A"].settings == {"time_limit": 1.5}


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ('"_kind": "perl"', "type must be one of sh, jar, process."),
        ('"_class": "b"', "a second time"),
        ('"_knid": "sh"', 'Did you mean "_kind"?'),
        ('"__delay": "5"', "not supported"),
        ('"k": null', "must be a string"),
    ],
)
def test_flat_order_error_marks_its_key(field, message):
    text = f'A {{"A": {{"_main": "a", {field}}}}}'
    (diagnostic,) = parse_flow_file(text.encode()).diagnostics
    assert message in diagnostic.message and text[diagnostic.column - 1 :].startswith(field)


@pytest.mark.parametrize(
    ("line", "severity", "marked_text"),
    [
        ("""exec_line = "ssh $node 'cd $dir; $task'" """, "error", "exec_line"),
        ("""exec_line = "sh -c '$exe ${args}'" """, "error", "exec_line"),
        ("""post_exec = "ssh a 'rm -r $temp'" """, "warning", "$temp"),
        ('pre_exec = "ls\u00a0-l"', "warning", "\u00a0"),
        ('pre_exec = "echo \u201ca b\u201d"', "warning", "\u201c"),
        ('notify = "ls \u2013l"', "warning", "\u2013"),
    ],
)
def test_misleading_command_is_reported(check_text, line, severity, marked_text):
    for kind, head in (("job", "kind='task'\ncommand='a'"), ("config", "\n[defaults]")):
        (diagnostic,) = check_text(kind, f"{head}\n{line}")
        assert (diagnostic.severity, diagnostic.line) == (severity, 3)
        assert line[diagnostic.column - 1 :].startswith(marked_text)


@pytest.mark.parametrize(
    "script",
    [
        """ssh $node "cd '$dir' && $task\"""",
        "# don't\n$task # isn't",
        "cat <<END\ndon't\nEND\n$task; echo 'a'",
        "task=$task sh -c 'echo $task'; awk '{print $NF}'",
        "echo \"\u201ca\u00a0b\u201d\" it\u2019s \u2013 $(echo 'x') $task",
    ],
)
def test_correct_command_has_no_diagnostic(check_text, script):
    assert check_text("config", f"[defaults]\nexec_line = '''{script} '''") == []


def test_lookalike_is_reported_in_lists_orders_and_at_the_submit(check_text, cli_env):
    job = 'kind="task"\ncommand=["ls\u00a0-l"]'
    flow = 'A {"A": {"type": "array", "count": 1, "command": "ls\u00a0-l"}}'
    for kind, text in (("job", job), ("flow", flow)):
        assert [diagnostic.code for diagnostic in check_text(kind, text)] == ["lookalike"]
    cli_env.write_file("job.toml", job)
    assert "U+00A0 (no-break space)" in cli_env.run_cli("submit", "--dry-run", "job.toml").stderr


def test_suggested_exec_line_runs_the_task(cli_env):
    arguments = ("--dir", "a b", "--", "sh", "-c", 'pwd; echo "$0"', "it's $x")
    rejection = cli_env.run_cli("run", "--exec-line", "x '$task'", *arguments, expected_exit_code=2)
    exec_line = rejection.stderr.partition("Write ")[2].partition(" instead")[0]
    (cli_env.work_directory / "a b").mkdir()
    # This stands in for ssh, which passes its command to a shell in another directory.
    exec_line = 'ssh() { shift; cd /; sh -c "$*"; }; ' + exec_line
    output = cli_env.run_cli("run", "--exec-line", exec_line, *arguments).stdout
    assert output == f"{cli_env.work_directory}/a b\nit's $x\n"


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.sampled_from(["$v", "'$v\"\\'", '"$v\'\\""', "\\'", "\"$(echo '$v')\"", "a#"])))
def test_single_quotes_are_found_where_the_shell_finds_them(words):
    script = "printf %s " + "".join(words)
    spans = split_script(script)
    quoted_count = sum(span.text.count("$v") for span in spans if span.quoting is Quoting.SINGLE)
    assert subprocess.check_output(["sh", "-c", script], env={}).count(b"$v") == quoted_count


@pytest.mark.parametrize(
    ("text", "severity", "message"),
    [
        ("[defaults]\nqueue = 'mian'", "error", 'Did you mean "main"?'),
        ("[users.other]\nqueue = 'mian'", "error", 'Did you mean "main"?'),
        ("[defaults]\nqueue = 'cluster'", "warning", "Add a table [queues.cluster]"),
    ],
)
def test_check_finds_mistyped_default_queue(check_text, text, severity, message):
    (diagnostic,) = check_text("config", f"{text}\n[queues.main]\nnodes = ['a']")
    assert (diagnostic.severity, diagnostic.line) == (severity, 2) and message in diagnostic.message


def test_cleo_site_templates_have_their_values(cli_env):
    nodes = {name: {"transport": "local", "slots": 2} for name in ("n1", "n2")}
    words = "$spaced_uniq_nodes $spaced_mpi_nodes $outfile $repfile"
    queue = {
        "nodes": ["n1", "n2"],
        "use_file": "hosts",
        "file_head": r"# $queue_name\n# $uniq_nodes\\n",
        "file_line": r"$node\tslots=$n\n",
        "coll_nodes": True,
        "exec_line": f"cat $file; printf '<%s>' {words}",
    }
    cli_env.write_config(nodes=nodes, queues={"main": queue})
    output = cli_env.run_cli("run", "--queue=main", "--np=3", "--env=repfile=own", "--", "a").stdout
    assert output == (
        "# main\n# n1,n2\\n\nn1\tslots=2\nn2\tslots=1\n"
        f"<n1><n2><n1:2><n2:1><{cli_env.work_directory}/gridtui-1/a.out><own>"
    )

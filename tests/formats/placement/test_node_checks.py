"""Warnings for a misspelled node or a misplaced column, and their fixes."""

import pytest

from gridtui.formats.placement import parse_placement

CONFIGURED_NODES = {"node1", "node2", "node3", "node4"}


def check_lines(format_id, *lines, configured_nodes=CONFIGURED_NODES):
    data = "\n".join([f"FORMATID={format_id}", *lines]).encode()
    return parse_placement(data, b",", configured_nodes).diagnostics


@pytest.mark.parametrize(
    ("format_id", "line", "code", "marked_text", "fixed_line"),
    [
        ("0101", "D2,nod3", "unknown-node", "nod3", "D2,node3"),
        ("0101", "nod3, node1, nod3 ;nod3", "unknown-node", "nod3 ;", "nod3, node1, node3 ;nod3"),
        ("0101", "D2,Node1,a,nod3", "unknown-node", "Node1", "D2,node1,a,node3"),
        ("0101", "D2,node3,Node3", "unknown-node", "Node3", None),
        ("0101", "D3,node1,parts/p3", "misplaced-column", "parts/p3", "D3,node1;parts/p3"),
        ("0201", "D3,node1,a.csv,b.csv", "misplaced-column", "a.csv", "D3,node1;a.csv,b.csv"),
        ("0101", "D3,node1,2027", "misplaced-column", "2027", "D3,node1;2027"),
        ("0101", "D3,parts/p3,node1", "misplaced-column", "parts/p3", None),
        ("0101", "D3,500,node1", "misplaced-column", "500", None),
        ("0101", "node1,D3;x", "misplaced-column", "node1", "D3,node1;x"),
        ("0102", "D3,5,node1,node2", "misplaced-column", "node1", "D3,5,,node1,node2"),
    ],
)
def test_warning_marks_the_column_and_its_fix_helps(format_id, line, code, marked_text, fixed_line):
    (diagnostic,) = check_lines(format_id, line)
    assert (diagnostic.severity, diagnostic.code, diagnostic.line) == ("warning", code, 2)
    assert line[diagnostic.column - 1 :].startswith(marked_text)
    assert diagnostic.fix == (fixed_line and fixed_line.encode())
    assert not fixed_line or check_lines(format_id, fixed_line) == []


def test_every_use_of_a_misspelled_node_has_a_fix():
    diagnostics = check_lines("0101", "D1,nod3", "D2,*", "*=node1,nod3")
    assert [diagnostic.fix for diagnostic in diagnostics] == [b"D1,node3", b"*=node1,node3"]


def test_intended_layouts_have_no_warning():
    assert check_lines("0102", "node1,,node1,node1", "D2,,db,node9,db1,10.0.0.7") == []
    assert check_lines("0101", "D1,nod3,7", configured_nodes={"nod3", "node3", "7"}) == []


def test_check_and_submit_report_the_warnings(cli_env):
    nodes = {"node[1-4]": {"transport": "local"}}
    cli_env.write_config(nodes=nodes)
    placement = cli_env.write_placement("D2,nod3", "D3,node1,parts/p3")
    cli_env.write_file("f.flow", 'A {"A": {"class": "a", "node": "nod3"}}')
    for arguments in (["check", placement], ["grid", "--dry-run", placement, "--", "true"]):
        result = cli_env.run_cli(*arguments)
        assert 'Did you mean "node3"?' in result.stdout + result.stderr
        assert "parts/p3 is read as a node name" in result.stdout + result.stderr
    assert 'Did you mean "node3"?' in cli_env.run_cli("check", "f.flow").stdout
    message = cli_env.run_cli("run", "--dry-run", "--nodes", "nod3", "--", "true").stderr
    assert 'Did you mean "node3"?' in message

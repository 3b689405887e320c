"""The layout of --help."""

import re

import pytest
from click.testing import CliRunner

from gridtui.cli.main import gridtui_command


@pytest.mark.parametrize("command", ["run", "grid", "submit", "array", "flow", "each"])
def test_options_are_grouped_with_common_ones_first(command):
    text = CliRunner().invoke(gridtui_command, [command, "--help"]).output
    sections = {
        title: re.findall(r"^  (--[\w-]+)", body, re.MULTILINE)
        for title, body in re.findall(r"^(\w[\w ]+):\n((?:  .*\n)+)", text, re.MULTILINE)
    }
    assert next(iter(sections)) == "Options"
    assert {"--nodes", "--queue", "--time-limit", "--detach"} <= set(sections["Options"])
    assert "--send" in sections["Files"]
    assert "--pre-exec" in sections["Execution and hooks"]
    assert "--file-line" in sections["Host file"]
    assert ("--batch-memory" in sections.get("Batch jobs", ())) == (command == "array")


def test_commands_are_listed_once_in_sections():
    text = CliRunner().invoke(gridtui_command, ["--help"]).output
    sections = dict(re.findall(r"^(\w[\w ,]+):\n((?:  .*\n)+)", text, re.MULTILINE))
    assert "  sweep " in sections["Submit a job"]
    assert "  rerun " in sections["Repair jobs"]
    listed_names = re.findall(r"^  (\w[\w-]*)  ", text, re.MULTILINE)
    assert listed_names == gridtui_command.list_commands(None)


@pytest.mark.parametrize("command", ["run", "array", "split"])
def test_help_omits_numeric_ranges(command):
    text = CliRunner().invoke(gridtui_command, [command, "--help"]).output
    assert "--max-jobs N" in text and not re.search(r"x[<>]=", text)


def test_nodes_run_help_omits_inapplicable_options():
    text = CliRunner().invoke(gridtui_command, ["nodes", "run", "--help"]).output
    assert "--time-limit" in text and not re.search("--cpus|--scheduler|Batch jobs", text)

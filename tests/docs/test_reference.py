"""The manual's links resolve, and its reference tables are complete."""

import re
import shlex

import click
import pytest

from gridtui.cli.main import gridtui_command
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.core.states import SubjobState
from gridtui.runner.shared.variables import PSEUDO_VARIABLE_NAMES
from tests.support.manual_examples import MANUAL_PAGES, REPOSITORY_ROOT


@pytest.mark.parametrize(
    "page", [*MANUAL_PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_and_anchors_resolve(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", SETTING_DEFINITIONS),
        ("lifecycle.md", PSEUDO_VARIABLE_NAMES),
        ("operating.md", SubjobState),
    ],
)
def test_every_name_is_in_reference_table(page, names):
    text = (REPOSITORY_ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


def test_gridtui_column_of_equivalents_has_valid_commands_and_options():
    text = (REPOSITORY_ROOT / "docs/equivalents.md").read_text()
    cells = re.findall(r"^\| .* \| (.*) \|$", text, re.MULTILINE)
    snippets = re.findall(r"`([^`]+)`", " ".join(cells))
    command_lines = [s.partition("gridtui ")[2] for s in snippets if "gridtui " in s]
    assert len(command_lines) > 20
    for command_line in command_lines:
        command, arguments = gridtui_command, shlex.split(command_line)
        while isinstance(command, click.Group):
            command = command.get_command(None, arguments.pop(0))
        command.make_context("gridtui", arguments)
    options = {name for p in gridtui_command.get_command(None, "run").params for name in p.opts}
    assert {s.split()[0] for s in snippets if s.startswith("--")} - options == set()


def test_architecture_page_names_only_existing_files_and_identifiers():
    package = REPOSITORY_ROOT / "gridtui"
    paths = list(package.rglob("*.py"))
    words = set(re.findall(r"\w+", " ".join(f"{path} {path.read_text()}" for path in paths)))
    text = (REPOSITORY_ROOT / "docs/architecture.md").read_text().replace("NAME_command", "")
    missing_names = []
    for name in re.findall(r"`([\w./]+)`", text):
        if "/" in name:
            exists = (package / name).exists() or (REPOSITORY_ROOT / name).exists()
        else:
            exists = words.issuperset(name.split("."))
        missing_names += [] if exists else [name]
    assert missing_names == []

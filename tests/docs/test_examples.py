"""The manual's examples run as written, and print the documented output."""

import subprocess
import sys
from pathlib import Path

import pytest

from gridtui.client.file_validation import detect_file_kind, validate_file
from gridtui.console.themes import read_theme
from tests.support.batch_schedulers import RealScheduler
from tests.support.cli_environment import GRIDTUI_EXECUTABLE, CliEnvironment
from tests.support.manual_examples import (
    EXAMPLE_LABELS,
    FILE_BLOCK_LABELS,
    MANUAL_PAGES,
    REPOSITORY_ROOT,
    has_indented_block,
    matches_expected_output,
    read_code_blocks,
    run_page_examples,
)
from tests.support.pseudo_terminal import PseudoTerminal

BATCH_PAGE = REPOSITORY_ROOT / "docs/batch.md"
# These options make the Makefile use the current environment, and install nothing.
MAKE_COMMAND = [
    "make",
    "-C",
    REPOSITORY_ROOT,
    f"BIN={Path(sys.executable).parent}",
    "--assume-old=.venv/installed",
]


def list_pages_with_labels(*labels):
    return [
        pytest.param(page, id=page.name) for page in MANUAL_PAGES if read_code_blocks(page, *labels)
    ]


@pytest.mark.parametrize("page", MANUAL_PAGES, ids=lambda page: page.name)
def test_every_code_block_has_tested_label(page):
    tested_labels = {"sh terminal", "ebnf", *EXAMPLE_LABELS, *FILE_BLOCK_LABELS}
    diagram_labels = {""} if page.name == "architecture.md" else set()
    assert [
        block.location
        for block in read_code_blocks(page)
        if block.label not in tested_labels | diagram_labels
    ] == []
    assert not has_indented_block(page)


@pytest.mark.parametrize(
    "page", [page for page in list_pages_with_labels(*EXAMPLE_LABELS) if page.id != BATCH_PAGE.name]
)
def test_page_examples_run_over_ssh(page, ssh_env):
    run_page_examples(page, ssh_env)


@pytest.mark.xdist_group("slurm")
def test_batch_examples_run_on_slurm(tmp_path):
    with RealScheduler("slurm") as slurm, CliEnvironment(tmp_path) as cli_env:
        cli_env.env |= slurm.env
        run_page_examples(BATCH_PAGE, cli_env)


@pytest.mark.parametrize("page", list_pages_with_labels(*FILE_BLOCK_LABELS))
def test_example_files_are_valid(page, tmp_path):
    for block in read_code_blocks(page, *FILE_BLOCK_LABELS):
        name, data = f"example.{block.label}", block.text.encode()
        if "themes/" in block.text:
            (tmp_path / name).write_bytes(data)
            assert read_theme(tmp_path / name).background in block.text
        else:
            assert validate_file(detect_file_kind(name, data), data, name) == [], block.location


def test_first_job_configuration_runs_jobs_on_nodes(ssh_env):
    cli_env = ssh_env
    (configuration,) = read_code_blocks(REPOSITORY_ROOT / "docs/first-job.md", "toml")
    cli_env.state_directory.user_config_path.rename(cli_env.state_directory.site_config_path)
    cli_env.state_directory.user_config_path.write_text(configuration.text)
    cli_env.run_cli("run", "--np", 16, "--", "true")
    assert "node1:8,node2:8" in cli_env.run_cli("report", 1).stdout


def test_all_terminal_examples_are_tested():
    examples = [
        block.text for page in MANUAL_PAGES for block in read_code_blocks(page, "sh terminal")
    ]
    commands = {line.partition("#")[0].strip() for line in "".join(examples).splitlines()}
    assert commands == {"make demo", "make test", "gridtui"}


@pytest.mark.parametrize(
    ("command", "expected_text"),
    [([*MAKE_COMMAND, "demo"], "stubborn"), ([GRIDTUI_EXECUTABLE], "Jobs")],
    ids=["demo", "bare"],
)
def test_console_opens_and_quits_on_q(cli_env, command, expected_text):
    with PseudoTerminal(command, cli_env.env, cli_env.work_directory, (120, 40)) as terminal:
        terminal.wait_for_text(expected_text, 60)
        terminal.press_keys("q")
        assert terminal.wait_for_exit(60) == 0


def test_make_test_invokes_pytest(cli_env):
    steps = subprocess.check_output(
        [*MAKE_COMMAND, "--dry-run", "test"], env=cli_env.env, text=True
    )
    assert f"{Path(sys.executable).parent}/pytest" in steps


@pytest.mark.parametrize(
    ("expected_output", "is_match"),
    [
        ("a\nb after 3s\nnote", True),
        ("a\n...", True),
        ("a", False),
        ("a\nb after 3s\nanother note", False),
        ("b after 3s\na", False),
    ],
)
def test_expected_output_may_omit_only_messages_and_times(expected_output, is_match):
    assert matches_expected_output(expected_output, "a\nb after 0.2s\n", "note\n") == is_match

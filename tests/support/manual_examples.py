"""Reads the manual's fenced code blocks, and runs its examples.

A block's label selects how it is tested:

| `sh`                        | Runs in `bash -e`, in a new directory that resembles a clone |
| `python`                    | Runs in the same way, and passes mypy in test_package.py     |
| `text`, `json`              | Is the expected output of the example directly above it      |
| `sh terminal`               | Each line is tested in a terminal                            |
| `toml`, `placement`, `flow` | Passes `gridtui check`                                       |
| `ebnf`                      | Is a grammar, and is not tested                              |
"""

import doctest
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from tests.support.cli_environment import GRIDTUI_EXECUTABLE
from tests.support.sample_configs import copy_samples

REPOSITORY_ROOT = Path(__file__).parents[2]
MANUAL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted((REPOSITORY_ROOT / "docs").glob("*.md"))]
FILE_BLOCK_LABELS = ("toml", "placement", "flow")
_INTERPRETERS = {"sh": ("bash", "-e", "-o", "pipefail", "-c"), "python": (sys.executable, "-c")}
EXAMPLE_LABELS = tuple(_INTERPRETERS)

_OUTPUT_LABELS = ("text", "json")
_FENCED_BLOCK_PATTERN = re.compile(r"^( *)(```+|~~~+)(.*?)\n(.*?)^\1\2\n", re.MULTILINE | re.DOTALL)
_INDENTED_BLOCK_PATTERN = re.compile(r"\n\n( {4}|\t)")
_TIME_PATTERN = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d|\b(\d+m)?[\d.]+s\b")


class CodeBlock(NamedTuple):
    """A fenced block of a manual page. `location` is PAGE:LINE."""

    location: str
    label: str
    text: str
    expected_output: CodeBlock | None = None


def read_code_blocks(page, *labels) -> list[CodeBlock]:
    """Return the blocks with `labels`, or all. An output block is attached to its example."""
    text = page.read_text()
    blocks = []
    previous_end = None
    for match in _FENCED_BLOCK_PATTERN.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        block = CodeBlock(f"{page.name}:{line}", match[3], match[4])
        if (
            block.label in _OUTPUT_LABELS
            and match.start() == previous_end
            and blocks[-1].label in EXAMPLE_LABELS
        ):
            blocks[-1] = blocks[-1]._replace(expected_output=block)
            previous_end = None
        else:
            blocks.append(block)
            previous_end = match.end()
    return [block for block in blocks if not labels or block.label in labels]


def has_indented_block(page) -> bool:
    return bool(_INDENTED_BLOCK_PATTERN.search(_FENCED_BLOCK_PATTERN.sub("", page.read_text())))


def run_page_examples(page, cli_env):
    """Run the examples of `page` in order in one environment, so that job IDs start at 1."""
    env = cli_env.env | {"PATH": f"{Path(GRIDTUI_EXECUTABLE).parent}:{cli_env.env['PATH']}"}
    for index, example in enumerate(read_code_blocks(page, *EXAMPLE_LABELS)):
        directory = cli_env.work_directory / str(index)
        shutil.copytree(REPOSITORY_ROOT / "docs", directory / "docs")
        copy_samples(directory / "sample_configs")
        result = subprocess.run(
            [*_INTERPRETERS[example.label], example.text],
            env=env,
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        details = f"{example.location} printed:\n{result.stdout}\nand on stderr:\n{result.stderr}"
        assert result.returncode == 0 and "Traceback" not in result.stderr, details
        expected = example.expected_output
        if expected and expected.label == "json":
            assert _normalize_json(expected.text) == _normalize_json(result.stdout), details
        elif expected:
            assert matches_expected_output(expected.text, result.stdout, result.stderr), details


def matches_expected_output(expected, stdout, stderr) -> bool:
    """Return whether the manual's `expected` text matches a command's output.

    Times may differ, and `...` matches any part of `stdout`. Lines of `stderr` may be omitted,
    because a slow run prints more of them.
    """
    messages = _normalize_lines(stderr)
    expected_lines = [line for line in _normalize_lines(expected) if line not in messages]
    expected_text = "".join(f"{line}\n" for line in expected_lines)
    actual_text = "".join(f"{line}\n" for line in _normalize_lines(stdout))
    return doctest.OutputChecker().check_output(expected_text, actual_text, doctest.ELLIPSIS)


def _normalize_lines(text):
    """Return the non-empty lines with times masked, and column padding, which times affect, cut."""
    lines = _TIME_PATTERN.sub("TIME", text).splitlines()
    return [re.sub(r"(?<=\w)  +", "  ", line.rstrip()) for line in lines if line.strip()]


def _normalize_json(text):
    """Parse JSON `text`, masking measurements and the leading directories of output paths."""

    def mask_fields(fields):
        paths = {key: Path(fields[key]).parts[-2:] for key in ("out", "rep") if key in fields}
        return fields | paths | dict.fromkeys(fields.keys() & {"peak_memory"})

    return json.loads(text, parse_float=lambda _: "TIME", object_hook=mask_fields)

"""The conversion and validation of keyword arguments, and what importing the API loads."""

import itertools
import subprocess
import sys
from datetime import datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import get_args

import pytest
from msgspec import structs

import gridtui
from gridtui.api import arguments
from gridtui.api.arguments import build_spec
from gridtui.api.keywords import CommonKeywords, JobKeywords, KindName, SettingKeywords
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.formats.clock_times import parse_clock_time
from gridtui.specs.base import JobSpec
from gridtui.specs.job_files import SPEC_TYPES_BY_KIND
from tests.support.python36 import find_python36


def test_keyword_types_cover_every_key_of_a_job_file():
    def get_keys(*spec_types):
        keys = {field.encode_name for spec in spec_types for field in structs.fields(spec)}
        return keys - {"settings", "base_directory", "origin"} | SETTING_DEFINITIONS.keys()

    assert SettingKeywords.__optional_keys__ == SETTING_DEFINITIONS.keys()
    assert CommonKeywords.__optional_keys__ == get_keys(JobSpec)
    keywords = {name.removesuffix("_") for name in JobKeywords.__optional_keys__}
    assert keywords == get_keys(*SPEC_TYPES_BY_KIND.values())
    assert set(get_args(KindName.__value__)) == SPEC_TYPES_BY_KIND.keys()


@pytest.mark.parametrize(
    ("values", "expected_values"),
    [
        (range(8, 11), ["8", "9", "10"]),
        ((0.1, 1e-05, 2.0, True, Decimal("0.10")), ["0.1", "1e-05", "2.0", "true", "0.10"]),
        ({10, 9, 100}, ["9", "10", "100"]),
        ({"b": 1, "a": 2}.keys(), ["b", "a"]),
        (iter([Path("a b"), b"\xff"]), ["a b", "\udcff"]),
        (Path("a,b"), ["a,b"]),
        ("1..4", "1..4"),
    ],
)
def test_python_values_become_parameter_text(values, expected_values):
    spec = build_spec("sweep", {"params": {"x": values}, "command": "true"})
    assert spec.params == {"x": expected_values}


def test_python_values_become_keys_and_settings():
    keywords = {
        "command": (Path("run"), 1, 0.5, Path("in.dat")),
        "from_": Path("list"),
        "nodes": (f"n{number}" for number in (1, 2)),
        "time_limit": timedelta(hours=1, milliseconds=500),
        "retry_delay": timedelta(),
        "at": datetime(2030, 1, 2, 3, 4),
        "due": timedelta(minutes=100),
        "gpus": None,
    }
    spec = build_spec("each", keywords)
    assert spec.command == ("./run", "1", "0.5", "in.dat")
    assert (spec.file_list_path, spec.nodes) == ("list", ("n1", "n2"))
    assert spec.settings == {"time_limit": 3600.5, "retry_delay": 0}
    assert parse_clock_time(spec.at, 0) == keywords["at"].timestamp()
    assert parse_clock_time(spec.due, 0) == 6000
    assert build_spec("task", {"command": Path("my script")}).command == ("./my script",)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"kind": "swep"}, 'Did you mean "sweep"'),
        ({"tim_limit": 3}, 'Did you mean "time_limit"'),
        ({"params": {"a": [1]}}, 'needs kind="sweep", and kind is "task"'),
        ({"command": None}, "needs a command"),
        ({"command": print}, "command must be text.* not builtin_function"),
        ({"gpus": 1.5, "retries": -1}, "gpus must be an integer.*\nretries must be"),
        ({"time_limit": timedelta(seconds=-1)}, "time_limit must be"),
        ({"kind": "sweep", "params": {"a": [1, None]}}, r"params.a\[2\] must be .* NoneType"),
        ({"kind": "sweep", "params": {"a": [[1]]}}, "parameter a: value 1 must be"),
        ({"kind": "sweep", "params": {"a": range(0)}}, "parameter a: it has no values"),
        ({"kind": "sweep", "params": {"a": itertools.count()}}, "params.a has over 100 values"),
    ],
)
def test_invalid_argument_is_named(keywords, message, monkeypatch):
    monkeypatch.setattr(arguments, "MAX_JOB_SUBJOBS", 100)
    table = {"kind": "task", "command": "true"} | keywords
    with pytest.raises(gridtui.GridtuiError, match=message):
        build_spec(table.pop("kind"), table)


def list_modules_after(python, statement):
    script = f"import sys; {statement}; print(*sys.modules)"
    directory = Path(gridtui.__file__).parents[1]
    return set(subprocess.check_output([python, "-Bc", script], cwd=directory, text=True).split())


def test_import_loads_the_api_only_on_first_use_and_no_front_end():
    modules = list_modules_after(find_python36(), "import gridtui")
    assert {name for name in modules if "gridtui" in name} == {"gridtui", "gridtui.version"}
    modules = list_modules_after(sys.executable, "from gridtui import *")
    assert "gridtui.api.job" in modules
    assert modules.isdisjoint({"textual", "paramiko", "click", "asyncio"})

"""The values of the settings and node keys for CPUs, memory, GPUs and named resources."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.config.schema import ConfigFile
from gridtui.config.settings import SETTING_DEFINITIONS
from gridtui.runner.shared.sizes import MAX_MEMORY_BYTES, format_memory_size, parse_memory_size
from gridtui.specs.array import ArraySpec
from tests.support.core_simulator import CoreSimulator, build_config


def parse_setting(name, value):
    return SETTING_DEFINITIONS[name].value_type.parse(value)


@pytest.mark.parametrize("text", ["1.5G", "1.5GiB", "1.5 gb", " 1536M ", "1536Mi", "1572864k"])
def test_memory_units_are_binary(text):
    assert parse_memory_size(parse_setting("memory", text)) == 3 * 2**29


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.integers(2**20, MAX_MEMORY_BYTES))
def test_formatted_size_parses_to_nearly_the_same_size(size_bytes):
    assert parse_memory_size(format_memory_size(size_bytes)) == pytest.approx(size_bytes, rel=0.05)


def test_resources_are_split_and_normalized():
    value = ["db, licence = 2", "tape=1", "db"]
    assert parse_setting("resources", value) == ("db", "licence=2", "tape")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("memory", 4, "write 4G or 4M for each subjob, or --batch-memory 4"),
        ("memory", "1,5G", "must be a size with a unit"),
        ("memory", "-1G", "must be a size with a unit"),
        ("memory", "0G", "must be from 1M to 1P"),
        ("memory", "9" * 400 + "G", "must be a size with a unit"),
        ("cpus", 0, "from 1 to"),
        ("gpus", 0.5, "must be an integer"),
        ("resources", "licence=0", "a count of 1 or more"),
        ("resources", ["a=1", "a=2"], "two different counts for a"),
        ("retry_growth", "nan", "from 1 to 100"),
        ("retry_growth", 0.5, "from 1 to 100"),
    ],
)
def test_invalid_request_names_its_cause(name, value, message):
    with pytest.raises(ValueError, match=message):
        parse_setting(name, value)


@pytest.mark.parametrize("value", [1.5, "1.5", "1536M"])
def test_batch_memory_with_no_unit_is_in_gigabytes(value):
    spec = ArraySpec(command=("work",), count=1, scheduler="slurm", batch_memory=value)
    (step,) = CoreSimulator({"a": 1}).build_plan(spec).steps
    assert (step.batch_options.memory_megabytes, step.memory_bytes) == (1536, 0)


@pytest.mark.parametrize(
    ("value", "expected_ids"), [(0, ()), (2, ("0", "1")), ([3, "GPU-1"], ("3", "GPU-1"))]
)
def test_node_gpus_are_a_count_or_a_list(value, expected_ids):
    config = build_config({"nodes": {"a": {"gpus": value}}})
    assert config.get_node_config("a").gpu_ids == expected_ids


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("memory = 64", "nodes.a.memory must be a size with a unit"),
        ('gpus = [0, "0"]', "nodes.a.gpus lists a device twice"),
        ('gpus = ["0,1"]', "one device's index or UUID"),
    ],
)
def test_invalid_node_size_is_reported_at_its_line(line, message):
    (diagnostic,) = ConfigFile("c.toml", f"[nodes.a]\n{line}\n".encode()).diagnostics
    assert diagnostic.line == 2
    assert message in diagnostic.message

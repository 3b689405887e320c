"""Fixtures that run a real runner, once on the current Python and once on Python 3.6."""

import sys

import pytest

from tests.support.bytecode_cache import fill_bytecode_cache
from tests.support.python36 import find_python36
from tests.support.runner_harness import RunnerHarness


@pytest.fixture(params=["current", "3.6"])
def node(request, tmp_path):
    """Provide a harness whose runner has not been started."""
    python = find_python36() if request.param == "3.6" else sys.executable
    harness = RunnerHarness(tmp_path, python)
    fill_bytecode_cache(harness.base_directory, python)
    yield harness
    harness.close()


@pytest.fixture
def runner(node):
    """Provide a harness that is connected to its runner."""
    node.connect_runner()
    return node

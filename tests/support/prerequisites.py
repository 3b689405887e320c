"""Skipping of tests whose prerequisites are missing."""

import os

import pytest


def require_prerequisite(value, description):
    """Return `value` if it is true. Otherwise skip the test, or fail it if $CI is set."""
    if not value:
        if os.environ.get("CI"):
            pytest.fail(f"{description} is required but missing")
        pytest.skip(f"needs {description}")
    return value

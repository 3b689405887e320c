"""The valid and invalid placements of cases.json."""

import json
from pathlib import Path

import pytest

from gridtui.formats.placement import parse_placement

CASES = json.loads(Path(__file__).with_name("cases.json").read_bytes())["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_has_expected_validity_and_errors(case):
    placement = parse_placement(case["text"].encode(case.get("encoding", "utf-8")))
    errors = [item for item in placement.diagnostics if item.severity == "error"]

    assert (not errors) == case["valid"]
    assert (placement.error_exit_code is None) == case["valid"] == bool(placement.entries)
    if "error_lines" in case:
        assert sorted({error.line for error in errors}) == case["error_lines"]
    if "message_mentions" in case:
        assert any(case["message_mentions"].lower() in error.message.lower() for error in errors)

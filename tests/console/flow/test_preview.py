"""Formatting of a flow's diagnostics."""

import pytest

from gridtui.console.screens.flow.preview import FlowPreview


@pytest.mark.parametrize("width", [-3, 0, 1, 2, 5, 80])
def test_each_diagnostic_is_listed_once_at_any_width(width):
    preview = FlowPreview("売上>>4{ \nsa")
    prefixes = [line[0][0] for line in preview.format_diagnostics(width) if line]
    assert sum(prefix.startswith(("✘", "▲")) for prefix in prefixes) == len(preview.diagnostics) > 0

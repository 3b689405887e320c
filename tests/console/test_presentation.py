"""Progress bars, state glyphs, default keys and theme files, tested without a screen."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gridtui.console import themes
from gridtui.console.actions import ACTIONS
from gridtui.console.text import formatting
from gridtui.core.states import SubjobState
from gridtui.errors import GridtuiError


@settings(derandomize=True)
@given(st.dictionaries(st.sampled_from(SubjobState), st.integers(1, 10**6)), st.integers(8, 30))
def test_progress_bar_keeps_width_and_shows_any_failure(counts, width):
    line = formatting.format_progress(counts, width)
    assert formatting.measure_width(line) == width + 5
    assert SubjobState.FAILED not in counts or any(
        text and style_name == "error" for text, style_name in line
    )


def test_every_state_has_unique_glyph():
    assert len({formatting.STATE_MARKERS[state][0] for state in SubjobState}) == len(SubjobState)


def test_no_default_screen_key_is_dropped_by_tmux_or_putty():
    actions = [spec for name, spec in ACTIONS.items() if not name.startswith(("editor.", "flow."))]
    keys = {key for action in actions for key in action.keys.split(",") if "+" in key}
    assert keys <= {f"ctrl+{letter}" for letter in "acdefgklnoprstuvwxy"}


@pytest.mark.parametrize(
    ("data", "expected_error"),
    [
        (b'eror = "#fff"', ':1: unknown key "eror". Did you mean "error"'),
        (b"\nerror = 3", ":2: error must be a colour"),
        (b"version = 2", "version must be the number 1"),
        (b"error = #fff", "not valid TOML"),
    ],
)
def test_invalid_theme_is_rejected_with_line_number(tmp_path, data, expected_error):
    (tmp_path / "t.toml").write_bytes(data)
    with pytest.raises(GridtuiError, match=expected_error):
        themes.read_theme(tmp_path / "t.toml")

"""The validation of the themes, actions and keys that `[console]` names."""

from gridtui.config.schema import ConfigFile
from gridtui.console.actions import ACTIONS
from gridtui.console.preference_validation import check_preferences, find_keymap_errors


def test_every_default_binding_is_valid():
    assert list(find_keymap_errors({name: action.keys for name, action in ACTIONS.items()})) == []


def test_custom_theme_must_be_a_valid_file(tmp_path, monkeypatch):
    monkeypatch.setenv("GRIDTUI_CONFIG", str(tmp_path / "config.toml"))
    file = ConfigFile(str(tmp_path / "draft/config.toml"), b'[console]\ntheme = "custom"\n')
    (tmp_path / "themes").mkdir()
    (tmp_path / "themes/custom.toml").write_text('primary = "#123456"\n')
    assert check_preferences(file) == []
    (tmp_path / "themes/custom.toml").write_text('primary = "bluish"\n')
    (diagnostic,) = check_preferences(file)
    assert "custom.toml:1: primary must be a colour" in diagnostic.message

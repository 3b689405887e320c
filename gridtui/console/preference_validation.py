"""Validates the names in `[console]` that only the console knows: themes, actions and keys."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from textual.keys import KEY_NAME_REPLACEMENTS, Keys, key_to_character

from gridtui.config.schema import ConfigFile
from gridtui.console import themes
from gridtui.console.actions import ACTIONS
from gridtui.errors import GridtuiError
from gridtui.formats.diagnostics import Diagnostic
from gridtui.formats.text import format_suggestion
from gridtui.formats.toml import TomlDocument
from gridtui.state_directory import StateDirectory

_MODIFIER_NAMES = frozenset({"ctrl", "shift", "alt", "meta", "super", "hyper"})
_KEY_NAMES = frozenset({*(key.value for key in Keys), *KEY_NAME_REPLACEMENTS.values()})


def check_preferences(file: ConfigFile) -> list[Diagnostic]:
    """Return warnings for the values in the `[console]` table of `file` that cannot be applied."""
    document = TomlDocument(file.data)
    if "theme" in file.console and (message := _find_theme_error(file.console["theme"], file.path)):
        document.report_warning(("console", "theme"), "bad-theme", message)
    for action_id, message in find_keymap_errors(file.console.get("keys", {})):
        document.report_warning(("console", "keys", action_id), "bad-binding", message)
    return document.diagnostics


def find_keymap_errors(keymap: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the action id and a message for each unknown action or key in `keymap`."""
    for action_id, keys in keymap.items():
        if action_id not in ACTIONS:
            suggestion = format_suggestion(action_id, ACTIONS)
            yield action_id, f'[console.keys] names no action "{action_id}".{suggestion}'
        for key in map(str.strip, keys.split(",")):
            if key and not _is_valid_key(key):
                examples = '"x", "X", "ctrl+x", "f5" or "pagedown"'
                yield action_id, f'[console.keys] names no key "{key}". Write it like {examples}.'


def _is_valid_key(key: str) -> bool:
    *modifiers, name = key.split("+")
    is_known_name = name in _KEY_NAMES or key_to_character(name) is not None
    return len(key) == 1 or (is_known_name and _MODIFIER_NAMES.issuperset(modifiers))


def _find_theme_error(name: str, config_path: str) -> str | None:
    """Return why the theme `name` is unusable. It may also be beside the file at `config_path`."""
    paths = themes.find_themes(StateDirectory.from_environ().user_config_path.parent / "themes")
    paths = themes.find_themes(Path(config_path).parent / "themes") | paths
    if name not in paths:
        return f'There is no theme "{name}".{format_suggestion(name, paths)}'
    try:
        themes.read_theme(paths[name])
    except GridtuiError as error:
        return str(error)
    return None

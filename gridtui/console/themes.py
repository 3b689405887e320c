"""Reads colour themes from TOML files, and maps style names to Rich styles."""

from pathlib import Path

from rich.color import Color as RichColor
from rich.style import Style
from rich.terminal_theme import TerminalTheme
from textual.color import Color, ColorParseError
from textual.theme import BUILTIN_THEMES, Theme

from gridtui.errors import InvalidInputError
from gridtui.formats import toml
from gridtui.formats.text import format_suggestion

BUNDLED_THEME_DIRECTORY = Path(__file__).parent.parent / "themes"
ANSI_THEME_NAME = "16-colour"
_FORMAT_VERSION = 1
_BASE_COLOURS = ("background", "surface", "panel", "foreground")
_SEMANTIC_COLOURS = ("primary", "secondary", "accent", "success", "warning", "error")
_CUSTOM_COLOURS = ("muted", "frame", "cursor")
"""The colours that Textual's Theme lacks, which are stored as the variables grid-NAME."""
_COLOUR_NAMES = _BASE_COLOURS + _SEMANTIC_COLOURS + _CUSTOM_COLOURS


def find_themes(user_directory: Path) -> dict[str, Path]:
    """Return the theme files by name. A user's theme replaces a bundled one of the same name."""
    return {
        path.stem: path
        for directory in (BUNDLED_THEME_DIRECTORY, user_directory)
        for path in sorted(directory.glob("*.toml"))
    }


def read_theme(path: Path) -> Theme:
    """Read a theme file, taking omitted colours from the bundled dark or light theme.

    Raises:
        InvalidInputError: The file is unreadable or invalid.
    """
    overrides = _read_theme_table(path)
    is_dark = overrides.get("dark", True) is True
    base_name = "dark" if is_dark else "light"
    table = _read_theme_table(BUNDLED_THEME_DIRECTORY / f"{base_name}.toml") | overrides
    colours = {name: str(table[name]) for name in _COLOUR_NAMES}
    is_ansi = colours["background"].startswith("ansi_")
    variables = {f"grid-{name}": colours.pop(name) for name in _CUSTOM_COLOURS}
    if is_ansi:
        variables |= BUILTIN_THEMES[f"ansi-{base_name}"].variables
    variables |= {
        "footer-background": colours["panel"],
        "footer-key-foreground": colours["primary"],
        "border": colours["primary"],
        "border-blurred": variables["grid-frame"],
    }
    return Theme(
        path.stem, dark=is_dark, ansi=is_ansi, variables=variables, luminosity_spread=0.15,
        text_alpha=1, **colours,
    )  # fmt: skip


def _read_theme_table(path: Path) -> dict[str, object]:
    """Return the theme file's table, or raise InvalidInputError for its first error."""
    try:
        with path.open("rb") as file:
            document = toml.TomlDocument(file.read(toml.MAX_TOML_BYTES + 1))
    except OSError as error:
        raise InvalidInputError(f"The theme {path} cannot be read: {error.strerror}.") from None
    for key, value in document.table.items():
        if message := _find_entry_error(key, value):
            document.report_error((key,), "bad-theme", message)
    if document.diagnostics:
        diagnostic = document.diagnostics[0]
        raise InvalidInputError(f"{path}:{diagnostic.line or 1}: {diagnostic.message}")
    return document.table


def _find_entry_error(key: str, value: object) -> str | None:
    """Return the error message for one entry of a theme file, or None if the entry is valid."""
    if key == "version":
        message = f"version must be the number {_FORMAT_VERSION}, the only supported version"
        return None if value == _FORMAT_VERSION else message
    if key == "dark":
        return None if isinstance(value, bool) else "dark must be true or false"
    if key not in _COLOUR_NAMES:
        return f'unknown key "{key}".{format_suggestion(key, _COLOUR_NAMES)}'
    try:
        if (key, value) != ("cursor", "reverse"):
            Color.parse(str(value))
    except ColorParseError, ValueError:
        return f'{key} must be a colour, such as "#7aa5ff" or "ansi_blue"'
    return None


def build_terminal_theme(theme: Theme) -> TerminalTheme:
    """Return the palette that maps the ANSI colours in a job's output to the colours of `theme`."""
    names = ("error", "success", "warning", "primary", "accent", "secondary", "foreground")
    background, *palette = (
        Color.parse(getattr(theme, name)).rgb for name in ("background", *names)
    )
    muted = Color.parse(theme.variables["grid-muted"]).rgb
    return TerminalTheme(background, palette[-1], [muted, *palette])


class StyleTable(dict[str | Style, Style]):
    """Maps space-separated style names, such as "error bold", to Rich styles in one theme."""

    def __init__(self, theme: Theme) -> None:
        def get_colour(name: str) -> Color:
            return Color.parse(theme.variables.get(f"grid-{name}") or getattr(theme, name))

        def build_foreground(name: str) -> Style:
            return Style(color=get_colour(name).rich_color)

        def build_background(name: str) -> Style:
            return Style(bgcolor=get_colour(name).rich_color)

        def blend_with_background(name: str, fraction: float) -> RichColor:
            return get_colour("background").blend(get_colour(name), fraction).rich_color

        def build_tints(name: str) -> dict[str, Style]:
            text = Style(color=get_colour(name).blend(get_colour("foreground"), 0.3).rich_color)
            styles = {
                f"{name}-wash": Style(bgcolor=blend_with_background(name, 0.16)),
                f"{name}-shade": Style(color=blend_with_background(name, 0.6)),
            }
            for shade, fraction in ("tint", 0.22), ("deep-tint", 0.32), ("fill", 1):
                colour = blend_with_background(name, fraction)
                label = build_foreground("background") if shade == "fill" else text
                styles[f"{name}-{shade}"] = label + Style(bgcolor=colour)
                styles[f"{name}-{shade}-edge"] = Style(color=colour)
            return styles

        reverse_video = build_foreground("foreground") + Style(reverse=True)
        is_cursor_reversed = theme.variables["grid-cursor"] == "reverse"
        cursor = reverse_video if is_cursor_reversed else build_background("cursor")
        self._base_style = build_foreground("foreground") + build_background("background")
        self._named_styles = {
            **{name: build_foreground(name) for name in (*_SEMANTIC_COLOURS, "muted", "frame")},
            **{name: Style.parse(name) for name in ("bold", "italic", "underline", "reverse")},
            "bar": build_background("panel"),
            "cursor": cursor,
        }
        self.has_tints = not theme.ansi
        """Whether each semantic colour also has the styles of `build_tints`, as "error-tint"."""
        # The terminal's own 16 colours cannot be blended, so text attributes replace the blends.
        if theme.ansi:
            self._named_styles |= {
                "faint": Style(dim=True),
                "unfocused-cursor": Style(bold=True),
                "current": Style(),
                "match": Style(bold=True, underline=True),
                "selection": reverse_video + Style(underline=True),
                "caret": reverse_video,
            }
        else:
            self._named_styles |= {
                "faint": Style(color=blend_with_background("muted", 0.75)),
                "unfocused-cursor": build_background("panel"),
                "current": Style(bgcolor=blend_with_background("foreground", 0.07)),
                "match": Style(bgcolor=blend_with_background("warning", 0.3)),
                "selection": cursor,
                "caret": build_foreground("background") + build_background("foreground"),
                "caret-edge": build_foreground("foreground"),
                "gridline": Style(color=blend_with_background("frame", 0.5)),
            }
            for name in (*_SEMANTIC_COLOURS, "muted"):
                self._named_styles |= build_tints(name)

    def __missing__(self, key: str | Style) -> Style:
        if isinstance(key, Style):
            # Not cached, as a job's output can contain any number of colours.
            return self._base_style + key
        self[key] = Style.chain(self._base_style, *(self._named_styles[n] for n in key.split()))
        return self[key]

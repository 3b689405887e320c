"""Checks that only textual_compat uses private names of Textual, and that they still exist."""

import ast
import importlib
import pkgutil
from pathlib import Path

import pytest
from textual._xterm_parser import XTermParser
from textual.app import App
from textual.dom import DOMNode
from textual.screen import Screen

import gridtui.console
from gridtui.console.textual_compat.screen import UPDATE_INTERVAL_SECONDS
from tests.support.console_driver import run_console

COMPAT_PACKAGE = "gridtui.console.textual_compat"
EXPECTED_OVERRIDES = {
    "CompatApp._display",
    "CompatApp._fatal_error",
    "CompatScreen._compositor_refresh",
    "TerminalDriver._request_terminal_sync_mode_support",
    "_LegacyKeyParser._parse_extended_key",
}
MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(gridtui.console.__path__, "gridtui.console.")
]


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def parse_module(module):
    return ast.parse(Path(module.__file__).read_text())


def list_private_overrides(module):
    """Yield Class.method for each method in `module` that overrides a private one of Textual's."""
    for node in parse_module(module).body:
        if isinstance(node, ast.ClassDef):
            bases = getattr(module, node.name).__mro__
            textual_bases = [base for base in bases if base.__module__.startswith("textual")]
            for member in node.body:
                name = getattr(member, "name", "")
                if is_private(name) and any(name in vars(base) for base in textual_bases):
                    yield f"{node.name}.{name}"


def test_private_overrides_exist_in_textual_and_only_in_compat_package():
    overrides = {name: module for module in MODULES for name in list_private_overrides(module)}
    assert overrides.keys() == EXPECTED_OVERRIDES
    assert all(module.__name__.startswith(COMPAT_PACKAGE) for module in overrides.values())


@pytest.mark.parametrize(
    ("textual_class", "name"),
    [
        (App, "_next_callbacks"),
        (App, "_flush_next_callbacks"),
        (App, "_registry"),
        (App, "_driver"),
        (Screen, "_repaint_required"),
        (Screen, "_dirty_widgets"),
        (XTermParser, "_timeout_time"),
    ],
)
async def test_private_attribute_exists_in_textual(textual_class, name):
    assert hasattr(textual_class(), name)


async def test_screen_update_timer_uses_short_interval(fake_engine):
    async with run_console(fake_engine) as pilot:
        assert pilot.app.screen._update_timer._interval == UPDATE_INTERVAL_SECONDS


def list_private_uses(module, private_names):
    """Yield the private modules of Textual, and the `private_names`, that `module` uses."""
    for statement in parse_module(module).body:
        is_class = isinstance(statement, ast.ClassDef)
        is_textual_class = is_class and issubclass(getattr(module, statement.name), DOMNode)
        for node in ast.walk(statement):
            match node:
                case ast.ImportFrom(module=str(source)) if source.startswith("textual._"):
                    yield source
                case ast.Attribute(value=ast.Name(id="self")) if not is_textual_class:
                    pass
                case ast.Attribute(attr=name) if name in private_names:
                    yield name


def test_other_packages_use_no_private_module_or_attribute_of_textual():
    # App and Screen between them have the attributes of DOMNode and Widget too.
    private_names = set(filter(is_private, dir(App()) + dir(Screen())))
    uses = [
        (module.__name__, name)
        for module in MODULES
        if not module.__name__.startswith(COMPAT_PACKAGE)
        for name in list_private_uses(module, private_names)
    ]
    assert uses == []

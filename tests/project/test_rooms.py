"""The rules of the rooms that import-linter cannot state. pyproject.toml has the others."""

import ast
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


ROOMS = [
    module_name(path)
    for package in ("runtime", "backends")
    for path in sorted((ROOT / "monarch" / package).glob("*/**/__init__.py"))
]


def trespasses(importer, source):
    """The names that `source` takes from a room that it is outside, other than by its exports."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for wanted in (prefix + alias.name for alias in node.names):
                around = [room for room in ROOMS if wanted.startswith(f"{room}.")]
                room = max(around, key=len, default=None)
                if room is None or wanted in ROOMS or f"{importer}.".startswith(f"{room}."):
                    continue
                exports = getattr(importlib.import_module(room), "__all__", ())
                if wanted.removeprefix(f"{room}.") not in exports:
                    yield f"{importer} imports {wanted}"


def test_rooms_are_used_through_their_exports():
    files = sorted((ROOT / "monarch").rglob("*.py"))
    assert [it for file in files for it in trespasses(module_name(file), file.read_text())] == []


@pytest.mark.parametrize(
    "source",
    [
        "from monarch.runtime.transport.mailbox import Mailbox",
        "from monarch.runtime.transport import peering",
        "import monarch.runtime.transport.link",
    ],
)
def test_an_import_past_the_exports_is_noticed(source):
    assert list(trespasses("monarch.actor", source))
    assert not list(trespasses("monarch.runtime.transport.reader", source))


@pytest.mark.parametrize("room", ROOMS)
def test_a_room_names_its_threads_and_its_rule_for_the_lock(room):
    description = importlib.import_module(room).__doc__
    assert "\nThreads: " in description and "\nLock: " in description

"""Writes docs/api.md from the code. Run it after a change to anything public."""

import dataclasses
import importlib
import inspect
import itertools
import re
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from types import NoneType

from monarch.common.remote import Remote

from monarch._aliases import ALIASES, MIRRORS, names_in
from monarch.actor import EndpointProperty
from monarch.shape.mesh import _ShadowableProperty

DOCS = Path(__file__).parent.parent / "docs"
PAGE = DOCS / "api.md"

# Each public module, and the pages of the manual that explain its names.
MODULES = {
    "monarch.actor": "actors failures clusters observing breakpoints simulation telemetry",
    "monarch.config": "configuration",
    "monarch.sim": "simulation search fault-plans",
    "monarch.sim.strategies": "search",
    "monarch.rdma": "rdma",
    "monarch.spmd": "spmd",
    "monarch.job": "jobs kubernetes telemetry",
    "monarch.job.kubernetes": "kubernetes",
    "monarch.job.spmd": "spmd",
    "monarch.telemetry": "telemetry",
    "monarch.debugger": "breakpoints",
    "monarch.gradient": "gradients",
    "monarch.estimate": "estimates",
    "monarch.simulator": "estimates",
    "monarch": "tensors training actors",
    "monarch.opaque_object": "training",
    "monarch.opaque_module": "training",
    "monarch.parallel": "training",
    "monarch.memory": "training",
    "monarch.profiler": "training",
    "monarch.timer": "gradients",
    "monarch.random": "training tensors",
    "monarch.builtins": "training",
    "monarch.builtins.random": "training",
}
# These load torch or Hypothesis, so `__all__` leaves them out.
LAZY = {"monarch": names_in("monarch"), "monarch.sim": ["SimulationMachine", "settings"]}
# These cannot have a docstring.
NOTES = {
    "DEFAULT_JOB_PATH": "The file in which `state()` remembers a job, unless it is told another.",
    "DEVICES": "The built-in `Device` of each name.",
    "function_resolvers": "The forms in which `remote` takes a function.",
}

HEAD = """\
# API reference

<!-- Written by `python tests/api_page.py`, from the code's exports and docstrings. -->

Every public name, with a link to the part of the manual that explains it. A class that is shown
without arguments is one that you are given, catch or subclass; a record is shown with its fields.

**Private** is whatever the manual does not document, and it may change in any release. That takes
in `monarch.runtime`, `monarch.backends`, `monarch.faults`, and each name that begins with an
underscore, apart from the [other import paths](#other-import-paths).
"""


def render():
    listed = {}  # by the id of each value, the name under which it is described
    for path, name, value in exports():
        if (
            id(value) not in listed
            or name == getattr(value, "__name__", "") != listed[id(value)][1]
        ):
            listed[id(value)] = path, name
    lines = [HEAD]
    for path, its_exports in itertools.groupby(exports(), lambda export: export[0]):
        purpose = summary(importlib.import_module(path)).partition(" See docs/")[0]
        lines += [f"## `{path}`", "", purpose, ""]
        for _, name, value in its_exports:
            if listed[id(value)] == (path, name):
                lines += entry(name, value, MODULES[path].split(), listed)
            else:
                lines.append(f"- `{name}` is `{'.'.join(listed[id(value)])}`.")
        lines.append("")
    lines += ["## Other import paths", "", "| Path | Names |", "|---|---|"]
    for path in sorted((ALIASES.keys() | MIRRORS.keys()) - MODULES.keys()):
        names = [f"`{name}`" for name in " ".join(ALIASES.get(path, {}).values()).split()]
        names += [f"the names of `{module}`" for module in MIRRORS.get(path, ())]
        lines.append(f"| `{path}` | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def exports():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted({*module.__all__, *LAZY.get(path, [])}):
            if not inspect.ismodule(value := getattr(module, name)):
                yield path, name, value


def entry(name, value, pages, listed):
    is_class = inspect.isclass(value)
    is_record = dataclasses.is_dataclass(value) or hasattr(value, "_fields")
    line = f"- [`{name}`]({explanation(name, pages)})"
    if callable(value) and (not is_class or is_record or is_called_in_manual(name)):
        line += f"`{parameters(value)}`"
    yield f"{line} {NOTES.get(name) or summary(value)}".rstrip()
    if is_class and (found := members(value, listed)):
        yield f"  - {', '.join(found)}"


def summary(value):
    """The first paragraph of its own docstring."""
    text = value.__doc__ or ""
    if isinstance(value, Remote) and "__wrapped__" not in vars(value):
        return f"`{value._name}`, on the workers."
    return " ".join(text.partition("\n\n")[0].split())


def parameters(function, skip=0):
    """Without annotations, whose text varies with the versions of Python and torch."""
    listed = list(inspect.signature(function).parameters.values())[skip:]
    bare = [it.replace(annotation=it.empty, default=shown(it.default)) for it in listed]
    return str(inspect.Signature([it for it in bare if not it.name.startswith("_")]))


def shown(default):
    is_plain = type(default) in (bool, int, float, str, tuple, NoneType)
    if default is inspect.Parameter.empty or (is_plain and "<" not in repr(default)):
        return default
    return _Elided()


class _Elided:
    def __repr__(self):
        return "..."


def members(cls, listed):
    if issubclass(cls, Enum):
        return [f"`.{name}`" for name in cls.__members__]
    ours = [base for base in cls.__mro__ if base.__module__.startswith("monarch")]
    parent = next((base for base in ours[1:] if id(base) in listed), None)
    others = [
        base for base in cls.__mro__ if base not in ours or base in inspect.getmro(parent or object)
    ]
    found = {name: it for base in reversed(ours) for name, it in vars(base).items()}
    own = []
    for name, member in sorted(found.items()):
        if name.startswith("_") or any(name in vars(base) for base in others):
            continue
        if isinstance(member, property | cached_property | EndpointProperty | _ShadowableProperty):
            own.append(f"`.{name}`")
        elif inspect.isfunction(member):
            own.append(f"`.{name}{parameters(member, skip=1)}`")
        elif isinstance(member, staticmethod | classmethod):
            own.append(f"`.{name}{parameters(getattr(cls, name))}`")
    return own if parent is None else [f"Extends `{'.'.join(listed[id(parent)])}`", *own]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@cache
def sections(page):
    parts = re.split(r"^#+ (.*)", prose(DOCS / f"{page}.md"), flags=re.MULTILINE)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def explanation(name, pages):
    """A section named for it, or else one that has a line about it, or else a mention."""
    quoted = rf"`[^`\s]*\b{name}\b"
    places = [(page, *section) for page in pages for section in sections(page)]
    current = [place for place in places if not place[1].endswith("import paths")]
    searches = [
        (rf"\A{name}\n", current),
        (rf"^[|*\- ]*`@?(monarch[\w.]*\.)?{name}\b", current),
        (quoted, current),
        (quoted, places),
    ]
    for pattern, among in searches:
        for page, heading, text in among:
            if re.search(pattern, f"{heading}\n{text}", re.MULTILINE):
                return f"{page}.md#{anchor(heading)}"
    return f"{pages[0]}.md"


def is_called_in_manual(name):
    return any(re.search(rf"\b{name}\(", it.read_text()) for it in DOCS.glob("*.md") if it != PAGE)


if __name__ == "__main__":
    PAGE.write_text(render())

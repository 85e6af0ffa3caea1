"""Describes Monarch's public surface as plain data: a dict of facts for each name.

To record a release, run `python tests/release/surface.py tests/fixtures/surface_COMMIT.json`.
A record is never edited. It holds only what is promised, whereas the description that it is
compared with holds all that can be found, so that a member may move to another base class.
"""

import dataclasses
import importlib
import inspect
import json
import operator
import os
import pickle
import pkgutil
import re
import subprocess
import sys
import tempfile
import tomllib
from enum import Enum
from pathlib import Path
from types import NoneType

import click

import monarch
from monarch.actor import EndpointProperty

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

PROTOCOLS = {
    *("__call__", "__await__", "__len__", "__contains__", "__getitem__", "__iter__", "__next__"),
    *("__aiter__", "__anext__", "__enter__", "__exit__", "__aenter__", "__aexit__"),
}
# The manual shows these as tuples, so one more field would break code that unpacks them.
UNPACKED = {
    "monarch.actor.ProcEvent",
    "monarch.debugger.ParkedRank",
    "monarch.random.State",
    "<Simulation.fired[]>",
    "<Simulator.step()>",
}
# The manual uses these words, but for other things.
UNDOCUMENTED = {
    "<DeviceMesh.activate()>.value",
    "<DeviceMesh.activate()>.what",
    "monarch.actor.ActorMesh.sleep",
    "monarch.sim.Counterexample.output",
    "monarch.sim.Counterexample.report",
}


def record(live):
    """What this release promises. `live` is from `handed_out.objects()`."""
    import api_page

    from monarch._aliases import ALIASES, SUBMODULES, names_in

    # Each is described under the first of its paths, which should be one with its own name.
    exports = sorted(api_page.exports(), key=lambda it: getattr(it[2], "__name__", it[1]) != it[1])
    paths = [f"{module}:{name}" for module, name, _ in exports]
    paths += [f"{module}:{name}" for module in ALIASES for name in names_in(module)]
    paths += [f"monarch:{name}" for name in SUBMODULES]
    manual = "\n".join(page.read_text() for page in api_page.DOCS.glob("*.md"))
    quoted = re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL)
    promise = Promise(set(re.findall(r"\w+", " ".join(quoted))), api_page.is_called_in_manual)
    return describe(dict.fromkeys(paths), live, promise)


@dataclasses.dataclass
class Promise:
    """Tells what the manual documents from what merely has no underscore."""

    words: set
    is_called: object


def describe(paths, live, promise=None):
    """The surface, with those of `paths` ("module:name") that can be imported."""
    exported = importable(paths)
    facts, described = {}, {}
    for path, value in exported.items():
        module, name = path.split(":")
        entry = facts[dotted(path)] = {"import": path}
        if name in getattr(sys.modules[module], "__all__", ()):
            entry["star"] = True
        same = [dotted(other) for other, it in exported.items() if it is value and other != path]
        if promise and (first := [other for other in same if other in described]):
            entry["is"] = first
            continue
        if not promise:
            entry["is"] = same
        described[dotted(path)] = value
    classes = {name: value for name, value in described.items() if inspect.isclass(value)}
    examples = {type(it): it for it in live.values()}
    for name, value in described.items():
        if inspect.isclass(value):
            facts[name] |= class_facts(name, value, classes, promise) | constructor(value, promise)
            facts |= members(name, value, examples.get(value), promise)
        elif not inspect.ismodule(value):
            facts[name] |= value_facts(value)
            if is_ours(type(value)) and type(value) not in classes.values():
                facts |= members(name, type(value), None, promise)
        if promise and (place := pickled_as(value)):
            facts[name]["pickled_as"] = place
    for label, it in live.items():
        if promise and type(it) in classes.values():
            continue
        name = f"<{label}>"
        facts[name] = class_facts(name, type(it), classes, promise)
        if promise and can_be_pickled(it):
            facts[name]["pickled_as"] = pickled_as(type(it))
        facts |= members(name, type(it), it, promise)
    for key, default in monarch.get_global_config().items():
        facts[f"setting {key}"] = {"default": shown(default)}
    main = pkgutil.resolve_name(PROJECT["scripts"]["monarch"])
    return facts | commands("$ monarch", main) | pytest_plugin()


def dotted(path):
    return path.replace(":", ".")


def look_up(path):
    """What "module:name" stands for, found as `import` and pickle find it."""
    module, name = path.split(":")
    return operator.attrgetter(name)(importlib.import_module(module))


def importable(paths):
    found = {}
    for path in paths:
        try:
            found[path] = look_up(path)
        except (ImportError, AttributeError):
            pass
    return found


def is_ours(cls):
    return cls.__module__.partition(".")[0] == "monarch"


def can_be_pickled(value):
    try:
        pickle.dumps(value)
    except Exception:
        return False
    return True


def pickled_as(value):
    """The path by which a pickle refers to it, if it goes by name."""
    name = getattr(value, "__qualname__", None)
    if name is None and is_ours(type(value)):
        name = value.__reduce__()  # a singleton's is its name
    if not isinstance(name, str):
        return None
    path = f"{value.__module__}:{name}"
    return path if importable([path]).get(path) is value else None


def shown(value):
    """A plain value's text, or "...", which stands for any value."""
    if type(value) is tuple:
        return "..." if "..." in map(shown, value) else repr(value)
    return repr(value) if type(value) in (bool, int, float, str, NoneType) else "..."


class _Text(str):
    __repr__ = str.__str__


def signature(function, skip=0):
    """Without annotations, whose text varies with the versions of Python and torch."""
    bare = []
    for index, it in enumerate(inspect.signature(function).parameters.values()):
        if index < skip and it.kind is not it.VAR_POSITIONAL:
            continue
        if it.default is it.empty:
            bare.append(it.replace(annotation=it.empty))
        elif not it.name.startswith("_"):
            bare.append(it.replace(annotation=it.empty, default=_Text(shown(it.default))))
    return str(inspect.Signature(bare))


def value_facts(value):
    if isinstance(value, dict):
        return {"keys": list(value)}
    return {"signature": signature(value)} if callable(value) else {}


def fields(cls):
    if dataclasses.is_dataclass(cls):
        return [it.name for it in dataclasses.fields(cls) if it.init and not it.kw_only]
    return list(getattr(cls, "_fields", ()))


def constructor(cls, promise):
    if promise and not (fields(cls) or promise.is_called(cls.__name__)):
        return {}
    try:
        return {"signature": signature(cls)}
    except ValueError:  # it has a built-in's constructor
        return {}


def class_facts(name, cls, classes, promise):
    bases = [public for public, it in classes.items() if it in cls.__mro__[1:]]
    # Other bases, such as Generic and the parents of torch's classes, vary with the version.
    known = ("builtins", "collections.abc", "enum", "torch", "hypothesis.stateful")
    bases += [it.__name__ for it in cls.__mro__[1:-1] if it.__module__ in known]
    facts = {
        "bases": bases,
        "fields": fields(cls),
        "length": len(fields(cls)) if name in UNPACKED else None,
        "requires": sorted(getattr(cls, "__abstractmethods__", ())),
    }
    if promise and name.startswith("<"):
        del facts["requires"]  # nobody subclasses these
    return {key: value for key, value in facts.items() if value}


def members(owner, cls, example, promise):
    bases = [base for base in cls.__mro__ if is_ours(base) or not promise]
    found = {name: it for base in reversed(bases) for name, it in vars(base).items()}
    if promise:  # which of torch's members a Tensor overrides is its own business
        theirs = {name for base in cls.__mro__ if base.__module__ == "torch" for name in dir(base)}
        found = {name: it for name, it in found.items() if name not in theirs}
    hooks = getattr(cls, "__abstractmethods__", ())
    facts = {
        name: member_facts(name, it)
        for name, it in found.items()
        if not name.startswith("_") or name in PROTOCOLS or name in hooks
    }
    if not promise:  # a hook that is no longer abstract still counts
        private = {n: it for n, it in found.items() if n not in facts and inspect.isfunction(it)}
        facts |= {name: member_facts(name, it) for name, it in private.items()}
    declared = [name for base in bases if is_ours(base) for name in inspect.get_annotations(base)]
    for name in [*declared, *getattr(example, "__dict__", ())]:
        if not name.startswith("_") and (not promise or name in promise.words):
            facts.setdefault(name, {} if promise else {"settable": True})
    if issubclass(cls, Enum):
        facts |= {name: {"default": shown(it.value)} for name, it in cls.__members__.items()}
    if promise and owner.startswith("<"):
        documented = {*promise.words, *PROTOCOLS, *fields(cls)}
        facts = {name: it for name, it in facts.items() if name in documented}
    named = {f"{owner}.{name}": facts[name] for name in sorted(facts)}
    return {name: it for name, it in named.items() if name not in UNDOCUMENTED}


def member_facts(name, member):
    if name in PROTOCOLS - {"__call__"}:
        return {}  # Python chooses the arguments
    if isinstance(member, EndpointProperty):
        method = next(it for it in vars(member).values() if inspect.isfunction(it))
        return {"endpoint": True, "signature": signature(method, skip=1)}
    if isinstance(member, staticmethod | classmethod) and inspect.isfunction(member.__func__):
        skip = isinstance(member, classmethod)
        return {"static": True, "signature": signature(member.__func__, skip)}
    if inspect.isfunction(member):
        return {"signature": signature(member, skip=1)}
    if isinstance(member, property):
        return {"settable": True} if member.fset else {}
    return {} if shown(member) == "..." else {"default": shown(member)}


def commands(name, command, parent=None):
    context = click.Context(command, parent, **command.context_settings)
    options = [it for it in command.get_params(context) if isinstance(it, click.Option)]
    facts = {name: {"signature": arguments(command)}}
    if required := [max(it.opts, key=len) for it in options if it.required]:
        facts[name]["requires"] = required
    for option in options:
        entry = {"values": 0 if option.is_flag or option.count else option.nargs}
        # Each version of click has its own way to say that there is no default.
        is_given = shown(option.default) != "..." and option.default is not False
        entry["default"] = shown(option.default if is_given else None)
        if option.multiple:
            entry["repeats"] = True
        if isinstance(option.type, click.Choice):
            entry["choices"] = list(option.type.choices)
        facts |= {f"{name} {spelling}": entry for spelling in option.opts + option.secondary_opts}
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            facts |= commands(f"{name} {word}", command.get_command(context, word), context)
    return facts


def arguments(command):
    """As the signature of a function that takes them by position."""
    single, rest = [], []
    for it in command.params:
        if isinstance(it, click.Argument):
            if it.nargs == -1:
                rest = ["*rest"]
            if it.required or it.nargs != -1:
                single.append(it.name if it.required else f"{it.name}=...")
    return f"({', '.join(single + ['/'] * bool(single) + rest)})"


def pytest_plugin():
    """What the plugin adds to pytest's own listings, which no version of pytest hides."""

    def added(flag, pattern):
        plugin = PROJECT["entry-points"]["pytest11"]["monarch"]
        without, within = (
            set(re.findall(pattern, run_pytest(flag, *more), re.MULTILINE))
            for more in ([], ["-p", plugin])
        )
        return sorted(within - without)

    facts = {}
    for option, value in added("--help", r"^  (--[\w-]+)(=?)"):
        facts[f"$ pytest {option}"] = {"values": len(value)}
    for marker, parameters in added("--markers", r"^@pytest\.mark\.(\w+)(\(.*?\))?:"):
        facts[f"pytest.mark.{marker}"] = {"signature": parameters or "()"}
    for fixture in added("--fixtures", r"^([a-z]\w*)(?: \[.*\])? -- "):
        facts[f"fixture {fixture}"] = {}
    return facts


def run_pytest(*flags):
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "pytest", "--color=no", "-c", os.devnull, *flags]
    with tempfile.TemporaryDirectory() as folder:
        command += ["--rootdir", folder]
        return subprocess.check_output(command, cwd=folder, env=env, text=True)


def write(facts, path):
    lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in facts.items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    sys.path[0] = str(ROOT / "tests")
    from release import handed_out

    write(record(handed_out.objects()), sys.argv[1])

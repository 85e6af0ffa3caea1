"""The user's script, which is one module in each proc although only the controller runs it.

Its functions and classes travel by value, each with the globals that it uses. In the receiver they
all share one `Namespace`, which is that proc's `__main__`. A global arrives with a *version*, and
these rules decide whether it is stored:

- A name that the proc does not have yet is taken from whoever sends it.
- A name that it has is replaced only by a later version from a *supplier*: the script's *home*,
  which runs it, or the proc that launched this one. So what a proc did to a global lasts until the
  script gives it a new value, and peers never disturb each other.
- Nothing is ever stored at home.

A function that a proc makes as it runs, such as a lambda that an endpoint returns, means that
proc's globals. Unless it comes from a supplier, it gets a copy of them for itself.

Another `__main__`, such as a script that an actor runs, gets a namespace of its own in the same
way.
"""

import copy
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Final
from weakref import WeakSet

from monarch.runtime.proc import context
from monarch.runtime.proc.pickling.definitions import Definitions
from monarch.runtime.proc.pickling.editions import Editions, Version

MAIN: Final = "__main__"
_TRAVELLING_ATTRIBUTES: Final = ("__file__", "__package__")


class Namespace:
    """One script's globals in one proc. It is pickled as a reference to the receiver's own."""

    def __init__(self, id: str, home: str, names: dict[str, Any], suppliers: tuple[str, ...]):
        """`suppliers` are the procs that may replace a name. At home there are none."""
        self.id = id
        self.home = home
        self.names = names
        self._suppliers = suppliers
        self.editions = Editions()
        self._versions: dict[str, dict[str, Version]] = {}  # by name, then sender
        self._stored: dict[str, int] = {}  # the id() of the value that each name was given

    @property
    def is_home(self) -> bool:
        return not self._suppliers

    def receive(self, name: str, sender: str, version: Version, value: object) -> None:
        if self._is_news(name, sender, version):
            self.names[name], self._stored[name] = value, id(value)
            self._versions.setdefault(name, {})[sender] = version
        elif sender in self._suppliers:
            self._versions[name].setdefault(sender, version)

    def changed_in_place_from(self, name: str, sender: str, version: Version) -> Version | None:
        """The version that this one would replace, if its sender had not assigned the name."""
        last = self._versions.get(name, {}).get(sender)
        is_news = name in self.names and self._is_news(name, sender, version)
        return last if is_news and last and last.binding == version.binding else None

    def keeps(self, name: str, sender: str, version: Version) -> bool:
        """Whether the name holds an object that came earlier, and will go on holding it."""
        is_as_stored = name in self.names and id(self.names[name]) == self._stored.get(name)
        return is_as_stored and not self._is_news(name, sender, version)

    def globals_for(self, maker: str) -> dict[str, Any]:
        """For the functions in one message that this proc made as it ran."""
        is_ours = maker in (*self._suppliers, receiving().proc)
        return self.names if is_ours else {"__name__": f"{MAIN} of {maker}"}

    def describe_module(self, attributes: dict[str, Any]) -> None:
        if not self.is_home:
            self.names.update(attributes)
            # multiprocessing would run `__file__` again in its children, unless the name ends so.
            package = attributes.get("__package__")
            self.names["__spec__"] = ModuleSpec(f"{package}.{MAIN}" if package else MAIN, None)

    def _is_news(self, name: str, sender: str, version: Version) -> bool:
        versions = self._versions.get(name, {})
        if sender not in self._suppliers:
            return not (self.is_home or versions or name in self.names)
        if sender in versions:
            return version.edition > versions[sender].edition
        return all(version.digest != known.digest for known in versions.values())

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {key: self.names[key] for key in _TRAVELLING_ATTRIBUTES if key in self.names}
        return _find_namespace, (self.id, self.home, attributes)


def _find_namespace(id: str, home: str, attributes: dict[str, Any]) -> Namespace:
    namespace = receiving().find(id, home)
    namespace.describe_module(attributes)
    return namespace


class MainModule(ModuleType):
    """What a launched proc has for `__main__`."""

    # Has the controller send a global that no message has brought: only code, or anything.
    ask_controller: Callable[[str, bool], None] = staticmethod(lambda name, only_code: None)

    def __getattr__(self, name: str) -> object:
        if not name.startswith("__"):
            self.ask_controller(name, True)  # such as a class that a checkpoint names
        if name not in vars(self):
            raise AttributeError(f"module {MAIN!r} has no attribute {name!r}")
        return vars(self)[name]


class Scripts:
    """All that one proc holds of code that travels by value."""

    def __init__(self, proc: str, controller: str, launcher: str) -> None:
        self.proc = proc
        self.controller = controller
        self.definitions = Definitions(proc, self._is_named)
        self.bundles: Any = None  # its `Bundles`, once it has any
        self.arrived: WeakSet[object] = WeakSet()  # the functions that were made elsewhere
        self.is_launcher = False
        self.warned_of: set[str] = set()
        self.main_module: MainModule | None = None  # the controller has the real one
        self._launcher = launcher
        self._by_id: dict[str, Namespace] = {}
        self._by_names: dict[int, Namespace] = {}  # by the id() of their globals, which they keep
        if proc != controller:
            self.main_module = MainModule(MAIN)
            self._add(MAIN, controller, vars(self.main_module)).describe_module({})

    def prepare_to_fork(self) -> None:
        """Gives each of the script's classes its id now, or parent and child would differ on it."""
        for value in list(self.main_names().values()):
            if issubclass(type(value), type) and self._is_named(value):
                self.definitions.entry(value)

    def inherited_by(self, proc: str) -> "Scripts":
        """For a child process that joins the job, and already holds the same code."""
        heir = copy.copy(self)
        heir.proc, heir.definitions = proc, self.definitions.inherited_by(proc)
        heir.is_launcher, heir.bundles = False, None
        return heir

    def main_names(self) -> dict[str, Any]:
        return vars(self.main_module or sys.modules[MAIN])

    def _is_named(self, cls: type) -> bool:
        return cls.__module__ == MAIN and self.main_names().get(cls.__qualname__) is cls

    def namespace_of(self, names: dict[str, Any]) -> Namespace:
        """Globals that are not yet known belong to a script that runs here."""
        if namespace := self._by_names.get(id(names)):
            return namespace
        is_main = names is self.main_names()
        return self._add(
            MAIN if is_main else f"{self.proc}/{len(self._by_names)}", self.proc, names
        )

    def find(self, id: str, home: str) -> Namespace:
        if namespace := self._by_id.get(id):
            return namespace
        if id == MAIN:
            return self.namespace_of(self.main_names())
        return self._add(id, home, {"__name__": MAIN})

    def _add(self, script: str, home: str, names: dict[str, Any]) -> Namespace:
        suppliers = () if home == self.proc else (home, self._launcher)
        namespace = Namespace(script, home, names, suppliers)
        self._by_id[script] = self._by_names[id(names)] = namespace
        return namespace


# Of a process that is no proc, such as a DataLoader's worker.
outside_procs: list[Scripts] = []


def receiving() -> Scripts:
    """Those of the proc that is unpickling."""
    if (proc := context.unpickling_var.get()) is not None:
        return proc.serializer.scripts
    instance = context.running()
    return outside_procs[0] if instance is None else instance.proc.serializer.scripts


def share_main_between_procs() -> None:
    """For procs that are threads: makes `__main__` look to each like its own."""
    module = sys.modules[MAIN]

    class PerProc(type(module)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            instance = context.running()
            own = instance and instance.proc.serializer.scripts.main_module
            return super().__getattribute__(name) if own in (None, self) else getattr(own, name)

    if type(module).__name__ != PerProc.__name__:
        module.__class__ = PerProc

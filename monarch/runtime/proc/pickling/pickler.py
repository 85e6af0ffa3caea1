"""The picklers: cloudpickle's, with our own way for the script's code and for tensors.

`Pickler` makes a message. For each global and each definition in it, a `_Fingerprinter` pickles
that value alone into a hash, which gives its version. A fingerprint is shallow: it leaves out the
globals that a function uses, and has only the id of any definition inside it, since those have
versions of their own.
"""

import functools
import hashlib
import io
import itertools
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, Final, NamedTuple

import cloudpickle

from monarch.runtime.proc.pickling import compiled, sharing, wrappers
from monarch.runtime.proc.pickling.definitions import Entry
from monarch.runtime.proc.pickling.script import MAIN, Namespace, Scripts, receiving
from monarch.runtime.proc.pickling.sharing import Place
from monarch.runtime.proc.pickling.source import source_of
from monarch.runtime.proc.pickling.supplied_values import NeedsGate, supplied
from monarch.runtime.proc.pickling.tensors import TorchReducer
from monarch.runtime.proc.pickling.wrappers import Recipe

BufferCallback = Callable[[pickle.PickleBuffer], object] | None

# Reducers by id(), for objects that pickle could not find under their own names.
displaced: dict[int, tuple[Any, ...]] = {}

_IN_BAND_BUFFER_BYTES_MAX: Final = 16 << 10
_FUNCTION_TYPES: Final = wrappers.WRAPPER_TYPES | {FunctionType}
_never_the_same = (b"%d" % number for number in itertools.count())


class Pickled(NamedTuple):
    data: bytes
    buffers: list[pickle.PickleBuffer]  # that travel beside it


def dumps(value: object, scripts: Scripts, to: str = "", in_band: bool = False) -> Pickled:
    """`to` is the proc that it is for, if that is known. With `in_band` it has no buffers."""
    pickler = _MessagePickler(scripts, to, in_band)
    pickled = pickler.pickle(value)
    # Only now is it known which objects are shared, and which tensors overlap.
    places = pickler.places_of_shared_objects()
    if not (pickler.torch.needs_second_pass() or places):
        return pickled
    again = (_PlacingPickler if places else _MessagePickler)(scripts, to, in_band)
    again.torch, again.fingerprints, again.places = pickler.torch, pickler.fingerprints, places
    pickled = again.pickle(value)
    if places:
        return _MessagePickler(scripts, to, in_band).pickle(sharing.WithPlaces(*pickled))
    return pickled


class _Fingerprint(NamedTuple):
    version: bytes
    objects: dict[int, object]  # all that is in the value, by id()


class _Base(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, scripts: Scripts, on_buffer: BufferCallback) -> None:
        super().__init__(file, 5, on_buffer)
        self._scripts = scripts
        self.torch = TorchReducer()

    def reducer_override(self, obj: Any) -> Any:
        if displaced and id(obj) in displaced:
            return displaced[id(obj)]
        kind = type(obj)
        if kind in _FUNCTION_TYPES:
            return self._reduce_function(obj)
        if issubclass(kind, type):
            return self._reduce_class(obj)
        if kind is CodeType:
            return _reduce_code(obj)
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return self.torch.reduce(obj)
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None) and not obj.flags.writeable:
            return obj.copy(order="K").__reduce_ex__(5)  # the receiver's copy is its own to change
        return compiled.reduce(obj) or NotImplemented

    def _reduce_class(self, cls: type) -> Any:
        reduced = super().reducer_override(cls)
        if reduced is NotImplemented or len(reduced) != 6:
            return reduced
        make, (*head, _, extra), (attributes, slots), _, _, fill = reduced
        attributes.pop("__slotnames__", None)  # pickle's own note, which would look like a change
        if cls.__qualname__ != cls.__name__:
            attributes.setdefault("__qualname__", cls.__qualname__)  # stock pickle looks it up so
        # With no id, cloudpickle leaves it out of its own table, which all procs here would share.
        recipe = Recipe(make, (*head, None, extra), (attributes, slots), fill)
        main, top_name = self._scripts.main_names(), cls.__qualname__.partition(".")[0]
        is_named = cls.__module__ == MAIN and _look_up(main, cls.__qualname__) is cls
        return self._by_value(cls, recipe, True, main, [top_name] * is_named)

    def _reduce_function(self, function: Any) -> Any:
        names, used = self._scripts.main_names(), list[str]()
        recipe = wrappers.recipe_for(function)
        if recipe is not None and _is_importable(function):
            return NotImplemented
        if recipe is None:
            reduced = super().reducer_override(function)
            if reduced is NotImplemented:
                return reduced
            make, (code, its_globals, *rest), (attributes, slots), _, _, fill = reduced
            if function.__globals__.get("__name__") == MAIN:
                names, used = function.__globals__, list(slots["__globals__"])
                slots["__globals__"] = {}
                its_globals = _GlobalsOf(self._scripts.namespace_of(names))
                self._meet_script_function(code, slots)
            recipe = Recipe(make, (code, its_globals, *rest), (attributes, slots), fill)
        name = getattr(function, "__qualname__", "")
        is_named = function.__module__ == MAIN and names.get(name) is function
        is_definition = is_named or function in self._scripts.definitions
        return self._by_value(function, recipe, is_definition, names, [*used, *[name] * is_named])

    def _meet_script_function(self, code: CodeType, slots: dict[str, Any]) -> None:
        raise NotImplementedError

    def _by_value(
        self, obj: Any, recipe: Recipe, is_definition: bool, names: dict[str, Any], used: list[str]
    ) -> tuple[Any, ...]:
        """`used` are the globals, among `names`, that must travel with it."""
        raise NotImplementedError


class _Fingerprinter(_Base):
    def __init__(self, scripts: Scripts, subject: object) -> None:
        """`subject` is the one definition that is pickled in full, if any."""
        digest = self._digest = hashlib.sha256()
        file = SimpleNamespace(write=digest.update)
        super().__init__(file, scripts, lambda buffer: digest.update(buffer.raw()))
        self._subject = subject

    def fingerprint(self, value: object) -> _Fingerprint:
        self.dump(value)
        objects = {id: obj for id, (_, obj) in self.memo.copy().items()}
        # The pickle of a supplied value is only a key, and says nothing of the value itself.
        version = next(_never_the_same) if id(supplied) in objects else self._digest.digest()[:16]
        return _Fingerprint(version, objects)

    def _meet_script_function(self, code: CodeType, slots: dict[str, Any]) -> None:
        slots["_cloudpickle_submodules"] = []  # these grow as the sender imports more

    def _by_value(
        self, obj: Any, recipe: Recipe, is_definition: bool, names: dict[str, Any], used: list[str]
    ) -> tuple[Any, ...]:
        if is_definition and obj is not self._subject:
            return str, (self._scripts.definitions.entry(obj).id,)
        return recipe.make, recipe.args, recipe.state, None, None, recipe.fill


class _MessagePickler(_Base):
    def __init__(self, scripts: Scripts, to: str, in_band: bool) -> None:
        self._stream = io.BytesIO()
        buffers = self._buffers = list[pickle.PickleBuffer]()

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := len(buffer.raw()) > _IN_BAND_BUFFER_BYTES_MAX:
                buffers.append(buffer)
            return not is_large

        super().__init__(self._stream, scripts, None if in_band else keep_in_band)
        self.fingerprints: dict[object, _Fingerprint] = {}  # by definition's id or global's key
        self.places: dict[int, list[Place]] = {}  # by the id() of each shared object
        self._to = to
        self._globals: dict[tuple[Namespace, str], _Global | None] = {}
        self._sources: list[object] = []  # for the function that is being reduced

    def pickle(self, value: object) -> Pickled:
        self.dump(value)
        return Pickled(self._stream.getvalue(), self._buffers)

    def places_of_shared_objects(self) -> dict[int, list[Place]]:
        places: dict[int, list[Place]] = {}
        if self._globals:
            shared = sharing.shared_among(it.objects for it in self.fingerprints.values())
            for key, sent in self._globals.items():
                if sent and (inside := shared & self.fingerprints[key].objects.keys()):
                    for id, path in sharing.paths_to(inside, sent.value):
                        places.setdefault(id, []).append(sent.place._replace(path=path))
        return places

    def _meet_script_function(self, code: CodeType, slots: dict[str, Any]) -> None:
        if self._to != self._scripts.controller:
            self._sources = [source_of(code.co_filename)]

    def _by_value(
        self, obj: Any, recipe: Recipe, is_definition: bool, names: dict[str, Any], used: list[str]
    ) -> tuple[Any, ...]:
        sources, self._sources = self._sources, []
        extras = [*sources, *self._globals_among(names, used, obj)]
        if not is_definition:
            filling = (None, recipe.fill, recipe.state, extras)
            return recipe.make, recipe.args, filling, None, None, _fill
        entry = self._scripts.definitions.entry(obj)
        if entry.is_original:
            entry = entry._replace(version=self._version(entry.id, obj, subject=obj))
        found_by = (entry.id, recipe.make, recipe.args)
        return _find, found_by, (entry, recipe.fill, recipe.state, extras), None, None, _fill

    def _globals_among(self, names: dict[str, Any], used: list[str], user: Any) -> list["_Global"]:
        """Each is sent once in a message, and never to the script's home."""
        namespace = self._scripts.namespace_of(names) if used else None
        if namespace is None or namespace.home == self._to:
            return []
        found = []
        for name in used:
            if (key := (namespace, name)) in self._globals or name not in names:
                continue
            self._globals[key], value = None, names[name]
            try:
                version = self._version(key, value, subject=None)
            except Exception as error:
                # What this proc made for itself, such as a connection, a peer makes for itself too.
                if namespace.is_home or isinstance(error, NeedsGate):
                    error.add_note(
                        f"in the script's global {name!r}, which {user.__qualname__} uses"
                    )
                    raise
            else:
                sent = _Global(Place(namespace, name, self._scripts.proc, version), value)
                self._globals[key] = sent
                found.append(sent)
        return found

    def _version(self, key: object, value: object, subject: object) -> bytes:
        if key not in self.fingerprints:
            self.fingerprints[key] = _Fingerprinter(self._scripts, subject).fingerprint(value)
        return self.fingerprints[key].version


class _PlacingPickler(_MessagePickler):
    """Sends each shared object with its places, at the cost of a call for every object."""

    _passing: object = None

    def persistent_id(self, obj: object) -> object:
        if id(obj) not in self.places:
            return None
        # Pickle asks again as it writes the copy that is in the pair.
        self._passing = None if obj is self._passing else obj
        return None if self._passing is None else (self.places[id(obj)], obj)


class _Global:
    def __init__(self, place: Place, value: object) -> None:
        self.place = place
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        namespace, name, sender, version, _ = self.place
        return Namespace.receive, (namespace, name, sender, version, self.value)


class _GlobalsOf:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace = namespace

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._namespace, "names")


def _find(id: str, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return receiving().definitions.find(id, lambda: make(*args))


def _fill(obj: object, filling: tuple[Entry | None, Callable[..., object], Any, object]) -> None:
    """The last of `filling` is sources and globals, which took effect as they were unpickled."""
    entry, fill, state, _ = filling
    if entry is None:
        fill(obj, state)
    else:
        receiving().definitions.refresh(obj, entry, lambda: fill(obj, state))


def _look_up(names: dict[str, Any], qualified_name: str) -> object:
    first, *rest = qualified_name.split(".")
    return functools.reduce(lambda it, name: getattr(it, name, None), rest, names.get(first))


def _is_importable(obj: Any) -> bool:
    module = getattr(obj, "__module__", MAIN)
    if module in (MAIN, *cloudpickle.list_registry_pickle_by_value()) or module not in sys.modules:
        return False
    return _look_up(vars(sys.modules[module]), getattr(obj, "__qualname__", "")) is obj


def _reduce_code(code: CodeType) -> tuple[Any, ...]:
    """Some cloudpickles drop the file name, which tracebacks and coverage need."""
    try:
        # Version 2 is the last whose bytes do not depend on reference counts.
        return marshal.loads, (marshal.dumps(code, 2),)
    except ValueError:  # from Python 3.14 on, a constant may be a slice
        return _rebuild_code, (marshal.dumps(code.replace(co_consts=()), 2), code.co_consts)


def _rebuild_code(data: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(data).replace(co_consts=constants)

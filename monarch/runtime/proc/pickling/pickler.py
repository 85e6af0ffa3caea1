"""The pickler of messages, which sends the script's code with the globals that it uses."""

import io
import math
import pickle
from collections.abc import Callable, Collection
from types import FunctionType
from typing import Any, Final, NamedTuple

from monarch.runtime.proc.pickling import sharing
from monarch.runtime.proc.pickling.bundles import Bundle, bundles_of
from monarch.runtime.proc.pickling.definitions import Entry
from monarch.runtime.proc.pickling.editions import Version
from monarch.runtime.proc.pickling.fingerprint import Fingerprint
from monarch.runtime.proc.pickling.reducing import Reducer
from monarch.runtime.proc.pickling.script import MAIN, Namespace, Scripts, receiving
from monarch.runtime.proc.pickling.sharing import Place
from monarch.runtime.proc.pickling.source import source_of
from monarch.runtime.proc.pickling.supplied_values import NeedsGate
from monarch.runtime.proc.pickling.witness import is_shareable, witness_of
from monarch.runtime.proc.pickling.wrappers import Recipe
from monarch.runtime.util import warn

SUBPROCESS: Final = "a subprocess"  # as a receiver, which can ask nobody for what is left out

_IN_BAND_BUFFER_BYTES_MAX: Final = 16 << 10
_PEERS_GLOBAL_BYTES_MAX: Final = 64 << 10


class Pickled(NamedTuple):
    data: bytes
    buffers: list[pickle.PickleBuffer]  # that travel beside it


def dumps_with_bundles(
    value: object, scripts: Scripts, to: str, receivers: Collection[str], carried: list[Bundle]
) -> Pickled:
    """For a message that only those procs will load, or any if none is given. See `bundles.py`."""
    pickler = _BundlingPickler(scripts, to, receivers)
    try:
        pickled = pickler.pickle(value)
    except _HasOtherCode:
        return dumps(value, scripts, to)
    if pickler.has_code:
        return _finish(pickler, pickled, value, scripts, to, False)
    if pickler.torch.needs_second_pass():
        pickler, first = _BundlingPickler(scripts, to, receivers), pickler
        pickler.torch = first.torch
        pickled = pickler.pickle(value)
    carried += pickler.carried
    return pickled


def dumps(value: object, scripts: Scripts, to: str = "", in_band: bool = False) -> Pickled:
    """`to` is the proc that it is for, if that is known. With `in_band` it has no buffers."""
    pickler = _MessagePickler(scripts, to, in_band)
    return _finish(pickler, pickler.pickle(value), value, scripts, to, in_band)


def _finish(
    pickler: "_MessagePickler",
    pickled: Pickled,
    value: object,
    scripts: Scripts,
    to: str,
    in_band: bool,
) -> Pickled:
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


class _MessagePickler(Reducer):
    def __init__(self, scripts: Scripts, to: str, in_band: bool) -> None:
        self._stream = io.BytesIO()
        buffers = self._buffers = list[pickle.PickleBuffer]()

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            if is_large := len(buffer.raw()) > _IN_BAND_BUFFER_BYTES_MAX:
                buffers.append(buffer)
            return not is_large

        super().__init__(self._stream, scripts, None if in_band else keep_in_band)
        self.fingerprints: dict[object, Fingerprint] = {}  # by definition's id or global's key
        self.places: dict[int, list[Place]] = {}  # by the id() of each shared object
        self._to = to
        self._globals: dict[tuple[Namespace, str], _Global | None] = {}
        self._globals_of: dict[tuple[Namespace, bool], _Call] = {}
        self._extras: list[object] = []  # for the function that is being reduced

    def pickle(self, value: object) -> Pickled:
        self.dump(value)
        return Pickled(self._stream.getvalue(), self._buffers)

    def places_of_shared_objects(self) -> dict[int, list[Place]]:
        places: dict[int, list[Place]] = {}
        sent = {key: it for key, it in self._globals.items() if it}
        versions: dict[Any, object] = {key: it.digest for key, it in self.fingerprints.items()}
        versions.update((key, it.place.version) for key, it in sent.items())
        for key, it in sent.items():
            for id, path in sharing.paths_to(self._shared_by(key, versions), it.value):
                places.setdefault(id, []).append(it.place._replace(path=path))
        for namespace in {namespace for namespace, _ in sent}:
            namespace.editions.release(namespace.names)
        return places

    def _shared_by(self, key: tuple[Namespace, str], versions: dict[Any, object]) -> set[int]:
        """The objects in a global that are also in a value which a receiver may get later."""
        (namespace, name), ours, shared = key, self.fingerprints[key], set[int]()
        editions, company = namespace.editions, frozenset[object](versions.items())
        # Whoever has it has all that always came with it, and already tied to it.
        tied = editions.sent_with(name, company) if namespace.is_home else ()
        strangers = editions.strangers[name]
        for other, version in versions.items():
            if not (other == key or (other, version) in tied or strangers.get(other) == version):
                theirs = self.fingerprints[other].objects
                if theirs and (found := sharing.shared_between(ours.objects, theirs)):
                    shared |= found
                else:
                    strangers[other] = version
        return shared

    def _meet_script_function(
        self, function: Any, slots: dict[str, Any], used: dict[str, Any]
    ) -> object:
        scripts = self._scripts
        namespace = scripts.namespace_of(function.__globals__)
        is_made_here = not (namespace.is_home or function in scripts.arrived)
        if (key := (namespace, is_made_here)) not in self._globals_of:
            self._globals_of[key] = (
                _Call(Namespace.globals_for, namespace, scripts.proc)
                if is_made_here
                else _Call(getattr, namespace, "names")
            )
        if is_made_here:
            self._extras.append(_Call(_fill_own_globals, namespace, self._globals_of[key], used))
        if self._to != scripts.controller:
            self._extras.append(source_of(function.__code__.co_filename))
        return self._globals_of[key]

    def _by_value(
        self, obj: Any, recipe: Recipe, is_definition: bool, names: dict[str, Any], used: list[str]
    ) -> tuple[Any, ...]:
        extras, self._extras = self._extras, []
        extras += self._globals_among(names, used, obj)
        if not is_definition:
            filling = (None, recipe.fill, recipe.state, extras)
            return recipe.make, recipe.args, filling, None, None, _fill
        entry = self._scripts.definitions.entry(obj)
        if entry.is_original:
            version = self._digest(entry.id, obj, in_full=obj)
            entry = entry._replace(version=version)
            self._scripts.definitions.sent_as[obj] = version
        found_by = (entry.id, recipe.make, recipe.args)
        return _find, found_by, (entry, recipe.fill, recipe.state, extras), None, None, _fill

    def _globals_among(self, names: dict[str, Any], used: list[str], user: Any) -> list[object]:
        """Each is sent once in a message, and never to the script's home."""
        namespace = self._scripts.namespace_of(names) if used else None
        if namespace is None or namespace.home == self._to:
            return []
        may_supply = namespace.is_home or self._scripts.is_launcher or self._to == SUBPROCESS
        # A peer has most likely loaded its own copy of a large one, and can ask for it if not.
        bytes_max = math.inf if may_supply or namespace.id != MAIN else _PEERS_GLOBAL_BYTES_MAX
        found: list[object] = []
        for name in used:
            if (key := (namespace, name)) in self._globals or name not in names:
                continue
            self._globals[key], value = None, names[name]
            try:
                digest = self._digest(key, value, bytes_max=bytes_max)
            except Exception as error:
                if namespace.is_home or isinstance(error, NeedsGate):
                    error.add_note(
                        f"in the script's global {name!r}, which {user.__qualname__} uses"
                    )
                    raise
                found.append(_Call(_ask_if_missing, namespace, name))
            else:
                version = namespace.editions.stamp(name, value, digest)
                self._globals[key] = _Global(
                    Place(namespace, name, self._scripts.proc, version), value
                )
                found.append(self._globals[key])
        return found

    def _digest(self, key: object, value: object, **options: Any) -> bytes:
        if key not in self.fingerprints:
            self.fingerprints[key] = Fingerprint(self._scripts, value, **options)
        return self.fingerprints[key].digest


class _PlacingPickler(_MessagePickler):
    """Sends each shared object with its places, at the cost of a call for every object."""

    _passing: object = None

    def persistent_id(self, obj: object) -> object:
        if id(obj) not in self.places:
            return None
        # Pickle asks again as it writes the copy that is in the pair.
        self._passing = None if obj is self._passing else obj
        return None if self._passing is None else (self.places[id(obj)], obj)


class _HasOtherCode(Exception):
    pass


class _BundlingPickler(_MessagePickler):
    has_code = False  # by value, and outside any bundle
    _has_bundles = False

    def __init__(self, scripts: Scripts, to: str, receivers: Collection[str]) -> None:
        super().__init__(scripts, to, in_band=False)
        self._receivers = receivers
        self._used: list[Bundle] = []
        self.carried: list[Bundle] = []

    def _reduce_class(self, cls: type) -> Any:
        if cls.__module__ == MAIN and not self.has_code:
            bundles = bundles_of(self._scripts)
            if reduced := bundles.reduce(
                cls, self._receivers, self._bundle, self._used, self.carried
            ):
                if sum(it.has_shareable_globals for it in self._used) > 1:
                    raise _HasOtherCode
                self._has_bundles = True
                return reduced
        return super()._reduce_class(cls)

    def _by_value(self, *args: Any) -> tuple[Any, ...]:
        if self._has_bundles:
            raise _HasOtherCode
        self.has_code = True
        return super()._by_value(*args)

    def _bundle(self, cls: type) -> Bundle:
        scripts, maker = self._scripts, _BundleMaker(self._scripts)
        data = _finish(maker, maker.pickle(cls), cls, scripts, "", True).data
        sent = [key for key, it in maker._globals.items() if it]
        definitions = [it for it in maker.by_value.values() if it in scripts.definitions]
        namespaces, sent_as = {space for space, _ in maker._globals}, scripts.definitions.sent_as

        def editions() -> object:
            return (
                scripts.is_launcher,
                [len(space.names) for space in namespaces],  # a name that it lacked may have come
                [space.editions.latest(name) for space, name in sent],
                [sent_as.get(it) for it in definitions],
            )

        names = [(space.names, name) for space, name in maker._globals]
        if (witness := witness_of(cls, names, lambda it: id(it) in maker.by_value)) is None:
            return Bundle(b"", None, tuple)
        is_sharing = any(is_shareable(space.get(name)) for space, name in names)
        return Bundle(data, witness, editions, is_sharing)


class _BundleMaker(_MessagePickler):
    def __init__(self, scripts: Scripts) -> None:
        super().__init__(scripts, "", in_band=True)
        self.by_value: dict[int, Any] = {}

    def _by_value(self, obj: Any, *args: Any) -> tuple[Any, ...]:
        self.by_value[id(obj)] = obj
        return super()._by_value(obj, *args)


class _Global:
    def __init__(self, place: Place, value: object) -> None:
        self.place = place
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        namespace, name, sender, version, _ = self.place
        return _receive, (namespace, name, sender, tuple(version), self.value)


class _Call:
    """Is unpickled as the result of that call."""

    def __init__(self, function: Callable[..., object], *args: object) -> None:
        self._reduced = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


def _receive(namespace: Namespace, name: str, sender: str, fields: Any, value: object) -> None:
    version, scripts = Version(*fields), receiving()
    last = namespace.changed_in_place_from(name, sender, version)
    if last and name not in scripts.warned_of and _differs(namespace.names[name], last.digest):
        scripts.warned_of.add(name)
        warn(
            f"The script changed its global {name!r} in place, so this proc's copy is replaced, and"
            " what the proc did to that copy is lost. Keep a proc's own state under another name,"
            " or on an actor."
        )
    namespace.receive(name, sender, version, value)


def _differs(value: object, digest: bytes) -> bool:
    try:
        return Fingerprint(receiving(), value).digest != digest
    except Exception:  # it could be pickled when it came
        return True


def _ask_if_missing(namespace: Namespace, name: str) -> None:
    main = receiving().main_module
    if main is not None and namespace.id == MAIN and name not in namespace.names:
        main.ask_controller(name, False)


def _fill_own_globals(namespace: Namespace, own: dict[str, Any], values: dict[str, Any]) -> None:
    if own is not namespace.names:
        own.update(values)


def _find(id: str, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return receiving().definitions.find(id, lambda: make(*args))


def _fill(obj: object, filling: tuple[Entry | None, Callable[..., object], Any, object]) -> None:
    """The last of `filling` is sources and globals, which took effect as they were unpickled."""
    entry, fill, state, _ = filling
    if type(obj) is FunctionType:
        receiving().arrived.add(obj)
    if entry is None:
        fill(obj, state)
    else:
        receiving().definitions.refresh(obj, entry, lambda: fill(obj, state))

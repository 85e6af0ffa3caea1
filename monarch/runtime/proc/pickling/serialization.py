"""Pickling: users' values to payloads and back.

A payload is a snapshot, so changing a value after the send changes nothing. Plain data takes a
short way through stock pickle, and all else goes through `pickler.py`. Large buffers travel beside
the pickle, and are copied once: into shared memory, if the backend has room there.
"""

import pickle
import sys
from typing import TYPE_CHECKING, Any, Final

from monarch.runtime.errors import ActorError, clip, format_traceback, headline, safe_str
from monarch.runtime.proc import context
from monarch.runtime.proc.pickling import pickler, tensors
from monarch.runtime.proc.pickling.bundles import Bundle
from monarch.runtime.proc.pickling.script import Scripts
from monarch.runtime.roster import Target
from monarch.runtime.transport import bulk
from monarch.runtime.util import Buffer, Payload, allocate, allocate_bytes, size_of

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc

INLINE_BYTES_MAX: Final = 64 << 10
_ALWAYS_FITS_BYTES: Final = 1024  # the least that max_message_bytes can be
_ATOMS: Final = frozenset({int, float, bool, str, type(None)})
_NAMES_A_GLOBAL: Final = pickle.STACK_GLOBAL[0]

NONE: Final = pickle.dumps(None, 5)
_NO_ARGUMENTS: Final = pickle.dumps(((), {}), 5)


class Serializer:
    def __init__(self, proc: "Proc", launcher: str) -> None:
        self._proc = proc
        self._settings = proc.settings
        self.scripts = Scripts(proc.id, proc.controller, launcher)

    def dumps(self, value: object, to: str = "") -> Payload:
        """`to` is the proc that it is for. If that is known, less may need to be sent."""
        if value is None:
            return NONE
        if type(value) in _ATOMS:
            data = pickle.dumps(value, 5)
            return data if len(data) <= _ALWAYS_FITS_BYTES else self._payload(data, [])
        return self._cloudpickle(_spare_a_copy(value), to, [to] if to else None, [])

    def dumps_arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Target, carried: list[Bundle]
    ) -> Payload:
        """The bundles that its receivers will hold, once they have loaded it, go in `carried`."""
        if not args and not kwargs:
            return _NO_ARGUMENTS
        if _ATOMS.issuperset(map(type, args)) and (
            not kwargs or _ATOMS.issuperset(map(type, kwargs.values()))
        ):
            data = pickle.dumps((args, kwargs), 5)
            return data if len(data) <= _ALWAYS_FITS_BYTES else self._payload(data, [])
        kwargs = {name: _spare_a_copy(value) for name, value in kwargs.items()}
        itinerary = target.itinerary or target.make_itinerary()
        receivers = [] if itinerary.relays else [stop[1] for stop in itinerary.direct]
        value = (tuple(map(_spare_a_copy, args)), kwargs)
        return self._cloudpickle(value, "", receivers, carried if receivers else [])

    def dumps_own_arguments(self, args: tuple[Any, ...]) -> Payload:
        """For values of our own making, which need none of cloudpickle's care."""
        return self._payload(pickle.dumps((args, {}), 5), [])

    def loads(self, payload: Payload) -> Any:
        if type(payload) is bytes and _NAMES_A_GLOBAL not in payload:
            return pickle.loads(payload)  # plain data, so no code will ask where it has arrived
        token = context.unpickling_var.set(self._proc)
        try:
            if isinstance(payload, bytes):
                return pickle.loads(payload)
            with tensors.arriving_in(size_of(payload)):
                return pickle.loads(payload[0], buffers=payload[1:])
        except ModuleNotFoundError as error:
            error.add_note(f"It was needed to unpickle a message. sys.path there: {sys.path}")
            raise
        finally:
            context.unpickling_var.reset(token)

    def dumps_error(
        self, error: BaseException, message: str = "", place: str = "", to: str = ""
    ) -> Payload:
        data = self.pack_error(error, message, self._settings.max_message_bytes // 4, place, to)
        return data if len(data) <= INLINE_BYTES_MAX else [data]

    def pack_error(
        self,
        error: BaseException,
        message: str,
        pickle_bytes_max: int,
        place: str = "",
        to: str = "",
    ) -> bytes:
        """Never fails: an exception that cannot travel leaves its name, text and traceback."""
        forms: list[bytes] = []
        for form in (error, _Uninitialized(error)):
            try:
                data = pickler.dumps(form, self.scripts, to, in_band=True).data
                if len(data) <= pickle_bytes_max:
                    forms.append(data)
            except Exception:
                continue
        facts = (type(error).__name__, clip(safe_str(error)), place + format_traceback(error))
        return pickle.dumps((message, forms, *facts), 5)

    def loads_error(self, payload: Payload) -> ActorError:
        message, forms, type_name, text, traceback = self.loads(payload)
        rebuilt = []
        for form in forms:
            try:
                rebuilt.append(self.loads(form))
            except Exception:
                continue
            # Pickle calls the class with `args`, which garbles one that formats its own message.
            if clip(safe_str(rebuilt[-1])) == text:
                return ActorError(rebuilt[-1], message, traceback)
        error = rebuilt[0] if rebuilt else type(type_name, (Exception,), {})(text)
        return ActorError(error, message, traceback)

    def _cloudpickle(
        self, value: object, to: str, receivers: list[str] | None, carried: list[Bundle]
    ) -> Payload:
        """With None for `receivers` it has no bundles, which pay only for what is sent often."""
        try:
            data, buffers = (
                pickler.dumps(value, self.scripts)
                if receivers is None
                else pickler.dumps_with_bundles(value, self.scripts, to, receivers, carried)
            )
        except Exception as error:
            error.add_note(f"while pickling a message ({headline(error)})")
            raise
        is_for_one = receivers is not None and len(receivers) == 1
        return self._payload(data, [buffer.raw() for buffer in buffers], is_for_one)

    def _payload(self, data: bytes, buffers: list[memoryview], is_for_one: bool = False) -> Payload:
        limit = self._settings.max_message_bytes
        if not buffers and len(data) <= INLINE_BYTES_MAX and len(data) <= limit:
            return data
        if (size := size_of([data, *buffers])) > limit:
            raise ValueError(
                f"a message of {size} bytes is over max_message_bytes, which is {limit}"
            )
        # Bytes need no snapshot and cannot be mapped, so a socket takes them to one proc sooner.
        is_quicker_by_socket = is_for_one and all(type(view.obj) is bytes for view in buffers)
        if (segments := self._proc.backend.segments) and not is_quicker_by_socket:
            views = [memoryview(data), *buffers]
            if shared := segments.copy_in(views, bulk.describe(views)):
                return shared
        return [data, *map(_snapshot, buffers)]


def _snapshot(view: memoryview) -> Buffer:
    if type(view.obj) is bytes:
        return view
    copy = allocate(len(view))
    _fill(copy, view)
    return copy


def _fill(copy: memoryview, view: memoryview) -> None:
    # In steps, so that the I/O thread can have the GIL in between.
    for hole, chunk in zip(bulk.chunks([copy]), bulk.chunks([view]), strict=True):
        hole[:] = chunk


class _OutOfBand:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_bytes, (pickle.PickleBuffer(self._data),)


def _as_bytes(buffer: Buffer) -> bytes:
    if type(buffer) is bytes:
        return buffer
    data, view = allocate_bytes(len(buffer))
    _fill(view, memoryview(buffer))
    return data


def _spare_a_copy(value: object) -> object:
    return _OutOfBand(value) if type(value) is bytes and len(value) > INLINE_BYTES_MAX else value


class _Uninitialized:
    """Pickles an exception so that it is rebuilt without a call of its `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_error, (type(self._error), self._error.args, vars(self._error))


def _rebuild_error(cls: type[BaseException], args: Any, state: Any) -> BaseException:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(state)
    return error

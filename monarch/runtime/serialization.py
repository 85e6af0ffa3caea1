"""User values to payloads and back.

A payload is a snapshot: changing a value after the send changes nothing. Large buffers travel
beside the pickle. Classes that cloudpickle sends by value are rebuilt once per proc, even where
procs share an interpreter, and a proc's own classes are never rebuilt.
"""

import io
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import cloudpickle

from monarch.runtime import bulk, context
from monarch.runtime.backend import Buffer, Payload
from monarch.runtime.errors import ActorError, clip, format_traceback, headline, safe_str
from monarch.runtime.flow import size_of
from monarch.runtime.settings import settings
from monarch.runtime.tensors import reduce_tensor

if TYPE_CHECKING:
    from monarch.runtime.proc import Proc

INLINE_BYTES_MAX: Final = 64 << 10
_IN_BAND_BUFFER_BYTES_MAX: Final = 16 << 10
_ATOMS: Final = frozenset({int, float, bool, str, type(None)})

NONE: Final = pickle.dumps(None, 5)
_NO_ARGUMENTS: Final = pickle.dumps(((), {}), 5)

# Reducers by id(), for objects that pickle could not find under their own names.
displaced: dict[int, tuple[Any, ...]] = {}
_copy_ids: WeakKeyDictionary[type, str] = WeakKeyDictionary()


class Serializer:
    def __init__(self, proc: "Proc") -> None:
        self._proc = proc
        self.classes: WeakValueDictionary[str, type] = WeakValueDictionary()
        self.own_classes: WeakSet[type] = WeakSet()

    def dumps(self, value: object) -> Payload:
        if value is None:
            return NONE
        if type(value) in _ATOMS:
            return _payload(pickle.dumps(value, 5), [])
        return self._cloudpickle(_spare_a_copy(value))

    def dumps_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Payload:
        if not args and not kwargs:
            return _NO_ARGUMENTS
        if _ATOMS.issuperset(map(type, args)) and (
            not kwargs or _ATOMS.issuperset(map(type, kwargs.values()))
        ):
            return _payload(pickle.dumps((args, kwargs), 5), [])
        kwargs = {name: _spare_a_copy(value) for name, value in kwargs.items()}
        return self._cloudpickle((tuple(map(_spare_a_copy, args)), kwargs))

    def loads(self, payload: Payload) -> Any:
        token = context.unpickling_var.set(self._proc)
        try:
            if isinstance(payload, bytes):
                return pickle.loads(payload)
            return pickle.loads(payload[0], buffers=payload[1:])
        except ModuleNotFoundError as error:
            error.add_note(f"It was needed to unpickle a message. sys.path there: {sys.path}")
            raise
        finally:
            context.unpickling_var.reset(token)

    def dumps_error(self, error: BaseException, message: str = "", place: str = "") -> Payload:
        data = self.pack_error(error, message, settings.max_message_bytes // 4, place)
        return data if len(data) <= INLINE_BYTES_MAX else [data]

    def pack_error(
        self, error: BaseException, message: str, pickle_bytes_max: int, place: str = ""
    ) -> bytes:
        """Never fails: an exception that cannot travel leaves its name, text and traceback."""
        forms: list[bytes] = []
        for form in (error, _Uninitialized(error)):
            try:
                stream = io.BytesIO()
                _Pickler(stream, self, None).dump(form)
                if stream.tell() <= pickle_bytes_max:
                    forms.append(stream.getvalue())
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

    def _cloudpickle(self, value: object) -> Payload:
        stream = io.BytesIO()
        buffers: list[memoryview] = []

        def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if len(view) <= _IN_BAND_BUFFER_BYTES_MAX:
                return True
            buffers.append(view)
            return False

        try:
            _Pickler(stream, self, keep_in_band).dump(value)
        except Exception as error:
            error.add_note(f"while pickling a message ({headline(error)})")
            raise
        return _payload(stream.getvalue(), buffers)


def _payload(data: bytes, buffers: list[memoryview]) -> Payload:
    limit = settings.max_message_bytes
    if not buffers and len(data) <= INLINE_BYTES_MAX and len(data) <= limit:
        return data
    if (size := size_of([data, *buffers])) > limit:
        raise ValueError(f"a message of {size} bytes is over max_message_bytes, which is {limit}")
    return [data, *map(_snapshot, buffers)]


def _snapshot(view: memoryview) -> Buffer:
    if type(view.obj) is bytes:
        return view
    copy = bulk.allocate(len(view))
    # In steps, so that the I/O thread can have the GIL in between.
    for hole, chunk in zip(bulk.chunks([copy]), bulk.chunks([view]), strict=True):
        hole[:] = chunk
    return copy


class _OutOfBand:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (pickle.PickleBuffer(self._data),)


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


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, owner: Serializer, buffer_callback: Any) -> None:
        super().__init__(file, 5, buffer_callback)
        self._owner = owner

    def reducer_override(self, obj: Any) -> Any:
        if displaced and id(obj) in displaced:
            return displaced[id(obj)]
        torch = sys.modules.get("torch")
        if torch is not None and type(obj) is getattr(torch, "Tensor", None):
            return reduce_tensor(obj)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            return self._by_value(obj, *reduced)
        return reduced

    def _by_value(self, cls: type, make: Any, args: Any, state: Any, *rest: Any) -> tuple[Any, ...]:
        # cloudpickle's own table of classes is one per interpreter, so take over its id.
        *head, class_id, extra = args
        if cls in _copy_ids:
            class_id = _copy_ids[cls]
        else:
            self._owner.classes[class_id] = cls
            self._owner.own_classes.add(cls)
        arguments = (class_id, make, (*head, None, extra))
        return _find_class, arguments, (rest[-1], state), None, None, _fill_class


def _serializer() -> Serializer:
    proc = context.unpickling_var.get()
    assert proc is not None
    return proc.serializer


def _find_class(class_id: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    classes = _serializer().classes
    cls = classes.get(class_id)
    if cls is None:
        cls = classes.setdefault(class_id, make(*args))
        _copy_ids[cls] = class_id
    return cls


def _fill_class(cls: type, filling: tuple[Callable[[type, Any], None], Any]) -> None:
    if cls not in _serializer().own_classes:
        fill, state = filling
        fill(cls, state)

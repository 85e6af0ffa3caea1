"""Classes that travel by value, such as those of `__main__`.

Each proc has its own copy, even where procs share an interpreter, and the proc that defined a
class never has it rebuilt. A copy keeps its state when the class comes again, unless the original
or the globals that it uses have changed since.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from monarch.runtime.proc import context

# Of every copy in this interpreter: its class's id, and the fingerprint that it was filled from.
_copies: WeakKeyDictionary[type, tuple[str, bytes | None]] = WeakKeyDictionary()


class ClassTable:
    def __init__(self) -> None:
        self.by_id: WeakValueDictionary[str, type] = WeakValueDictionary()
        self.own: WeakSet[type] = WeakSet()

    def reduce(
        self, cls: type, reduced: tuple[Any, ...], fingerprint: Callable[[type], bytes]
    ) -> tuple[Any, ...]:
        """Takes over from cloudpickle, whose table of classes is one per interpreter."""
        make, (*head, class_id, extra), state, _, _, fill = reduced
        is_original = cls not in _copies
        if is_original:
            self.by_id[class_id] = cls
            self.own.add(cls)
        class_id, version = (class_id, fingerprint(cls)) if is_original else _copies[cls]
        filling = (fill, state, version, is_original)
        return _find, (class_id, make, (*head, None, extra)), filling, None, None, _fill


def _table() -> ClassTable:
    proc = context.unpickling_var.get()
    assert proc is not None
    return proc.serializer.classes


def _find(class_id: str, make: Callable[..., type], args: tuple[Any, ...]) -> type:
    by_id = _table().by_id
    cls = by_id.get(class_id)
    if cls is None:
        cls = by_id.setdefault(class_id, make(*args))
        _copies.setdefault(cls, (class_id, None))
    return cls


def _fill(cls: type, filling: tuple[Callable[[type, Any], None], Any, bytes, bool]) -> None:
    fill, state, version, from_original = filling
    if cls not in _table().own:
        class_id, filled_from = _copies[cls]
        if filled_from is None or (from_original and version != filled_from):
            fill(cls, state)
            _copies[cls] = (class_id, version)

"""Values that cannot travel as bytes, because they already lie on the receiver, as a Tensor does.

Such a value is pickled as a key. Whoever holds the values supplies them as the call is unpickled.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

Supplier = Callable[[Any], Any]

_supplier_var: ContextVar[Supplier | None] = ContextVar("monarch_supplier", default=None)


class NeedsGate(TypeError):
    """Raised on pickling a value that lives on the workers, and so cannot travel as bytes."""


def supplied(key: object) -> Any:
    """What such a value is unpickled with."""
    supplier = _supplier_var.get()
    if supplier is None:
        raise RuntimeError("a Tensor is handed to the call that it was given to, and only once")
    return supplier(key)


@contextlib.contextmanager
def supplying(supplier: Supplier | None) -> Iterator[None]:
    token = _supplier_var.set(supplier)
    try:
        yield
    finally:
        _supplier_var.reset(token)

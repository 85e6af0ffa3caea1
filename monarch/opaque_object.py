"""An object that lives on each worker, with methods that the controller can call."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Self

from monarch.tensor_engine._calls.fetch import Future
from monarch.tensor_engine._calls.remote import Remote, sendable
from monarch.tensor_engine._objects.opaque import OpaqueRef

__all__ = ["OpaqueObject", "opaque_method"]


def _construct(constructor: Any, /, *args: Any, **kwargs: Any) -> OpaqueRef:
    return OpaqueRef(constructor(*args, **kwargs))


def _call_method(ref: OpaqueRef, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(ref.value, name)(*args, **kwargs)


class OpaqueObject(OpaqueRef):
    """Built on each rank by a callable or a dotted name. Given an OpaqueRef, it wraps that."""

    def __init__(self, constructor: Any, /, *args: Any, **kwargs: Any) -> None:
        if isinstance(constructor, OpaqueRef):
            if args or kwargs:
                raise TypeError("an OpaqueObject that wraps an OpaqueRef takes no other arguments")
            self._handle = constructor._handle
            return
        name = getattr(constructor, "__name__", str(constructor))
        construct = Remote(_construct, lambda *_, **__: OpaqueRef(), name)
        self._handle = construct(sendable(constructor), *args, **kwargs)._handle

    @classmethod
    def construct(cls, constructor: Any, /, *args: Any, **kwargs: Any) -> Self:
        return cls(constructor, *args, **kwargs)

    def call_method(self, name: str, propagation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`propagation(self, *args, **kwargs)` gives the result's form; or it names a mode."""

        def propagate(ref: OpaqueRef, _: str, /, *args: Any, **kwargs: Any) -> Any:
            return propagation(ref, *args, **kwargs)

        method = Remote(_call_method, propagate if callable(propagation) else propagation, name)
        return method(self, name, *args, **kwargs)

    def call_method_on_shard_and_fetch(
        self, name: str, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
    ) -> Future[Any]:
        method = Remote(_call_method, "inspect", name)
        return method.call_on_shard_and_fetch(self, name, *args, shard=shard, **kwargs)


def opaque_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method call its namesake on the workers. Its own body is the propagator."""

    @functools.wraps(method)
    def call(self: OpaqueObject, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_method(method.__name__, method, *args, **kwargs)

    return call

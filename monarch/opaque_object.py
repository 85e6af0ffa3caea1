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
    """An `OpaqueRef` to an object that is built on each rank, and whose methods the script can
    call.

    Args:
        constructor: A callable or its dotted name, which each rank calls. Or an `OpaqueRef` to
            wrap.
        *args: The constructor's arguments.
        **kwargs: Its keyword arguments.

    Raises:
        TypeError: There is no active mesh and no Tensor to place it by, or an `OpaqueRef` comes
            with other arguments.
    """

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
        """Builds an object on each rank, just as calling the class does.

        Args:
            constructor: A callable or its dotted name, or an `OpaqueRef` to wrap.
            *args: The constructor's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            An instance of this class.
        """
        return cls(constructor, *args, **kwargs)

    def call_method(self, name: str, propagation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the object on each rank.

        Args:
            name: The method's name.
            propagation: Is called with the object's ref and the method's arguments, and returns
                tensors of the result's form. A mode of `monarch.remote`, such as "inspect", also
                works.
            *args: The method's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The predicted result, in which each tensor is a Tensor that stays on the mesh.
        """

        def propagate(ref: OpaqueRef, _: str, /, *args: Any, **kwargs: Any) -> Any:
            return propagation(ref, *args, **kwargs)

        method = Remote(_call_method, propagate if callable(propagation) else propagation, name)
        return method(self, name, *args, **kwargs)

    def call_method_on_shard_and_fetch(
        self, name: str, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
    ) -> Future[Any]:
        """Calls a method of the object on one rank, and fetches the result.

        Args:
            name: The method's name.
            *args: Its arguments.
            shard: The rank's coordinate in every dimension. The default is the first rank.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of the result.

        Raises:
            KeyError: A coordinate is for a dimension that the mesh lacks.
            ValueError: There are coordinates for only some dimensions.
        """
        method = Remote(_call_method, "inspect", name)
        return method.call_on_shard_and_fetch(self, name, *args, shard=shard, **kwargs)


def opaque_method(method: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a method of an `OpaqueObject` subclass call the method of that name on each rank's
    object. It is a decorator.

    Args:
        method: The method. Its own body is the propagator, which gives the form of the result.

    Returns:
        The method to put in its place.
    """

    @functools.wraps(method)
    def call(self: OpaqueObject, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_method(method.__name__, method, *args, **kwargs)

    return call

"""`@endpoint` and its relatives."""

import functools
from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    NoReturn,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from monarch.runtime.proc import Future
from monarch.runtime.proc.calling import Port
from monarch.runtime.proc.serving import EndpointFunction, is_async

if TYPE_CHECKING:
    from monarch.actor._endpoint import Endpoint

P = ParamSpec("P")
R = TypeVar("R")


class EndpointProperty(EndpointFunction, Generic[P, R]):
    """What `@endpoint` leaves in a class."""

    def __init__(
        self,
        method: Callable[..., Any],
        propagate: object = None,
        explicit_response_port: bool = False,
        concurrent: bool = False,
    ) -> None:
        super().__init__(method, concurrent)
        self._propagate = propagate
        self._explicit_response_port = explicit_response_port
        self.__doc__ = method.__doc__

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            f"endpoint {self._method.__qualname__} cannot be called directly. Call it through a"
            " mesh, as in mesh.name.call(...), or move its body into a plain method."
        )

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object = None) -> Endpoint[P, R]: ...


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...


class _PortDecorator(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], object], /
    ) -> EndpointProperty[P, R]: ...


class _EndpointDecorator:
    def __init__(self, name: str, concurrent: bool, doc: str) -> None:
        self.__name__ = name
        self.__doc__ = doc
        self._concurrent = concurrent

    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> EndpointProperty[P, R]: ...
    @overload
    def __call__(
        self,
        /,
        *,
        propagate: object = None,
        explicit_response_port: Literal[False] = False,
        instrument: bool = True,
    ) -> _Decorator: ...
    @overload
    def __call__(
        self,
        /,
        *,
        propagate: object = None,
        explicit_response_port: Literal[True],
        instrument: bool = True,
    ) -> _PortDecorator: ...

    def __call__(
        self,
        method: Any = None,
        /,
        *,
        propagate: object = None,
        explicit_response_port: bool = False,
        instrument: bool = True,
    ) -> Any:
        def decorate(method: Any) -> EndpointProperty[..., Any]:
            if isinstance(method, EndpointProperty):
                raise ValueError(f"@{self.__name__} does not wrap @endpoint; use one or the other")
            if not callable(method) or isinstance(method, staticmethod | type):
                raise TypeError(f"@{self.__name__} decorates an instance method, not {method!r}")
            if self._concurrent and not is_async(method):
                raise ValueError(f"@{self.__name__} can only wrap async endpoints")
            return EndpointProperty(method, propagate, explicit_response_port, self._concurrent)

        return decorate if method is None else decorate(method)

    def __reduce__(self) -> str:
        return self.__name__


endpoint = _EndpointDecorator(
    "endpoint",
    concurrent=False,
    doc="""Makes a method, sync or async, callable through the actor's mesh.

    With `explicit_response_port=True` it gets a Port after `self`, and replies by sending on it.
    """,
)
concurrent_endpoint = _EndpointDecorator(
    "concurrent_endpoint",
    concurrent=True,
    doc="Like `@endpoint`, for an async method that runs while later messages proceed.",
)


def returns_future(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Future[R]]:
    """Makes an async function return a Future, which runs it at the first `get()` or `await`."""

    @functools.wraps(function)
    def deferred(*args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return Future(functools.partial(function, *args, **kwargs))

    return deferred

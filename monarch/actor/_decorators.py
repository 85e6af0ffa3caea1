"""`@endpoint` and its relatives."""

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Generic,
    Literal,
    ParamSpec,
    Protocol,
    TypeVar,
    overload,
)

from monarch._public import public
from monarch.runtime.proc import Future
from monarch.runtime.proc.calling import Port
from monarch.runtime.proc.serving import EndpointFunction, is_async

if TYPE_CHECKING:
    from monarch.actor._endpoint import Endpoint

P = ParamSpec("P")
R = TypeVar("R")


@public("monarch.actor")
class EndpointProperty(EndpointFunction, Generic[P, R]):
    """The class attribute that `@endpoint` makes of a method. On a spawned mesh, the same name
    gives an `Endpoint`. Only a method that overrides it can call it directly, through `super()`.
    """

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

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if args and self._is_overridden_in(type(args[0])):  # as in `Base.setup(self)`
            return self._method(*args, **kwargs)
        raise TypeError(
            f"endpoint {self._method.__qualname__} cannot be called directly. Call it through a"
            " mesh, as in mesh.name.call(...), or move its body into a plain method."
        )

    def _is_overridden_in(self, cls: type) -> bool:
        names = [name for base in cls.__mro__ for name, it in vars(base).items() if it is self]
        return any(inspect.getattr_static(cls, name) is not self for name in names)

    if TYPE_CHECKING:

        def __get__(self, instance: object, owner: object = None) -> Endpoint[P, R]: ...

    else:

        def __get__(self, instance, owner=None):
            # An instance reaches an endpoint that its class overrides only through `super()`.
            if instance is not None and self._is_overridden_in(type(instance)):
                return functools.partial(self._method, instance)
            return self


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
    doc="""Marks an actor's method, sync or async, as one that can be called through its mesh.

    Write `@endpoint`, or `@endpoint(...)` to give options. On a spawned mesh the method becomes an
    `Endpoint`, which is called as in `mesh.step.call(...)`.

    Args:
        method: The method, when this is used as a bare decorator.
        propagate: For `Endpoint.rref`, a function that predicts the result in the caller. It gets
            the Tensor arguments by position, without their data. "inspect" means no result.
        explicit_response_port: If true, the method takes a `Port` after `self`, and replies by
            sending on it, at any time. An exception in such a method fails its actor.
        instrument: Ignored; it lets programs for Meta's Monarch run.

    Raises:
        TypeError: What it decorates is not an instance method.
        ValueError: The method is already an endpoint.
    """,
)
concurrent_endpoint = _EndpointDecorator(
    "concurrent_endpoint",
    concurrent=True,
    doc="""Marks an async method as an endpoint that does not hold up its actor: while it awaits,
    later messages are handled. Use it in place of `@endpoint`.

    Args:
        method: The method, when this is used as a bare decorator.
        propagate: For `Endpoint.rref`, a function that predicts the result, as for `@endpoint`.
        explicit_response_port: If true, the method takes a `Port` after `self`, and replies on it.
        instrument: Ignored; it lets programs for Meta's Monarch run.

    Raises:
        TypeError: What it decorates is not an instance method.
        ValueError: The method is not async, or is already an endpoint.
    """,
)


def returns_future(function: Callable[P, Coroutine[Any, Any, R]]) -> Callable[P, Future[R]]:
    """Decorates an async function so that it returns a `Future`, which sync code can also wait for.

    The function's body does not run until the first `get()` or `await` of that Future.

    Args:
        function: The async function.
    """

    @functools.wraps(function)
    def deferred(*args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return Future(functools.partial(function, *args, **kwargs))

    return deferred

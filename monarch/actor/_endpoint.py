"""An endpoint of a mesh, and the ways to call it."""

import asyncio
import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, NoReturn, ParamSpec, Self, TypeVar

from monarch._public import public
from monarch.actor import _tensors
from monarch.actor._interface import Method, Propagator, check_arguments, without_first
from monarch.actor._status import inquire
from monarch.actor._value_mesh import ValueMesh
from monarch.runtime.proc import Future, Instance, Proc, context
from monarch.runtime.proc.calling import Call, CallOnAll, Fold, Port, Redirected, StreamedCall
from monarch.runtime.proc.pickling import Bundle, NeedsGate
from monarch.runtime.roster import Roster, Target
from monarch.runtime.util import Payload, one_line
from monarch.shape import Shape

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")
C = TypeVar("C", bound=Call[Any])


class ValueStream(Generic[R]):
    """An iterator over the replies to `Endpoint.stream`, in the order in which they arrive.

    `for` gives a Future of each reply, and `async for` gives the replies themselves.
    """

    def __init__(self, futures: Sequence[Future[R]]) -> None:
        self._futures = deque(futures)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Future[R]:
        if not self._futures:
            raise StopIteration
        return self._futures.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> R:
        if not self._futures:
            raise StopAsyncIteration
        future = self._futures.popleft()
        try:
            return await future
        except asyncio.CancelledError:
            self._futures.appendleft(future)  # for the next wait
            raise


@public("monarch.actor")
class Endpoint(Generic[P, R]):
    """An actor method as a mesh exposes it, such as `mesh.step`. Call it through one of its
    adverbs: `call`, `call_one`, `choose`, `stream`, `broadcast` or `rref`.

    An adverb pickles its arguments and sends them before it returns, so later changes to them do
    not reach the actors. Arguments that do not fit the method, or cannot be pickled, raise there
    and then. If a receiver's queue is full, sync code waits and async code gets `QueueFullError`.

    A reply's Future raises `ActorError` if the method raised, and `SupervisionError` if the actor
    has failed or was stopped.
    """

    def __init__(
        self, home: Proc, target: Target, method: Method, shadowed: Callable[..., Any] | None = None
    ) -> None:
        self._home = home
        self._target = target
        self._method = method
        self._name = method.name
        self._explicit_port = method.explicit_port
        self._shadowed = shadowed
        self._forms_that_bind: set[object] = set()

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Calls the endpoint on every actor of the mesh, and collects the replies.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of a `ValueMesh` with each actor's reply. The first error fails it.
        """
        return self._invoke(CallOnAll, self._target, args, kwargs, self._to_value_mesh)

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the endpoint on a mesh or slice that holds exactly one actor.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of that actor's reply.

        Raises:
            ValueError: The mesh holds more than one actor.
        """
        if self._target.count != 1:
            raise ValueError(
                f"call_one needs exactly one actor, but {self._label} has shape"
                f" {self._target.shape}; slice the mesh, or use call or choose"
            )
        return self._invoke(Call, self._target, args, kwargs)

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Calls the endpoint on one actor of the mesh, chosen at random.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of that actor's reply.
        """
        return self._invoke(Call, self._select("choose"), args, kwargs)

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> ValueStream[R]:
        """Calls the endpoint on every actor of the mesh, and gives the replies as they arrive.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            An iterator: `for` gives a Future of each reply, and `async for` gives the replies.
        """
        return ValueStream(self._invoke(StreamedCall, self._target, args, kwargs).items)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Calls the endpoint on every actor of the mesh, and asks for no reply.

        Since no caller can be told of it, an exception in the endpoint fails its actor.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Raises:
            SupervisionError: Some rank is already known to have ended. The others got the call.
        """
        self._invoke(None, self._target, args, kwargs)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        """Calls the endpoint on every actor, and leaves the tensors that it returns on the workers.

        The endpoint needs a `propagate` function, which tells the caller the results' shapes.

        Args:
            *args: The endpoint's positional arguments. For a `monarch.Tensor`, each actor gets its
                own rank's tensor.
            **kwargs: Its keyword arguments.

        Returns:
            The result, at once, with a `monarch.Tensor` in place of each tensor.

        Raises:
            NotImplementedError: The endpoint has no `propagate`.
            ValueError: The endpoint replies on a port, and so returns nothing.
        """
        if self._explicit_port:
            raise ValueError(f"rref needs a return value, and {self._label} replies on a port")
        sender = context.speaker(self._home)
        # Nobody waits for it: the Tensors bear any failure.
        call = CallOnAll(sender.proc, self._target, self._name, list)
        return self._send_with_tensors(sender, self._target, args, kwargs, call, rref=True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._shadowed is None:
            raise TypeError(
                f"endpoint {self._label} cannot be called directly. Use an adverb:"
                f" {self._name}.call(...), .call_one, .choose, .stream or .broadcast"
            )
        return self._shadowed(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Endpoint {self._label} on {self._target.shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._target.roster, self._target.shape, self._method)

    @property
    def _label(self) -> str:
        return one_line(f"{self._target.roster.name}.{self._name}")

    @functools.cached_property
    def _to_value_mesh(self) -> Callable[[list[R]], ValueMesh[R]]:
        return functools.partial(ValueMesh, Shape.from_sizes(self._target.shape.extent))

    def _pickle(
        self,
        proc: Proc,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        carried: list[Bundle],
    ) -> Payload:
        form = (len(args), *kwargs) if kwargs else len(args)
        if form not in self._forms_that_bind:
            parameters = self._method.parameters
            if self._explicit_port:
                parameters = without_first(parameters)
            check_arguments(f"{self._label}()", parameters, args, kwargs)
            self._forms_that_bind.add(form)
        return proc.serializer.dumps_arguments(args, kwargs, target, carried)

    def _invoke(
        self,
        kind: Callable[..., C] | None,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *options: object,
    ) -> C:
        """With no `kind` of call, it is one-way."""
        sender = context.speaker(self._home)
        proc = sender.proc
        call: Any = kind and kind(proc, target, self._name, *options)
        if self._method.can_be_held_up and call is not None:
            call._inquire = inquire
        carried: list[Bundle] = []
        try:
            payload = self._pickle(proc, target, args, kwargs, carried)
        except NeedsGate:
            payload = None
        if payload is not None:
            if carried and call is not None and call.redirect is None:
                call.bundles = carried
            proc.calls.invoke(sender, target, self._name, payload, call, self._explicit_port)
        elif guard := self._send_with_tensors(sender, target, args, kwargs, call, rref=False):
            call = call.guarded(guard)
        return call  # type: ignore[no-any-return]

    def _send_with_tensors(
        self,
        sender: Instance,
        target: Target,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Call[Any] | None,
        rref: bool,
    ) -> Any:
        def send(payload: Payload, gate: str) -> None:
            invoke = sender.proc.calls.invoke
            invoke(sender, target, self._name, payload, call, self._explicit_port, gate)

        propagator = self._method.propagator
        return _tensors.engine().hand_over(
            sender,
            target,
            self._label,
            lambda: self._pickle(sender.proc, target, args, kwargs, []),
            send,
            propagator and propagator.get(),
            rref,
            is_answered=call is not None and call.redirect is None,
        )

    def _select(self, selection: object) -> Target:
        target = self._target
        if selection == "all":
            return target
        if selection == "choose":
            return target.pick(
                context.speaker(self._home).proc.backend.random.randrange(target.count)
            )
        if not hasattr(selection, "__index__"):
            raise ValueError(f'selection must be "all", "choose" or a rank, not {selection!r}')
        if not 0 <= (position := operator.index(selection)) < target.count:
            raise IndexError(f"rank {position} is out of range for {target.shape}")
        return target.pick(position)


def _receive(roster: Roster, shape: Shape, method: Method) -> Endpoint[..., Any]:
    what = f"endpoint {roster.name}.{method.name}"
    home = context.receiving_proc(roster.procs.job, what, roster.procs.nodes())
    return Endpoint(home, Target(roster, shape), method)


class PlainMethod:
    """A method without `@endpoint`, as a mesh shows it."""

    def __init__(self, home: Proc, target: Target, method: Method) -> None:
        self._parts = (home, target, method)

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        _, target, method = self._parts
        raise RuntimeError(
            f"{target.roster.class_name}.{method.name} is not annotated as an endpoint."
            " Decorate it with @endpoint, or wrap it with as_endpoint(mesh.method)."
        )

    call = call_one = choose = stream = broadcast = rref = __call__


def as_endpoint(
    not_an_endpoint: Callable[..., Any],
    *,
    propagate: object = None,
    explicit_response_port: bool = False,
) -> Endpoint[..., Any]:
    """Makes an `Endpoint` of an actor method that lacks `@endpoint`, as in
    `as_endpoint(mesh.method).call()`.

    Args:
        not_an_endpoint: The method, taken from a spawned mesh.
        propagate: For `rref`, a function that predicts the results, as for `@endpoint`.
        explicit_response_port: Whether the method takes a `Port` after `self`, and replies on it.

    Raises:
        ValueError: It is not a method of a spawned mesh, or is already an endpoint.
    """
    if not isinstance(not_an_endpoint, PlainMethod):
        raise ValueError(
            "as_endpoint takes a method of a spawned actor mesh that is not yet an endpoint,"
            f" not {not_an_endpoint!r}"
        )
    home, target, method = not_an_endpoint._parts
    propagator = None if propagate is None else Propagator(propagate)
    method = method._replace(explicit_port=explicit_response_port, propagator=propagator)
    return Endpoint(home, target, method)


def _require_endpoint(what: str, endpoint: object) -> None:
    if not isinstance(endpoint, Endpoint):
        raise TypeError(f"{what} takes an endpoint of a spawned mesh, not {endpoint!r}")


def send(
    endpoint: Endpoint[..., R],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    port: Port[R] | None = None,
    selection: str | int = "all",
) -> None:
    """Calls an endpoint without waiting, and has each reply or error sent to a port.

    Args:
        endpoint: An endpoint of a spawned mesh; or a `monarch.remote` function, which runs on the
            active mesh.
        args: Its positional arguments, as a tuple.
        kwargs: Its keyword arguments, as a dict.
        port: Where the replies go. With None there are none, as for `broadcast`.
        selection: Which actors get the call: "all", "choose" for one at random, or one's rank.

    Raises:
        TypeError: The arguments do not fit the endpoint, or the port is of another job.
        ValueError: The selection is none of those.
        IndexError: The rank is out of range.
    """
    if not isinstance(endpoint, Endpoint) and hasattr(endpoint, "_send_to_port"):
        endpoint._send_to_port(tuple(args), kwargs, port, selection)
        return
    _require_endpoint("send", endpoint)
    target = endpoint._select(selection)
    if port is None:
        endpoint._invoke(None, target, tuple(args), kwargs)
        return
    if not isinstance(port, Port) or port._home.job != endpoint._home.job:
        raise TypeError(f"send needs a Port that was opened in the mesh's job, not {port!r}")
    endpoint._invoke(Redirected, target, tuple(args), kwargs, port._address)


@public("monarch.actor")
class Accumulator(Generic[P, R, A]):
    """A wrapper that calls an endpoint on every actor and folds the replies into one value.

    For example, `Accumulator(mesh.count, 0, operator.add).accumulate().get()` is their sum.

    Args:
        endpoint: An endpoint of a spawned mesh.
        identity: The value to start from.
        combine: A function from the value so far and one reply to the next value. It gets the
            replies in order of arrival, not of rank.
    """

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        _require_endpoint("Accumulator", endpoint)
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> Future[A]:
        """Calls the endpoint on every actor, and folds the replies.

        Args:
            *args: The endpoint's positional arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of the folded value. The first error fails it.
        """

        def fold(values: list[R]) -> A:
            return functools.reduce(self._combine, values, self._identity)

        endpoint = self._endpoint
        return endpoint._invoke(Fold, endpoint._target, args, kwargs, fold)

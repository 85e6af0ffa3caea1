"""`remote`: a user's function, run on every rank of a mesh."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

import cloudpickle
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from monarch._public import public
from monarch.actor._endpoint import ValueStream
from monarch.actor._value_mesh import ValueMesh
from monarch.runtime.proc import resolved
from monarch.runtime.seam import Threads
from monarch.runtime.util import size_of
from monarch.shape import Shape
from monarch.tensor_engine._calls import fetch, gradients, propagation, to_port
from monarch.tensor_engine._calls.arguments import Arguments
from monarch.tensor_engine._calls.fetch import Future
from monarch.tensor_engine._calls.propagation import Prediction
from monarch.tensor_engine._objects.opaque import OpaqueRef
from monarch.tensor_engine._objects.tensor import Tensor
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.issuing import issue, refuse_fetch
from monarch.tensor_engine._values.sites import EngineMesh, Site
from monarch.tensor_engine._values.state import locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.commands import KEEP, CallFunction, detached

# cloudpickle copies a class whose module is not loaded, and `Remote` bears the name of this alias.
importlib.import_module("monarch.common.remote")

_FOR_GRADIENTS: Final = (
    "For gradients, use monarch.remote(..., differentiable=True) or OpaqueModule."
)


class _ByName:
    """Unpickles as the function that it names."""

    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """On a mock mesh, nothing is unpickled."""
        return _resolve(self.path)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return _resolve, (self.path,)


def _resolve(path: str) -> Any:
    found = pkgutil.resolve_name(path)
    return _resolve(found) if isinstance(found := _unwrap(found), str) else found


def _unwrap(sent: Any) -> Any:
    return sent._function if isinstance(sent, Remote) else sent


def _by_dotted_name(target: object) -> object:
    return _ByName(target) if isinstance(target, str) else None


def _by_op_name(target: object) -> object:
    is_op = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return _ByName(f"torch:ops.{target}") if is_op else None


def _by_import(target: Any) -> object:
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", None)
    if module in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return None
    try:
        found = functools.reduce(getattr, name.split("."), sys.modules[module])  # type: ignore[index,union-attr]
    except (KeyError, AttributeError):
        return None
    return _ByName(f"{module}:{name}") if _unwrap(found) is target else None


def _by_value(target: object) -> object:
    return target if callable(target) else None


# Each gives something that unpickles as the function, or None to leave it to the next.
function_resolvers: list[Callable[[Any], object]] = [
    _by_dotted_name,
    _by_op_name,
    _by_import,
    _by_value,
]


def sendable(function: Any) -> object:
    for resolve in function_resolvers:
        if (found := resolve(function)) is not None:
            return found
    raise TypeError(f"expected a function or its dotted name, not {function!r}")


@public("monarch.common.remote")
class Remote:
    """A function that runs on the ranks of a mesh, with each rank's own tensors. `monarch.remote`
    makes one.

    Calling it returns Tensors at once. `call`, `call_one`, `choose` and `stream` bring the actual
    values back instead. Those and `broadcast` raise ValueError unless a mesh is active that is the
    Tensors' own or a slice of it.

    Args:
        function: As for `remote`.
        propagate: As for `remote`.
        name: What errors and traces call it. The default is the function's name.
        differentiable: As for `remote`.
    """

    def __init__(
        self,
        function: Any,
        propagate: Any = None,
        name: str | None = None,
        *,
        differentiable: bool = False,
    ) -> None:
        function = _unwrap(function)
        _check_options(propagate, differentiable)
        sendable(function)
        if callable(function):
            functools.update_wrapper(self, function, updated=())
        self._function = function
        self._propagate = propagate
        self._differentiable = differentiable
        self._name = name or getattr(function, "__name__", None) or str(function)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.rref(*args, **kwargs)

    def rref(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function on the mesh of its first Tensor, or else on the active one. Calling the
        `Remote` itself does the same.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            Its predicted result, in which each tensor is a Tensor that stays on the mesh.

        Raises:
            TypeError: There is no Tensor and no active mesh, or a Tensor cannot be used there.
        """
        site, arguments = self._load(args, kwargs)
        arguments.check(site, site.mesh)
        if self._differentiable and (sources := gradients.sources_among(arguments.values)):
            return self._with_gradients(sources, arguments, args, kwargs)
        prediction = self._predict_mutation(site, arguments, args, kwargs)
        if self._propagate in (None, "cached"):
            if site.engine.is_mock:
                function = _resolve(it) if isinstance(it := self._function, str) else it
                prediction = propagation.by_propagator(function, site, arguments, args, kwargs)
            else:
                prediction = propagation.by_trial(site, arguments)
        gradients.warn_if_cut(arguments, prediction, _FOR_GRADIENTS)
        return _issue_call(site, arguments, prediction)

    def call(self, /, *args: Any, **kwargs: Any) -> Future[ValueMesh[Any]]:
        """Runs the function on every rank of the active mesh, and fetches the results.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of a `ValueMesh` with each rank's result.
        """
        ranks = self._active()
        build = functools.partial(ValueMesh, Shape.from_sizes(ranks.extent))
        return self._gather(lambda _: ranks, args, kwargs, build, fails_fast=True)

    def call_one(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs the function on the only rank of the active mesh, and fetches the result.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of the result.

        Raises:
            ValueError: The active mesh has more than one rank.
        """
        ranks = self._active()
        if len(ranks) != 1:
            raise ValueError(f"call_one needs an active mesh of one rank, not {ranks}")
        return self._gather(lambda _: ranks, args, kwargs, fetch.only)

    def choose(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs the function on a random rank of the active mesh, and fetches the result.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            A Future of the result.
        """
        ranks = self._active()

        def one(mesh: EngineMesh) -> EngineMesh:
            rank = ranks._engine.client.random.choice(ranks._shape.ranks())
            return ranks.slice(**ranks._shape.coordinates(rank)) if mesh._includes(ranks) else ranks

        return self._gather(one, args, kwargs, fetch.only)

    def stream(self, /, *args: Any, **kwargs: Any) -> ValueStream[Any]:
        """Runs the function on every rank of the active mesh, and fetches each result separately.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            An iterable with a Future for each rank, in the order in which the results arrive.
        """
        refuse_fetch("stream")
        ranks = self._active()
        site, arguments, prediction = self._narrow(lambda _: ranks, args, kwargs)
        return fetch.stream(site, arguments, prediction.mutated)

    def broadcast(self, /, *args: Any, **kwargs: Any) -> None:
        """Runs the function on every rank of the active mesh, and discards the results.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.
        """
        ranks = self._active()
        site, arguments, prediction = self._narrow(lambda _: ranks, args, kwargs)
        _issue_call(site, arguments, Prediction(None, prediction.mutated))

    def call_on_shard_and_fetch(
        self, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
    ) -> Future[Any]:
        """Runs the function on one rank of its Tensors' mesh, or else of the active one.

        Args:
            *args: The function's arguments.
            shard: The rank's coordinate in every dimension. The default is the first rank.
            **kwargs: The function's keyword arguments.

        Returns:
            A Future of the result.

        Raises:
            KeyError: A coordinate is for a dimension that the mesh lacks.
            ValueError: There are coordinates for only some dimensions.
        """
        choose = functools.partial(fetch.shard_of, coordinates=dict(shard or {}))
        return self._gather(choose, args, kwargs, fetch.only)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (sendable(self._function), "inspect")

    def __repr__(self) -> str:
        return f"<remote {self._name}>"

    def _send_to_port(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], port: Any, selection: Any
    ) -> None:
        """`monarch.actor.send`, for a remote function."""
        ranks = self._active()
        positions = to_port.selected(ranks, selection)
        if len(positions) < len(ranks):
            ranks = ranks.slice(**ranks._shape.coordinates(ranks._shape.ndslice[positions[0]]))
        if port is None:
            site, arguments, prediction = self._narrow(lambda _: ranks, args, kwargs)
            _issue_call(site, arguments, Prediction(None, prediction.mutated))
        else:
            forwarder = to_port.forwarder(ranks, port)
            results = self._gather(lambda _: ranks, args, kwargs, list, fails_fast=True)
            forwarder.add(results, positions, port)

    def _with_gradients(
        self, sources: list[Any], arguments: Arguments, args: Any, kwargs: Any
    ) -> Any:
        def predict(_: object, __: object, args: Any, kwargs: Any) -> Any:
            result = self._propagate(*args, **kwargs)
            return tree_map_only(torch.Tensor, torch.empty_like, result), OpaqueRef()

        propagate = predict if callable(self._propagate) else self._propagate
        forward = Remote(gradients.forward, propagate, self._name)
        function = sendable(self._function)
        graph = gradients.RemoteGraph(self._name, Remote, arguments.groups)
        return graph.record(lambda: forward(sources, function, args, kwargs), sources)

    def _active(self) -> EngineMesh:
        if state.mesh is None:
            raise ValueError(f"an adverb of {self._name} runs on the active mesh, and none is")
        return state.mesh

    def _load(self, args: Any, kwargs: Any) -> tuple[Site, Arguments]:
        placed = [
            it for it in tree_leaves((args, kwargs)) if isinstance(it, RemoteValue | torch.Tensor)
        ]
        first = next((it for it in placed if isinstance(it, RemoteValue)), None)
        mesh = state.mesh if first is None else first._handle.storage.site.mesh
        if mesh is None:
            raise TypeError(f"{self._name} has nowhere to run: no active mesh, and no Tensor")
        site = mesh._site(state.stream)
        misuse.check(self._name, placed, site)
        dumps = site.engine.client.serializer.dumps
        return site, Arguments(self._name, lambda: dumps((sendable(self._function), args, kwargs)))

    def _predict_mutation(
        self, site: Site, arguments: Arguments, args: Any, kwargs: Any
    ) -> Prediction:
        if self._propagate == "mocked":
            raise NotImplementedError(
                f'{self._name} has propagate="mocked", which is not offered. Give a function that'
                " returns tensors of the result's form, or leave propagate out."
            )
        if not callable(self._propagate):
            return Prediction()
        prediction = propagation.by_propagator(self._propagate, site, arguments, args, kwargs)
        arguments.check(site, site.mesh, prediction.mutated)
        return prediction

    def _narrow(
        self, choose: Callable[[EngineMesh], EngineMesh], args: Any, kwargs: Any
    ) -> tuple[Site, Arguments, Prediction]:
        site, arguments = self._load(args, kwargs)
        ranks = choose(site.mesh)
        if not site.mesh._includes(ranks):
            raise ValueError(
                f"the active mesh, {ranks}, is neither the mesh of {self._name}'s Tensors,"
                f" {site.mesh}, nor a slice of it"
            )
        arguments.check(site, ranks)
        prediction = self._predict_mutation(site, arguments, args, kwargs)
        prediction.written(arguments)
        if self._propagate in (None, "cached"):
            arguments.may_be_written()
        return ranks._site(site.stream), arguments, prediction

    def _gather(
        self,
        choose: Callable[[EngineMesh], EngineMesh],
        args: Any,
        kwargs: Any,
        build: Callable[[list[Any]], Any],
        fails_fast: bool = False,
    ) -> Future[Any]:
        refuse_fetch("fetching")
        site, arguments, prediction = self._narrow(choose, args, kwargs)
        if not site.engine.is_mock:
            return fetch.gather(site, arguments, prediction.mutated, build, fails_fast)
        value = _zeros(args[0]) if self._function is _identity else None
        return Future(resolved(Threads(), None), lambda _: build([value] * len(site.mesh)))


def _check_options(propagate: object, differentiable: object) -> None:
    propagation.check_mode(propagate)
    if not isinstance(differentiable, bool):
        raise TypeError(f"differentiable must be True or False, not {differentiable!r}")
    if differentiable and propagate == "inspect":
        raise ValueError('a function with propagate="inspect" has no result to differentiate')


def _issue_call(site: Site, arguments: Arguments, prediction: Prediction) -> Any:
    outputs, result = prediction.realize(site, arguments)
    task = arguments.task(prediction.outputs, prediction.mutated)
    site.engine.weigh(size_of(arguments.payload))
    written = prediction.written(arguments)
    issue(
        site,
        CallFunction,
        arguments.handles,
        outputs,
        written,
        task,
        KEEP,
        detached(arguments.payload),
    )
    return result


def _zeros(tree: Any) -> Any:
    with locally():
        return tree_map_only(Tensor, lambda t: torch.zeros(t.shape, dtype=t.dtype), tree)


def remote(function: Any = None, *, propagate: Any = None, differentiable: bool = False) -> Any:
    """Wraps a function so that calling it runs it on every rank of a mesh, with that rank's
    tensors. It is also a decorator.

    Args:
        function: A callable, an aten op, or a dotted name that only the workers import.
        propagate: How the script learns the form of the result. A function is run in the script on
            the same arguments, without data. None or "cached" waits for a trial run on the first
            rank, for each new form of the arguments. "inspect" means that the result is None, and
            that nothing is written.
        differentiable: Whether gradients flow through a call, by each rank's own autograd. If not,
            a call warns when it makes floating-point Tensors from one that requires grad.

    Returns:
        A `Remote`; or without `function`, a decorator that makes one.

    Raises:
        TypeError: `function` is neither callable nor a name.
        ValueError: `propagate` is neither callable nor a known mode, or is "inspect" for a
            differentiable function.
    """
    if function is None:
        _check_options(propagate, differentiable)
        return functools.partial(Remote, propagate=propagate, differentiable=differentiable)
    return Remote(function, propagate, differentiable=differentiable)


def _identity(value: Any) -> Any:
    """Returns its argument, `value`."""
    return value


remote_identity = Remote(_identity, propagate=_identity)


def call_on_shard_and_fetch(
    function: Any, /, *args: Any, shard: Mapping[str, int] | None = None, **kwargs: Any
) -> Future[Any]:
    """Runs a function on one rank of its Tensors' mesh, or else of the active one, and fetches the
    result.

    Args:
        function: A `Remote`, or anything that `remote` takes.
        *args: The function's arguments.
        shard: The rank's coordinate in every dimension. The default is the first rank.
        **kwargs: The function's keyword arguments.

    Returns:
        A Future of the result.

    Raises:
        KeyError: A coordinate is for a dimension that the mesh lacks.
        ValueError: There are coordinates for only some dimensions.
    """
    wrapped = function if isinstance(function, Remote) else Remote(function)
    return wrapped.call_on_shard_and_fetch(*args, shard=shard, **kwargs)

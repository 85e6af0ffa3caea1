"""Gradients through a user's code on the ranks.

Autograd runs on the controller, so it sees nothing of what a remote function does. A differentiable
call leaves each rank's own graph in an OpaqueRef, and is one node of the controller's graph, whose
backward is a second call. Any other call that cuts a graph says so.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._calls.arguments import Arguments
from monarch.tensor_engine._calls.propagation import Prediction
from monarch.tensor_engine._objects.opaque import OpaqueRef
from monarch.tensor_engine._objects.tensor import Tensor
from monarch.tensor_engine._rank.tensors import storage_id
from monarch.tensor_engine._wire.trees import in_order

_NO_SECOND_ORDER: Final = (
    "{} has no second derivative, which create_graph=True asks for. Write it with ops on Tensors,"
    " or as a torch.autograd.Function whose backward is differentiable."
)

# These run on the ranks.


def forward(sources: Sequence[Any], function: Any, args: Any, kwargs: Any) -> Any:
    """Each source is also somewhere in the function or its arguments, as the same object."""
    for source in sources:
        source.requires_grad_()
    with torch.enable_grad():
        result = unshared(function(*args, **kwargs), [*sources, *_tensors_in((args, kwargs))])
    return with_graph(result, sources)


def with_graph(result: Any, sources: Sequence[Any]) -> tuple[Any, OpaqueRef]:
    return result, OpaqueRef((in_order(result, (torch.Tensor,)), sources))


def unshared(result: Any, others: Sequence[Any]) -> Any:
    """The controller takes each output to have memory of its own."""
    taken = set(map(storage_id, others))

    def own(tensor: Any) -> Any:
        tensor = tensor.clone() if storage_id(tensor) in taken else tensor
        taken.add(storage_id(tensor))
        return tensor

    return tree_map_only(torch.Tensor, own, result)


def _backward(graph: OpaqueRef, grads: Sequence[Any], retains: bool, groups: object) -> list[Any]:
    """The graph may have collectives, so the call is given the forward's process groups."""
    outputs, sources = graph.value
    pairs = [
        (o, g) for o, g in zip(outputs, grads, strict=True) if o.requires_grad and g is not None
    ]
    found: Any = [None] * len(sources)
    if pairs:
        roots, root_grads = zip(*pairs, strict=True)
        found = torch.autograd.grad(roots, sources, root_grads, retains, allow_unused=True)
    # Fresh copies, as autograd may give one tensor for several sources.
    return [
        torch.zeros_like(source) if grad is None else grad.clone()
        for source, grad in zip(sources, found, strict=True)
    ]


# These run on the controller.


def _tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _is_inexact(dtype: Any) -> bool:
    return bool(dtype.is_floating_point or dtype.is_complex)


def sources_among(values: Sequence[Any]) -> list[Any]:
    """Those that autograd would follow."""
    if not torch.is_grad_enabled():
        return []
    with torch._C.DisableTorchFunction():
        return [it for it in values if isinstance(it, Tensor) and it.requires_grad]


def warn_if_cut(arguments: Arguments, prediction: Prediction, remedy: str) -> None:
    if not sources_among(arguments.values):
        return
    written = [arguments.values[index] for index in prediction.mutated]
    # To write a parameter is to update it, and not to compute with it.
    results = [it for it in written if not (sources_among([it]) and it.is_leaf)]  # type: ignore[attr-defined]
    layouts = [it._handle.layout for it in results] + [it.layout for it in prediction.outputs]
    if any(layout is not None and _is_inexact(layout.dtype) for layout in layouts):
        warnings.warn(
            f"{arguments.name} was given a Tensor that requires grad, and no gradient will flow"
            f" back through it. {remedy} If none is wanted, detach it or use torch.no_grad().",
            stacklevel=_stacks.level_of_user(),
        )


class RemoteGraph:
    """One call whose graph stays on the ranks.

    `remote` makes a remote function from a function, its propagator and its name. With `is_strict`,
    asking for a second derivative is an error and not a warning, and a backward pass frees the
    ranks' graph unless it is told to retain it.
    """

    def __init__(
        self,
        name: str,
        remote: Callable[..., Any],
        groups: Sequence[Any] = (),
        is_strict: bool = True,
    ) -> None:
        self._name = name
        self._remote = remote
        self._groups = groups
        self._is_strict = is_strict

    def record(self, call: Callable[[], Any], sources: Sequence[Any]) -> Any:
        """`call` returns what `with_graph` does, for the same sources."""
        self._layouts = [source._handle.layout for source in sources]
        results = []

        def run() -> list[Any]:
            result, self._graph = call()
            results.append(result)
            return in_order(result, (torch.Tensor,))

        outputs = _Node.apply(self, run, *sources)
        made = dict(zip(map(id, in_order(results[0], (torch.Tensor,))), outputs, strict=True))
        return tree_map_only(torch.Tensor, lambda it: made[id(it)], results[0])

    def backward(self, grads: Sequence[Any]) -> list[Any]:
        if torch.is_grad_enabled():
            if self._is_strict:
                raise NotImplementedError(_NO_SECOND_ORDER.format(self._name))
            warnings.warn(_NO_SECOND_ORDER.format(self._name), stacklevel=_stacks.level_of_user())

        def propagate(*_: object) -> list[Any]:
            return [
                torch.empty(it.shape, dtype=it.dtype, device="cuda" if it.cuda else "cpu")
                for it in self._layouts
            ]

        retains = not self._is_strict or torch._C._autograd._get_current_graph_task_keep_graph()
        call = self._remote(_backward, propagate, f"{self._name}.backward")
        with torch.no_grad():
            found: list[Any] = call(self._graph, grads, retains, self._groups)
        return found


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, graph: RemoteGraph, run: Callable[[], Any], *sources: Any) -> Any:
        outputs, ctx.graph = run(), graph
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(it for it in outputs if not _is_inexact(it.dtype)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, *ctx.graph.backward(grads)

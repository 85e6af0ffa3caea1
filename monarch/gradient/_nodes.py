"""Running one backward node by hand: what torch's engine does around it, less the hooks."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
import torch.utils.checkpoint
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge

from monarch.gradient._graph import Edge

# Their saved tensors are out of sight, and they may wrap a custom function.
_OPAQUE_NODES = ("CopySlices", "CppFunction")


class _Call(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, work: list[Callable[[], None]]) -> torch.Tensor:
        ctx.work = work
        return leaf.clone()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[None, None]:
        ctx.work.pop()()
        return None, None


class AutogradEngine:
    """Runs our code inside a backward pass of torch's, over a graph of one dummy node.

    A built-in node asks the running pass which of its outputs are wanted, and skips the others.
    """

    def __init__(self) -> None:
        self._work: list[Callable[[], None]] = []
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            self._leaf = torch.zeros((), device="cpu", requires_grad=True)
            self._root = _Call.apply(self._leaf, self._work)
        # Checkpoints recompute once for each pass, or for each group of passes (torch 2.10 on).
        group = getattr(torch.utils.checkpoint, "GraphExecGroup", None)
        self._group: Any = group and group()

    def run(self, work: Callable[[], None], node: Any, wanted: Iterable[Edge]) -> None:
        inputs: tuple[Any, ...] = ()
        # Custom functions never ask, and a re-entrant checkpoint refuses a pass that has inputs.
        if not isinstance(node, BackwardCFunction):
            inputs = (self._leaf, *(GradientEdge(vertex.node, nr) for vertex, nr in wanted))
        joins_group = self._group is not None and self._group._get_current_group() is None
        self._work.append(work)
        with self._group if joins_group else contextlib.nullcontext():
            # Not `torch.autograd.grad`: function modes would be off for as long as it ran.
            torch.autograd.Variable._execution_engine.run_backward(
                (self._root,),
                (self._leaf,),
                keep_graph=False,
                create_graph=False,
                inputs=inputs,
                allow_unreachable=True,
                accumulate_grad=not inputs,
            )


def call(node: Any, grads: list[torch.Tensor | None]) -> Sequence[torch.Tensor | None]:
    """One result for each of `node.next_functions`."""
    if isinstance(node, BackwardCFunction):
        return _call_custom(node, grads)
    results = node(*grads)
    return results if isinstance(results, tuple) else (results,)


def _call_custom(node: Any, grads: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    results = node.apply(*_with_zeros(grads, node._input_metadata))
    results = results if isinstance(results, tuple) else (results,)
    needs_grad = node.needs_input_grad
    if len(results) < len(needs_grad) or any(r is not None for r in results[len(needs_grad) :]):
        raise RuntimeError(
            f"{node.name()} returned {len(results)} gradients for {len(needs_grad)} arguments"
        )
    # There is a result for each argument, but a next function only for each tensor.
    needed = (result for result, needs in zip(results, needs_grad, strict=False) if needs)
    return [None if receiver is None else next(needed) for receiver, _ in node.next_functions]


def _with_zeros(grads: list[torch.Tensor | None], metadata: Sequence[Any]) -> list[torch.Tensor]:
    # A neighbour knows the device that a tensor subclass claims; the metadata does not.
    present = {m.device: grad for grad, m in zip(grads, metadata, strict=True) if grad is not None}

    def zeros(like: Any) -> torch.Tensor:
        if like.device in present:
            return present[like.device].new_zeros(like.shape, dtype=like.dtype)
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)

    return [zeros(m) if grad is None else grad for grad, m in zip(grads, metadata, strict=True)]


def conform(grad: Any, edge: Edge, sender: Any) -> torch.Tensor:
    """Undoes the broadcasting and type promotion of the forward op."""
    if not isinstance(grad, torch.Tensor):
        raise TypeError(f"{sender.name()} returned a {type(grad).__name__} as a gradient")
    expected = edge.vertex.node._input_metadata[edge.input_nr]
    if not expected.is_nested_tensor and grad.shape != (shape := torch.Size(expected.shape)):
        sizes = zip(reversed(shape), reversed(grad.shape), strict=False)
        if len(shape) > grad.dim() or any(size not in (1, got) for size, got in sizes):
            raise RuntimeError(
                f"{sender.name()} returned a gradient of shape {list(grad.shape)}"
                f" for a tensor of shape {list(shape)}"
            )
        grad = grad.sum_to_size(shape)
    if grad.dtype != expected.dtype:
        grad = grad.to(expected.dtype)
    if grad.dim() == 0 and _true_device(grad) != expected.device:
        grad = grad.to(expected.device)
    return grad


def _true_device(tensor: torch.Tensor) -> torch.device:
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


def runs_once(node: Any) -> bool:
    """Whether all that is needed of `node` must come from one call."""
    return (
        isinstance(node, BackwardCFunction)
        or type(node).__name__ in _OPAQUE_NODES
        # Checkpointing and offloading may hand a saved tensor back only once.
        or any(getattr(saved, "unpack_hook", None) for saved in _saved_tensors(node))
    )


def release(node: Any) -> None:
    """Frees what `node` saved. Call it inside `Engine.run`."""
    if isinstance(node, BackwardCFunction):
        node.maybe_clear_saved_tensors()
        return
    for saved in _saved_tensors(node):
        # Refused if nothing was saved there, or if it has hooks, whose owner then frees it.
        with contextlib.suppress(RuntimeError):
            saved.register_hooks(_discard, _refuse)


def _discard(_: torch.Tensor) -> None:
    return None


def _refuse(_: None) -> NoReturn:
    raise RuntimeError(
        "Trying to backward through the graph a second time: a gradient generator has already"
        " freed the tensors that it saved. Run the forward pass again."
    )


def _saved_tensors(node: Any) -> list[Any]:
    found: list[Any] = []
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        saved = getattr(node, name)
        found.extend(saved if isinstance(saved, tuple) else [saved])
    return [saved for saved in found if saved is not None]


@cache
def _saved_names(node_type: type) -> list[str]:
    return [name for name in dir(node_type) if name.startswith("_raw_saved_")]

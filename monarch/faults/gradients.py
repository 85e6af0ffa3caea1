"""The stand-in through which `BadGradient` strikes a backward pass, on either backend."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from monarch.faults.files import StandIn


def torch_stand_in(
    torch: Any, is_struck: Callable[[bool], bool], inner: Callable[..., Any] | None = None
) -> StandIn:
    """It is beneath `backward` and `grad`, which torch function modes know by their identity.

    `is_struck(False)` asks whether a fault is waiting, and `is_struck(True)` takes it.
    `inner` is another stand-in in the same place, which this one then calls.
    """
    original = torch.autograd._engine_run_backward
    run = inner or original

    @functools.wraps(original)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_struck(False):
            return run(outputs, *args, **kwargs)
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs")
        victim = _victim(torch, outputs, inputs, kwargs.get("accumulate_grad", False))
        if victim is None or not is_struck(True):
            return run(outputs, *args, **kwargs)
        # A hook runs before DDP or FSDP sees the gradient, which is where a real NaN comes from.
        hook = victim.register_hook(functools.partial(_spoil, torch))
        try:
            return run(outputs, *args, **kwargs)
        finally:
            hook.remove()

    return torch.autograd, "_engine_run_backward", original, run_backward


def _tensors(torch: Any, given: Any) -> list[Any]:
    return [tensor for tensor in given if isinstance(tensor, torch.Tensor)]


def _victim(torch: Any, outputs: Any, inputs: Any, accumulates: bool) -> Any:
    """A parameter that this pass reaches. With none, a later pass may be the one that trains."""
    roots = _tensors(torch, outputs)
    nodes = list(_nodes(roots))
    leaves = _tensors(torch, inputs or ()) or [
        *(root for root in roots if root.requires_grad and root.grad_fn is None),
        *(node.variable for node in nodes if hasattr(node, "variable")),
    ]
    if parameters := [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)]:
        return parameters[0]
    has_inner_pass = any("Checkpoint" in node.name() for node in nodes)
    return leaves[0] if leaves and accumulates and not has_inner_pass else None


def _nodes(roots: list[Any]) -> Iterator[Any]:
    """Nearest first."""
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)


def _spoil(torch: Any, gradient: Any) -> Any:
    if gradient is None:
        return None
    if type(gradient) is not torch.Tensor or gradient.is_sparse or not gradient.numel():
        return gradient * math.nan
    spoiled = gradient.clone()
    spoiled[(0,) * gradient.dim()] = math.nan
    return spoiled

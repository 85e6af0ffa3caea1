"""The stand-in through which `BadGradient` strikes a backward pass, on either backend."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from monarch.faults.files import StandIn


def torch_stand_in(
    torch: Any, is_struck: Callable[[], bool], inner: Callable[..., Any] | None = None
) -> StandIn:
    """It is beneath `backward` and `grad`, which torch function modes know by their identity.

    `inner` is another stand-in in the same place, which this one then calls.
    """
    original = torch.autograd._engine_run_backward
    run = inner or original

    @functools.wraps(original)
    def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not is_struck():
            return run(outputs, *args, **kwargs)
        inputs = args[3] if len(args) > 3 else kwargs.get("inputs")
        leaves = _tensors(torch, inputs or ()) or list(_leaves(_tensors(torch, outputs)))
        # A hook runs before DDP or FSDP sees the gradient, which is where a real NaN comes from.
        victims = [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)] or leaves
        hooks = [leaf.register_hook(functools.partial(_spoil, torch)) for leaf in victims[:1]]
        try:
            return run(outputs, *args, **kwargs)
        finally:
            for hook in hooks:
                hook.remove()

    return torch.autograd, "_engine_run_backward", original, run_backward


def _tensors(torch: Any, given: Any) -> list[Any]:
    return [tensor for tensor in given if isinstance(tensor, torch.Tensor)]


def _leaves(roots: list[Any]) -> Iterator[Any]:
    """The tensors that get gradients, nearest first."""
    yield from (root for root in roots if root.requires_grad and root.grad_fn is None)
    nodes = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        if hasattr(node, "variable"):
            yield node.variable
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

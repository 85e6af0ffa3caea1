"""Gradient generators whose nodes run under the mesh and stream of their forward."""

from collections.abc import Iterator
from typing import Any

import torch

from monarch._public import public
from monarch.gradient._generator import GradientGenerator
from monarch.gradient._graph import Differentiable, as_list
from monarch.gradient._trees import Template, take_tensors
from monarch.tensor_engine._objects import forward_context
from monarch.tensor_engine._objects.mesh import no_mesh
from monarch.tensor_engine._objects.tensor import Tensor


def grad_generator(
    roots: Any = (), with_respect_to: Any = (), grad_roots: Any = ()
) -> GradientGenerator:
    """Yields the gradients that `torch.autograd.grad` would return, and does only the work for one
    more at each step.

    Each node runs under the mesh and stream that were active in its forward.

    Args:
        roots: The tensor or `GradientEdge` to differentiate, or a sequence of them.
        with_respect_to: The targets, likewise, in the order in which to yield their gradients.
        grad_roots: The roots' own gradients. Any that is missing or None is ones.

    Returns:
        A `GradientGenerator`. It yields None for a target that no root depends on.

    Raises:
        TypeError: A root or target is neither a tensor nor a `GradientEdge`.
        RuntimeError: A tensor does not require grad, or a root's gradient has the wrong shape.
    """
    roots, targets = as_list(roots, "roots"), as_list(with_respect_to, "with_respect_to")
    tensors = [it for it in (*roots, *targets) if isinstance(it, torch.Tensor)]
    # An ordinary graph may span threads, whose nodes' numbers mean nothing on this one.
    is_local = tensors and not any(isinstance(it, Tensor) for it in tensors)
    return GradientGenerator(
        roots,
        targets,
        [] if grad_roots is None else as_list(grad_roots, "grad_roots"),
        (lambda _: no_mesh.activate()) if is_local else forward_context.restore,
    )


@public("monarch.gradient")
class GradGenerator:
    """Collects roots and trees of targets during a forward pass. Iterating it yields a tree of
    gradients for each tree, the last first, as a backward pass reaches them.
    """

    def __init__(self) -> None:
        self._roots: list[Differentiable] = []
        self._grad_roots: list[torch.Tensor | None] = []
        self._targets: list[Differentiable] = []
        self._trees: list[Template] = []

    def root(self, r: Differentiable, grad: torch.Tensor | None = None) -> None:
        """Adds something to differentiate, such as a loss.

        Args:
            r: A tensor or a `GradientEdge`.
            grad: Its own gradient. The default is ones.
        """
        self._roots.append(r)
        self._grad_roots.append(grad)

    def grad(self, tree: Any) -> None:
        """Asks for the gradients of some tensors, which one step of the iteration will yield.

        Args:
            tree: Tensors or `GradientEdge`s, in lists, tuples and dicts. The gradients come in the
                same structure.
        """
        targets, template = take_tensors(tree, Differentiable)
        self._targets += targets
        self._trees.append(template)

    def __iter__(self) -> Iterator[Any]:
        gradients = grad_generator(self._roots, self._targets[::-1], self._grad_roots)
        return (
            tree.fill([next(gradients) for _ in tree.holes][::-1]) for tree in self._trees[::-1]
        )

"""A Tensor's methods for communication, as functions over trees of Tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._objects.tensor import MeshSliceTensor, Tensor
from monarch.tensor_engine._values import misuse


def _over(tree: Any, what: str, action: Callable[[Any], Any], *kinds: type) -> Any:
    def one(leaf: Any) -> Any:
        if isinstance(leaf, (Tensor, *kinds)):
            return action(leaf)
        if isinstance(leaf, torch.Tensor):
            misuse.check(what, [leaf], None)
        return leaf

    return tree_map(one, tree)


def reduce(tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls `Tensor.reduce` on each Tensor in a tree of lists, tuples and dicts.

    Args:
        tensors: The tree.
        *args: Passed to each call.
        **kwargs: Passed to each call.

    Returns:
        The tree, with each Tensor replaced by its result.

    Raises:
        TypeError: The tree has an ordinary tensor. The errors of `Tensor.reduce` apply too.
    """
    return _over(tensors, "reduce", lambda tensor: tensor.reduce(*args, **kwargs))


def reduce_(tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Reduces each Tensor in a tree of lists, tuples and dicts in place, with `Tensor.reduce_`.

    Args:
        tensors: The tree.
        *args: Passed to each call.
        **kwargs: Passed to each call.

    Returns:
        The tree, with an alias in place of each Tensor.

    Raises:
        TypeError: The tree has an ordinary tensor. The errors of `Tensor.reduce_` apply too.
    """
    return _over(tensors, "reduce_", lambda tensor: tensor.reduce_(*args, **kwargs))


def to_mesh(tensors: Any, mesh: Any, stream: Stream | None = None) -> Any:
    """Copies each Tensor in a tree of lists, tuples and dicts to another mesh.

    Args:
        tensors: The tree. It may also hold results of `slice_mesh`.
        mesh: The target, a `DeviceMesh` or a `ProcMesh`.
        stream: The stream that the copies belong to. The default is the active one.

    Returns:
        The tree, with each Tensor replaced by its copy.

    Raises:
        TypeError: The tree has an ordinary tensor. The errors of `Tensor.to_mesh` apply too.
    """
    return _over(tensors, "to_mesh", lambda tensor: tensor.to_mesh(mesh, stream), MeshSliceTensor)


def slice_mesh(tensors: Any, /, **dims: int | slice) -> Any:
    """Picks the ranks that a following `to_mesh` will send from, for each Tensor in a tree.

    Args:
        tensors: A tree of lists, tuples and dicts.
        **dims: For a dimension's name, an int, which removes it, or a slice, which keeps it.

    Returns:
        A tree to give to `to_mesh`.

    Raises:
        TypeError: The tree has an ordinary tensor.
    """
    return _over(tensors, "slice_mesh", lambda tensor: tensor.slice_mesh(**dims))

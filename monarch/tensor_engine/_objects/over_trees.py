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
    """`Tensor.reduce` on each Tensor of a tree."""
    return _over(tensors, "reduce", lambda tensor: tensor.reduce(*args, **kwargs))


def reduce_(tensors: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.reduce_` on each Tensor of a tree."""
    return _over(tensors, "reduce_", lambda tensor: tensor.reduce_(*args, **kwargs))


def to_mesh(tensors: Any, mesh: Any, stream: Stream | None = None) -> Any:
    """`Tensor.to_mesh` on each Tensor of a tree."""
    return _over(tensors, "to_mesh", lambda tensor: tensor.to_mesh(mesh, stream), MeshSliceTensor)


def slice_mesh(tensors: Any, /, **dims: int | slice) -> Any:
    """`Tensor.slice_mesh` on each Tensor of a tree."""
    return _over(tensors, "slice_mesh", lambda tensor: tensor.slice_mesh(**dims))

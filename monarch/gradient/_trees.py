"""Taking the tensors out of a tree, and putting others in their places."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree


class Template(NamedTuple):
    spec: Any
    leaves: list[Any]
    holes: list[int]

    def fill(self, values: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for hole, value in zip(self.holes, values, strict=True):
            leaves[hole] = value
        return pytree.tree_unflatten(leaves, self.spec)


def take_tensors(tree: Any, kind: Any = torch.Tensor) -> tuple[list[Any], Template]:
    leaves, spec = pytree.tree_flatten(tree, is_leaf=lambda value: isinstance(value, kind))
    holes = [index for index, leaf in enumerate(leaves) if isinstance(leaf, kind)]
    others = [None if isinstance(leaf, kind) else leaf for leaf in leaves]
    return [leaves[hole] for hole in holes], Template(spec, others, holes)

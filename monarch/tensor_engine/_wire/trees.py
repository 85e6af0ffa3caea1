"""A function's result, with each tensor in it replaced by a description."""

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from monarch.tensor_engine._wire.layout import Predicted


class Opaque:
    """A leaf of a result that is no tensor, and stays on its rank all the same."""


class Described:
    def __init__(self, predicted: Predicted) -> None:
        self.predicted = predicted


def describe(tree: Any, kinds: tuple[type, ...], predict: Callable[[Any], Predicted]) -> Any:
    return tree_map(lambda it: Described(predict(it)) if isinstance(it, kinds) else it, tree)


def in_order(tree: Any, kinds: tuple[type, ...]) -> list[Any]:
    """Its leaves of those kinds, in an order that does not depend on how its dicts were built."""
    if isinstance(tree, kinds):
        return [tree]
    if isinstance(tree, dict):
        parts = [tree[key] for key in sorted(tree, key=repr)]
    elif isinstance(tree, list | tuple):
        parts = list(tree)
    else:
        parts = tree_leaves(tree, is_leaf=lambda part: part is not tree)
    return [leaf for part in parts if part is not tree for leaf in in_order(part, kinds)]


def flatten(tree: Any, cond: Callable[[Any], bool]) -> tuple[list[Any], Callable[[Any], Any]]:
    """Picks some leaves out of a tree of lists, tuples and dicts.

    Args:
        tree: The tree.
        cond: Takes a leaf, and says whether to pick it.

    Returns:
        The picked leaves, and a function that takes as many values and rebuilds the tree with those
        in their places.
    """
    leaves, structure = tree_flatten(tree)
    chosen = [index for index, leaf in enumerate(leaves) if cond(leaf)]
    others = {index: leaves[index] for index in set(range(len(leaves))).difference(chosen)}

    def unflatten(values: Any) -> Any:
        every = others | dict(zip(chosen, values, strict=True))
        return tree_unflatten([every[index] for index in range(len(every))], structure)

    return [leaves[index] for index in chosen], unflatten

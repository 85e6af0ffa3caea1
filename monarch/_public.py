"""Gives a public class the name of the module that users import it from."""

from collections.abc import Callable
from typing import TypeVar

C = TypeVar("C", bound=type)


def public(module: str) -> Callable[[C], C]:
    """Makes reprs, tracebacks, pickles and saved plans name the class as `module.Name`.

    They would otherwise name the private file that defines it, and that file may move.
    """

    def publish(cls: C) -> C:
        cls.__module__ = module
        return cls

    return publish

"""Wrapping the few functions of torch that no mode gets to see."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from monarch.runtime.proc.pickling import displaced
from monarch.tensor_engine._values.sites import EngineMesh
from monarch.tensor_engine._values.state import state


def wrap(name: str, wrapper: Callable[..., Any], *owners: Any) -> None:
    """`wrapper` takes the original, and then its arguments.

    Never wrap what the simulator replaces: it puts its own original back when it closes.
    """
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    for owner in owners:
        setattr(owner, name, wrapped)
    if isinstance(owners[0], ModuleType):  # either still travels by its name
        for form in (original, wrapped):
            displaced.setdefault(id(form), (getattr, (owners[0], name)))


def active_mesh() -> EngineMesh | None:
    """None also for simulated procs that borrow this thread, from which its modes are hidden."""
    return state.mesh if torch._C._len_torch_function_stack() else None

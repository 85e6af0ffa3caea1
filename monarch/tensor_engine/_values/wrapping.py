"""The objects that users hold in place of handles.

Ops make Tensors, and a Tensor's methods issue ops. So `Tensor` is defined above all the code that
makes one, and hands its class down through `wrap_as`.
"""

from typing import Any, TypeVar

import torch

from monarch.runtime.proc.pickling import NeedsGate, supplied
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.state import state

C = TypeVar("C", bound=type)

_make_wrapper = torch.Tensor._make_wrapper_subclass

tensor_class: Any = None


class RemoteValue:
    """A Tensor or an opaque value."""

    _handle: Handle

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return supplied, (carry(self).add(self),)


def wrap_as(cls: C) -> C:
    global tensor_class
    tensor_class = cls
    return cls


def wrap(handle: Handle) -> Any:
    layout: Any = handle.layout
    tensor = _make_wrapper(tensor_class, *layout.wrapper_arguments)
    tensor._handle = handle
    if layout.lazily:
        layout.set_flags(tensor)
    return tensor


def carry(value: object) -> Any:
    """The arguments of the call that is being pickled."""
    if state.arguments is None:
        raise NeedsGate(
            f"a {type(value).__name__} lives on the workers, and can be given only to a remote"
            " function or an actor there. For a copy of its data, use fetch_shard or inspect."
        )
    return state.arguments

"""What fake tensors need beyond `meta` ones: they read as zeros, and mix with the CPU's."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from monarch.sim._waits import users_stack_level

if TYPE_CHECKING:
    from monarch.sim._world import World

_C: Any = torch._C
_aten: Any = torch.ops.aten
_NEED_DATA: Final = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextlib.contextmanager
def reading_zeros(world: "World") -> Iterator[None]:
    mode = _ReadingZeros(world)  # torch 2.6 crashes if it pops the last reference
    # Entering it in the usual way would set flags that all threads share.
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def warn_of_zeros(world: "World") -> None:
    if not world.has_read_fake_data:
        world.has_read_fake_data = True
        warnings.warn(
            'a cuda tensor was read, but with tensors="fake" they all read as zeros',
            stacklevel=users_stack_level(),
        )


def set_data(setter: Any, tensor: Tensor, value: Any) -> bool:
    """`tensor.data = value`, where torch would refuse. False if this is any other assignment."""
    if setter.__self__.__name__ != "data" or tensor.is_meta == value.is_meta:
        return False
    _C._swap_tensor_impl(tensor, (other := value.detach().requires_grad_(tensor.requires_grad)))
    if other.is_leaf and other.grad is not None:
        tensor.grad = torch.zeros_like(tensor)
    return True


class _ReadingZeros(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, world: "World") -> None:
        self._world = world

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        kwargs = kwargs or {}
        if func is _aten._to_copy.default and args[0].is_meta and _is_cpu(kwargs.get("device")):
            return func(self._read(args[0]), **kwargs)
        if func is _aten.copy_.default and args[1].is_meta and args[0].is_cpu:
            return func(args[0], self._read(args[1]))
        if func is _aten._is_all_true.default and args[0].is_meta:  # torch's checks of arguments
            return torch.ones((), dtype=torch.bool, device="cpu")
        try:
            return func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            if _NEED_DATA.isdisjoint(func.tags):
                raise
        args, kwargs = tree_map_only(Tensor, self._read, (args, kwargs))
        return tree_map_only(Tensor, lambda tensor: tensor.to("meta"), func(*args, **kwargs))

    def _read(self, tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        warn_of_zeros(self._world)
        return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def _is_cpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu"

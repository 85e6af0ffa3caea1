"""What fake tensors need beyond `meta` ones: they can be read, and mix with the CPU's."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

from monarch.sim._carriers import here
from monarch.sim._torch import blanks, known
from monarch.sim._waits import line_to_warn_at

if TYPE_CHECKING:
    from monarch.sim._torch.meter import Meter
    from monarch.sim._world import World

_C: Any = torch._C
_aten: Any = torch.ops.aten
_NEED_DATA: Final = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COLLECTIVES: Final = ("_c10d_functional", "_dtensor")
_ANY_DEVICE: Final = _C.DispatchKey.CompositeExplicitAutograd


@contextlib.contextmanager
def reading_zeros(world: "World") -> Iterator[None]:
    if any(type(mode) is _ReadingZeros for mode in _get_current_dispatch_mode_stack()):
        yield  # as in a hook of `backward()`. Two would each apply an op to the known values.
        return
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
        world.warn(
            'a cuda tensor was read, but with tensors="fake" they read as zeros, unless they are'
            " small and come only from values that the program gave",
            *line_to_warn_at(),
        )


def read(world: "World", tensor: Tensor) -> Tensor:
    """Not a copy."""
    with known.unseen():
        if tensor.is_meta and not known.is_known(tensor):
            warn_of_zeros(world)
            if not (tensor.is_floating_point() or tensor.is_complex()) and (meter := _meter()):
                meter.guessed("counts" if tensor.numel() > 1 else "choice")
        return known.values(tensor)


def _meter() -> "Meter | None":
    proc = here.proc
    return None if proc is None or proc.gpus is None else proc.gpus.meter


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
        if any(kind not in (Tensor, torch.nn.Parameter, FakeTensor) for kind in types):
            return NotImplemented  # the subclass goes first, and its plain ops come back here
        # In `backward()` the op would otherwise reach `CudaMode`, and so come here a second time.
        with _C.DisableTorchFunction():
            if FakeTensor in types:  # torch's own, with which DTensor works out shapes
                return func(*args, **kwargs or {})
            result = self._run(func, args, kwargs or {})
            if (meter := _meter()) is not None:
                meter.count(func, args, kwargs or {}, result)
            return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is _aten._to_copy.default and args[0].is_meta and _is_cpu(kwargs.get("device")):
            return self._copy_out(func(self._read(args[0]), **kwargs), args[0])
        if func is _aten.copy_.default and args[1].is_meta and args[0].is_cpu:
            return self._copy_out(func(args[0], self._read(args[1])), args[1])
        if func is _aten._is_all_true.default and args[0].is_meta:  # torch's checks of arguments
            with known.unseen():
                is_true = not known.is_known(args[0]) or bool(known.values(args[0]).all())
            return torch.full((), is_true, dtype=torch.bool, device="cpu")
        if func.namespace in _COLLECTIVES and func.has_kernel_for_dispatch_key(_ANY_DEVICE):
            with reading_zeros(self._world):  # their `meta` kernels would not meet the other ranks
                return func._op_dk(_ANY_DEVICE, *args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except (RuntimeError, NotImplementedError):
            if _NEED_DATA.isdisjoint(func.tags):
                raise
            return self._run_on_cpu(func, args, kwargs)
        with known.unseen():
            known.follow(func, args, kwargs, result)
        return result

    def _run_on_cpu(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For an op that cannot do without data."""
        with known.unseen():
            inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
            is_true = all(map(known.is_known, inputs))
        if not is_true and torch.Tag.dynamic_output_shape in func.tags and (meter := _meter()):
            meter.guessed("shape")

        def to_fake(value: Tensor) -> Tensor:
            tensor = value.to("meta")
            if is_true:
                with known.unseen():
                    known.keep(tensor, value)
            return tensor

        args, kwargs = tree_map_only(Tensor, self._read, (args, kwargs))
        return tree_map_only(Tensor, to_fake, func(*args, **kwargs))

    def _copy_out(self, copy: Tensor, source: Tensor) -> Tensor:
        with known.unseen():
            if type(copy) is Tensor and not known.has_any(source):
                blanks.mark(copy)
        return copy

    def _read(self, tensor: Tensor) -> Tensor:
        return read(self._world, tensor)


def _is_cpu(device: torch.device | None) -> bool:
    return device is not None and device.type == "cpu"

"""Python's operators on Tensors."""

from collections.abc import Callable
from typing import Any, Final

import torch

from monarch.tensor_engine import _dispatch, _stacks
from monarch.tensor_engine._handles import OnWorkers
from monarch.tensor_engine._plans import aten
from monarch.tensor_engine._state import state

Operator = Callable[[Any, object], Any]

_C: Final = torch._C
_BINARY: Final = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
NAMES: Final[tuple[str, ...]] = (
    *(f"__{form}{name}__" for name in _BINARY.split() for form in ("", "r", "i")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
)
# Each of these is one aten op on the same two arguments, which no autocast touches.
_ONE_OP: Final = {
    "__add__": aten.add.Tensor,
    "__radd__": aten.add.Tensor,
    "__sub__": aten.sub.Tensor,
    "__mul__": aten.mul.Tensor,
    "__rmul__": aten.mul.Tensor,
    "__truediv__": aten.div.Tensor,
}


def operator(name: str) -> Operator:
    theirs, op = getattr(torch.Tensor, name), _ONE_OP.get(name)

    def through_torch(self: Any, other: object) -> Any:
        """Torch turns a TypeError in an operator into NotImplemented, and so loses its text."""
        state.misuse = None
        result = theirs(self, other)
        if result is NotImplemented and (misuse := state.misuse):
            state.misuse = None
            raise misuse
        return result

    def directly(self: Any, other: Any) -> Any:
        """The way through torch's dispatcher and back costs as much as all the rest of an op."""
        is_tensor = isinstance(other, OnWorkers) and type(other) is type(self)
        if (is_tensor or type(other) in (int, float)) and _nobody_else_looks():
            with _C.DisableTorchFunction():
                if not (self.requires_grad or (is_tensor and other.requires_grad)):
                    outer_stack, state.stack = state.stack, _stacks.capture()
                    try:
                        return _dispatch.dispatch(op, (self, other), {})
                    finally:
                        state.stack = outer_stack
        return through_torch(self, other)

    return through_torch if op is None else directly


def _nobody_else_looks() -> bool:
    """No mode but ours, and neither forward-mode autograd nor a functorch transform."""
    ours = state.mesh is not None
    return (
        _C._len_torch_dispatch_stack() == ours == _C._len_torch_function_stack()
        and torch.autograd.forward_ad._current_level < 0
        and not _C._are_functorch_transforms_active()
    )

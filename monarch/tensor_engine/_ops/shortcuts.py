"""A Tensor's operators and commonest attributes, which go around torch where it would add nothing.

The way through torch's modes and dispatcher and back costs as much as all the rest of an op.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch.autograd import forward_ad

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._ops import dispatch
from monarch.tensor_engine._ops.predictions import aten
from monarch.tensor_engine._values.state import state

_C: Final = torch._C
_any_requires_grad: Final = getattr(  # torch 2.6 has none
    _C, "_any_requires_grad", lambda *args: any(getattr(it, "requires_grad", 0) for it in args)
)
_BINARY: Final = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OPERATORS: Final = (
    *(f"__{form}{name}__" for name in _BINARY.split() for form in ("", "r", "i")),
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
)
# Each of these is one aten op on the same two arguments, which no autocast touches.
_ONE_OP: Final = {
    aten.add.Tensor: "__add__ __radd__",
    aten.sub.Tensor: "__sub__",
    aten.mul.Tensor: "__mul__ __rmul__",
    aten.div.Tensor: "__truediv__",
    aten.add_.Tensor: "__iadd__ add_",
    aten.sub_.Tensor: "__isub__ sub_",
    aten.mul_.Tensor: "__imul__ mul_",
    aten.div_.Tensor: "__itruediv__ div_",
}
_TAKE_ALPHA: Final = (aten.add_.Tensor, aten.sub_.Tensor)
_ATTRIBUTES: Final = "shape dtype ndim grad is_sparse"  # optimizers ask for each parameter's


def install(cls: type) -> None:
    for name in _OPERATORS:
        if hasattr(cls, name):
            setattr(cls, name, _keeping_misuse(getattr(cls, name)))
    for op, names in _ONE_OP.items():
        for name in names.split():
            setattr(cls, name, _straight_to(op, getattr(cls, name)))
    for name in _ATTRIBUTES.split():
        setattr(cls, name, _attribute(getattr(cls, name)))


def _keeping_misuse(theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Torch turns a TypeError in an operator into NotImplemented, and so loses its text."""

    def operator(self: Any, other: object) -> Any:
        state.misuse = None
        result = theirs(self, other)
        if result is NotImplemented and (misuse := state.misuse):
            state.misuse = None
            raise misuse
        return result

    return operator


def _straight_to(op: Any, through_torch: Callable[..., Any]) -> Callable[..., Any]:
    writes, takes_alpha = op._schema.is_mutable, op in _TAKE_ALPHA

    def method(*args: Any, **kwargs: Any) -> Any:
        if (
            len(args) == 2
            and (type(args[1]) is type(args[0]) or _is_number(args[1]))
            and (not kwargs or (takes_alpha and _is_alpha(kwargs)))
            and _nobody_else_looks()
        ):
            with _C.DisableTorchFunction():
                is_tracked = _C.is_grad_enabled() and _any_requires_grad(*args)
                if not is_tracked and not (writes and args[0].is_inference()):
                    outer_stack, state.stack = state.stack, _stacks.capture()
                    try:
                        result = dispatch.dispatch(op, args, kwargs)
                    finally:
                        state.stack = outer_stack
                    if writes:
                        _C._increment_version((result,))
                    return result
        return through_torch(*args, **kwargs)

    return method


def _attribute(theirs: Any) -> property:
    get = theirs.__get__

    def getter(self: Any) -> Any:
        if _C._len_torch_function_stack() > (state.mesh is not None):
            return get(self)  # somebody else's mode is to see it
        with _C.DisableTorchFunction():
            return get(self)

    return property(getter, theirs.__set__, theirs.__delete__, theirs.__doc__)


def _is_number(value: object) -> bool:
    return type(value) is float or (type(value) is int and value.bit_length() < 64)


def _is_alpha(kwargs: dict[str, Any]) -> bool:
    return len(kwargs) == 1 and _is_number(kwargs.get("alpha"))


def _nobody_else_looks() -> bool:
    """No mode but ours, and no compiler, forward-mode autograd or functorch transform."""
    ours = state.mesh is not None
    return (
        _C._len_torch_dispatch_stack() == ours == _C._len_torch_function_stack()
        and (ours or not dispatch.compiler())
        and forward_ad._current_level < 0
        and not _C._are_functorch_transforms_active()
    )

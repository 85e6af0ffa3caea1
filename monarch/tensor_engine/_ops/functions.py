"""Torch's Python API on Tensors: "cuda" without a GPU, and where a function's own tensors go.

Callers say and see "cuda". Inside a torch function, and in C++, that is the meta device.
`special_cases` has the functions that need more than `call`.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._ops import autocast, dispatch
from monarch.tensor_engine._values.state import locally, on_mesh_change, state
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.layout import CPU, CUDA_STAND_IN

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

CUDA: Final = torch.device("cuda", 0)
_C: Final = torch._C
_FACTORIES: Final = _device._device_constructors() | {torch.randperm, torch.asarray}
# For a subclass of tensor, torch's code for these leaves `out` unwritten or fails.
_MISS_THEIR_OUT: Final = {torch.matmul, torch.linalg.matmul, torch.linalg.matrix_rank}
_handlers: dict[Any, Handler] = {}


class _FunctionMode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return intercept(function, args, kwargs or {})


MODE: Final = _FunctionMode()


def _set_modes(wanted: bool) -> None:
    stacks = (
        (MODE, _C._len_torch_function_stack, _C._pop_torch_function_stack),
        (dispatch.MODE, _C._len_torch_dispatch_stack, lambda: _C._pop_torch_dispatch_stack(None)),
    )
    pushes = (_C._push_on_torch_function_stack, _C._push_on_torch_dispatch_stack)
    for (ours, length, pop), push in zip(stacks, pushes, strict=True):
        if wanted:
            push(ours)
            continue
        modes = [pop() for _ in range(length())]  # others may have been entered since
        if ours in modes:
            modes.remove(ours)
        for mode in reversed(modes):
            push(mode)


on_mesh_change.append(_set_modes)


def intercept(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if handler := _handlers.get(function):
        return handler(function, args, kwargs)
    if kwargs and kwargs.get("out") is not None and function in _MISS_THEIR_OUT:
        return _copy_to_out(function, args, kwargs)
    if _C._is_any_autocast_enabled():
        with autocast.applied(function):
            return call(function, args, kwargs)
    return call(function, args, kwargs)


def call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args and isinstance(args[0], RemoteValue) else first_remote(args, kwargs)
    if (kwargs and kwargs.get("device") is not None) or (first is None and function in _FACTORIES):
        device = device_asked(kwargs)
        if first is None and device.type == "meta":
            with locally():
                return function(*args, **kwargs)
        kwargs = {**kwargs, "device": in_cpp(device)}
    pushed = state.mesh is None
    if pushed and dispatch.compiler():
        dispatch.refuse_torch_compile()
    outer, outer_stack = state.placing, state.stack
    state.placing = outer if first is None else first._handle.storage.site.mesh
    state.stack = _stacks.capture(3)
    if pushed:
        _C._push_on_torch_dispatch_stack(dispatch.MODE)
    try:
        with _C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    except TypeError as error:
        if first is None and error is state.misuse and _stacks.is_in_operator():
            # Torch is about to swallow it, and Python to say "unsupported operand".
            warnings.warn(str(error), stacklevel=4)
        raise
    except RuntimeError as error:
        if "its data is not allocated" in str(error):
            raise NotImplementedError(
                f"{getattr(function, '__name__', function)} reads a Tensor's memory, which is on"
                " the workers. Call it in a function given to monarch.remote."
            ) from error
        raise
    finally:
        state.placing, state.stack = outer, outer_stack
        if pushed:
            _C._pop_torch_dispatch_stack(None)


def _copy_to_out(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = dict(kwargs)
    out = options.pop("out")
    if first_remote(args, kwargs) is None or (
        torch.is_grad_enabled() and any(getattr(it, "requires_grad", False) for it in (*args, out))
    ):
        return call(function, args, kwargs)  # which is torch's own error, if there is a gradient
    with torch.autocast("cpu", enabled=False):  # it leaves calls with `out` alone
        result = call(function, args, options)
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to out's type {out.dtype}")
    return out.resize_(result.shape).copy_(result)


def first_remote(args: Sequence[Any], kwargs: dict[str, Any]) -> RemoteValue | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, RemoteValue):
            return value
        if type(value) in (list, tuple) and (found := first_remote(value, {})) is not None:
            return found
    return None


def device_asked(kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    return as_device(_device.CURRENT_DEVICE or CPU if device is None else device)


def as_device(device: Any) -> Any:
    return CUDA if isinstance(device, int) else torch.device(device)


def in_cpp(device: Any) -> Any:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f'a Tensor on a mesh is on "cpu" or "cuda", not on {str(device)!r}')
    return CPU if device.type == "cpu" else CUDA_STAND_IN


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register

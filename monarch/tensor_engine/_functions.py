"""Torch's Python API on Tensors: "cuda" without a GPU, and where a function's own tensors go.

Callers say and see "cuda". Inside a torch function, and in C++, that is the meta device.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any, Final

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from monarch.tensor_engine import _autocast, _constants, _dispatch, _misuse, _stacks, _state
from monarch.tensor_engine._handles import OnWorkers
from monarch.tensor_engine._layout import CPU, CUDA_STAND_IN
from monarch.tensor_engine._plans import value_unknown
from monarch.tensor_engine._state import Activation, state

Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]

_CUDA: Final = torch.device("cuda", 0)
_Base: Final = torch.Tensor
_C: Final = torch._C
_FACTORIES: Final = _device._device_constructors() | {torch.randperm, torch.asarray}
_BACKWARD_OPTIONS: Final = ("gradient", "retain_graph", "create_graph", "inputs")
_handlers: dict[Any, Handler] = {}


class _FunctionMode(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        return intercept(function, args, kwargs or {})


_MODE: Final = _FunctionMode()


def _set_modes(wanted: bool) -> None:
    stacks = (
        (_MODE, _C._len_torch_function_stack, _C._pop_torch_function_stack),
        (_dispatch.MODE, _C._len_torch_dispatch_stack, lambda: _C._pop_torch_dispatch_stack(None)),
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


_state.on_mesh_change.append(_set_modes)


def intercept(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if handler := _handlers.get(function):
        return handler(function, args, kwargs)
    if _C._is_any_autocast_enabled():
        args, kwargs = _autocast.cast(function, args, kwargs)
    return _call(function, args, kwargs)


def _call(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    first = args[0] if args and isinstance(args[0], OnWorkers) else _first(args, kwargs)
    if kwargs.get("device") is not None or (first is None and function in _FACTORIES):
        device = _device_asked(kwargs)
        if first is None and device.type == "meta":
            with _locally():
                return function(*args, **kwargs)
        kwargs = {**kwargs, "device": _in_cpp(device)}
    outer, outer_stack = state.placing, state.stack
    state.placing = outer if first is None else first._handle.storage.lane.mesh
    state.stack = _stacks.capture(3)
    pushed = state.mesh is None
    if pushed:
        _C._push_on_torch_dispatch_stack(_dispatch.MODE)
    try:
        with _C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    except TypeError as error:
        if first is None and error is state.misuse and _stacks.is_in_operator():
            # Torch is about to swallow it, and Python to say "unsupported operand".
            warnings.warn(str(error), stacklevel=4)
        raise
    finally:
        state.placing, state.stack = outer, outer_stack
        if pushed:
            _C._pop_torch_dispatch_stack(None)


def _first(args: Sequence[Any], kwargs: dict[str, Any]) -> OnWorkers | None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, OnWorkers):
            return value
        if type(value) in (list, tuple) and (found := _first(value, {})) is not None:
            return found
    return None


def _device_asked(kwargs: dict[str, Any]) -> Any:
    device = kwargs.get("device")
    return _as_device(_device.CURRENT_DEVICE or CPU if device is None else device)


def _as_device(device: Any) -> Any:
    return _CUDA if isinstance(device, int) else torch.device(device)


def _in_cpp(device: Any) -> Any:
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f'a Tensor on a mesh is on "cpu" or "cuda", not on {str(device)!r}')
    return CPU if device.type == "cpu" else CUDA_STAND_IN


@contextlib.contextmanager
def _locally() -> Iterator[None]:
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch():
        yield


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _getters(names: str) -> list[Any]:
    return [getattr(_Base, name).__get__ for name in names.split()]


@_handles(
    *_getters("shape dtype ndim layout requires_grad grad grad_fn is_leaf is_sparse is_nested"),
    *(_Base.size, _Base.stride, _Base.dim, _Base.numel, _Base.is_contiguous, _Base.is_complex),
    *(_Base.is_floating_point, torch.is_complex, _Base.grad.__set__, _C._set_grad_enabled),
    *(torch.device, _C._nn._parse_to),
)
def _metadata(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


def _answer_for_cuda(function: Any, answer: object) -> None:
    def handler(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(args[0], OnWorkers):
            return function(*args, **kwargs)
        if args[0]._handle.layout.cuda:  # type: ignore[union-attr]
            return answer
        with _C.DisableTorchFunction():
            return function(*args, **kwargs)

    _handlers[function] = handler


for _function, _answer in zip(
    (*_getters("device is_cuda is_meta"), _Base.get_device), (_CUDA, True, False, 0), strict=True
):
    _answer_for_cuda(_function, _answer)


@_handles(_Base.__dlpack__, _Base.share_memory_, *_getters("__cuda_array_interface__"))
def _export(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(args[0], OnWorkers):
        raise value_unknown("Sharing memory")
    with _locally():
        return function(*args, **kwargs)


@_handles(torch.empty_like)
def _empty_like(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`Module.to_empty` brings a model from the meta device to the active mesh."""
    like = args[0] if args else None
    if (
        isinstance(like, _Base)
        and not isinstance(like, OnWorkers)
        and kwargs.get("device") is not None
    ):
        with _locally():
            form, is_meta = (like.shape, like.stride()), like.is_meta
        if is_meta:
            return _call(torch.empty_strided, form, {"dtype": like.dtype, **kwargs})
    return _call(function, args, kwargs)


@_handles(_Base.type)
def _type(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = _call(function, args, kwargs)
    is_name = isinstance(result, str) and isinstance(args[0], OnWorkers)
    return result.replace(".meta.", ".cuda.") if is_name else result


@_handles(_Base.to)
def _to(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and isinstance(args[1], str | int | torch.device):
        args = (args[0], _in_cpp(_as_device(args[1])), *args[2:])
    return _call(function, args, kwargs)


@_handles(_Base.cuda)
def _cuda(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = {name: value for name, value in kwargs.items() if name != "device"}
    return _call(_Base.to, (args[0], CUDA_STAND_IN), options)


@_handles(torch.tensor, torch.as_tensor, torch.asarray, _Base.new_tensor)
def _from_python(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Torch would drop the data on its way to the meta device."""
    options = dict(kwargs)
    mesh = state.mesh
    if function == _Base.new_tensor and isinstance(args[0], OnWorkers):
        like, function, args = args[0]._handle, torch.tensor, args[1:]
        options["dtype"] = options.get("dtype") or like.layout.dtype  # type: ignore[union-attr]
        options.setdefault("device", _CUDA if like.layout.cuda else CPU)  # type: ignore[union-attr]
        mesh = like.storage.lane.mesh
    device = _device_asked(options)
    if args and isinstance(args[0], list | tuple) and _first(args[0], {}) is not None:
        raise value_unknown("A tensor made from a list of Tensors (try torch.stack)")
    if mesh is None or device.type == "meta" or _first(args, options) is not None:
        return _call(function, args, options)
    if args and isinstance(args[0], _Base) and function != torch.tensor:
        return _call(function, args, options)
    requires_grad = options.pop("requires_grad", False)
    with _locally():
        make = torch.as_tensor if args and isinstance(args[0], _Base) else function
        local = make(*args, **options | {"device": CPU})
    return _upload(local, mesh, _in_cpp(device) != CPU).requires_grad_(bool(requires_grad))


def _upload(local: Any, mesh: Any, cuda: bool) -> Any:
    outer, state.placing = state.placing, mesh
    try:
        return _dispatch.from_data(local, cuda)
    finally:
        state.placing = outer


@_handles(_Base.__getitem__, _Base.__setitem__)
def _index(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A list among the indices is data, too."""
    tensor, index, *rest = args

    def convert(part: Any) -> Any:
        is_data = isinstance(part, list | range | tuple) or hasattr(part, "__array_interface__")
        if not is_data or _first([part], {}) is not None or getattr(part, "ndim", 1) == 0:
            return part
        with _locally():
            local = torch.as_tensor(part)
            local = local if local.numel() else local.long()
        return _upload(local, tensor.mesh, cuda=False)

    if isinstance(tensor, OnWorkers):
        index = tuple(map(convert, index)) if isinstance(index, tuple) else convert(index)
    return _call(function, (tensor, index, *rest), kwargs)


@_handles(
    *(_Base.item, _Base.tolist, _Base.numpy, _Base.__array__, _Base.__repr__, _Base.__format__),
    *(_Base.__bool__, _Base.__int__, _Base.__float__, _Base.__complex__, _Base.__index__),
)
def _read(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if isinstance(tensor, OnWorkers):
        _misuse.check(function.__name__, [tensor], None)
        with _locally():
            tensor = _constants.value_of(f"{function.__name__}()", tensor).clone()
    with _C.DisableTorchFunctionSubclass(), _C._DisableTorchDispatch():
        return function(tensor, *args[1:], **kwargs)


@_handles(torch._has_compatible_shallow_copy_type)
def _can_take_data(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """So that `Module.cuda()` keeps its parameters, tied ones too."""
    remote = [isinstance(tensor, OnWorkers) for tensor in args]
    return all(remote) if any(remote) else function(*args, **kwargs)


@_handles(_Base.data.__set__)
def _set_data(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    tensor, data = args
    if not isinstance(tensor, OnWorkers) and not isinstance(data, OnWorkers):
        function(tensor, data)
        return
    _misuse.check("Tensor.data.__set__", [t for t in args if not isinstance(t, OnWorkers)], None)
    device = data._handle.layout.device
    with _C.DisableTorchFunctionSubclass():
        if tensor._handle.layout.device == device:
            function(tensor, data)
        else:
            grad = tensor.grad
            _C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
            if grad is not None and grad.shape == data.shape:
                _set_data(function, (grad, _call(_Base.to, (grad, device, data.dtype), {})), {})
                tensor.grad = grad
    _dispatch.rebind(tensor, data._handle)


@_handles(_Base.backward, torch.autograd.backward, torch.autograd.grad)
def _backward(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It runs users' hooks and functions, which should see Tensors as all other code does."""
    first = _first(args, kwargs)
    if first is None:
        return _call(function, args, kwargs)
    if function is _Base.backward:
        options = dict(zip(_BACKWARD_OPTIONS, args[1:], strict=False)) | kwargs
        args, kwargs = (args[0], options.pop("gradient", None)), options
        function = torch.autograd.backward
    again = contextlib.nullcontext() if state.mesh is None else _MODE
    outer_stack, state.stack = state.stack, _stacks.capture(3)
    try:
        with again, Activation("mesh", first.mesh):
            return _without_overrides(function)(*args, **kwargs)
    finally:
        state.stack = outer_stack


def _without_overrides(function: Any) -> Any:
    """A copy that does not hand itself to us again. What it calls still does."""
    namespace = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

"""The torch functions that `functions.call` would get wrong, or slow down for nothing."""

import contextlib
from collections.abc import Sequence
from functools import partial
from types import FunctionType
from typing import Any, Final

import torch
from torch.utils._pytree import tree_map_only

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._ops import autocast, dispatch
from monarch.tensor_engine._ops.functions import (
    CUDA,
    MODE,
    as_device,
    call,
    device_asked,
    first_remote,
    handles,
    in_cpp,
)
from monarch.tensor_engine._ops.predictions import value_unknown
from monarch.tensor_engine._ops.reading import read
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.state import Activation, locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.layout import CPU, CUDA_STAND_IN

_Base: Final = torch.Tensor
_C: Final = torch._C
_NO_MEMORY: Final = 1 << 62  # no processor maps the addresses from here to twice this
_STORAGE_BITS: Final = 36
_BACKWARD_OPTIONS: Final = ("gradient", "retain_graph", "create_graph", "inputs")


def _getters(names: str) -> list[Any]:
    return [getattr(_Base, name).__get__ for name in names.split()]


@handles(
    *_getters("shape dtype ndim layout requires_grad grad grad_fn is_leaf is_sparse is_nested"),
    *(_Base.size, _Base.stride, _Base.dim, _Base.numel, _Base.is_contiguous, _Base.is_complex),
    *(_Base.is_floating_point, torch.is_complex, _Base.grad.__set__, _C._set_grad_enabled),
    *(torch.device, _C._nn._parse_to),
)
def _metadata(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with _C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


@handles(
    torch.ops.profiler._record_function_enter_new,
    torch.ops.profiler._record_function_exit._RecordFunction,
)
def _profiler_mark(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Optimizers make these at each step. They have no tensors, and are slow to dispatch."""
    if _C._len_torch_dispatch_stack() > 1:
        return call(function, args, kwargs)  # somebody else's mode is to see it
    with _C._DisableTorchDispatch():
        return function(*args, **kwargs)


def _answer_for_cuda(function: Any, answer: object) -> None:
    @handles(function)
    def handler(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(args[0], RemoteValue):
            return function(*args, **kwargs)
        if args[0]._handle.layout.cuda:  # type: ignore[union-attr]
            return answer
        with _C.DisableTorchFunction():
            return function(*args, **kwargs)


for _function, _answer in zip(
    (*_getters("device is_cuda is_meta"), _Base.get_device), (CUDA, True, False, 0), strict=True
):
    _answer_for_cuda(_function, _answer)


@handles(_Base.data_ptr)
def _address(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Libraries compare these to find tied weights. No memory can be at a Tensor's."""
    if not isinstance(args[0], RemoteValue):
        return function(*args, **kwargs)
    handle: Any = args[0]._handle
    start = _NO_MEMORY + (handle.storage.ref << _STORAGE_BITS) % _NO_MEMORY
    return start + handle.layout.offset * handle.layout.dtype.itemsize if handle.layout.numel else 0


@handles(_Base.is_set_to)
def _is_set_to(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if first_remote(args, kwargs) is None:
        return function(*args, **kwargs)
    tensors = [*args, *kwargs.values()]
    misuse.check("is_set_to", tensors, None)
    ours, theirs = (
        (it._handle.storage, it.storage_offset(), it.shape, it.stride()) for it in tensors
    )
    return ours == theirs


@handles(torch.unravel_index)
def _unravel_index(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It calls `torch.tensor`, which has to come to us."""
    first = first_remote(args, kwargs)
    if first is None:
        return call(function, args, kwargs)
    again = contextlib.nullcontext() if state.mesh is None else MODE
    with again, Activation("mesh", first._handle.storage.site.mesh):
        return torch.functional._unravel_index(*args, **kwargs).unbind(-1)


@handles(torch.empty_like)
def _empty_like(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`Module.to_empty` brings a model from the meta device to the active mesh."""
    like = args[0] if args else None
    if (
        isinstance(like, _Base)
        and not isinstance(like, RemoteValue)
        and kwargs.get("device") is not None
    ):
        with locally():
            form, is_meta = (like.shape, like.stride()), like.is_meta
        if is_meta:
            return call(torch.empty_strided, form, {"dtype": like.dtype, **kwargs})
    return call(function, args, kwargs)


@handles(_Base.type)
def _type(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    result = call(function, args, kwargs)
    is_name = isinstance(result, str) and isinstance(args[0], RemoteValue)
    return result.replace(".meta.", ".cuda.") if is_name else result


@handles(_Base.to)
def _to(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if len(args) > 1 and isinstance(args[1], str | int | torch.device):
        args = (args[0], in_cpp(as_device(args[1])), *args[2:])
    return call(function, args, kwargs)


@handles(_Base.cuda)
def _cuda(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = {name: value for name, value in kwargs.items() if name != "device"}
    return call(_Base.to, (args[0], CUDA_STAND_IN), options)


@handles(torch.tensor, torch.as_tensor, torch.asarray, _Base.new_tensor)
def _from_python(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Torch would drop the data on its way to the meta device."""
    options = dict(kwargs)
    mesh = state.mesh
    if function == _Base.new_tensor and isinstance(args[0], RemoteValue):
        like, function, args = args[0]._handle, torch.tensor, args[1:]
        options["dtype"] = options.get("dtype") or like.layout.dtype  # type: ignore[union-attr]
        options.setdefault("device", CUDA if like.layout.cuda else CPU)  # type: ignore[union-attr]
        mesh = like.storage.site.mesh
    device = device_asked(options)
    if args and isinstance(args[0], list | tuple) and first_remote(args[0], {}) is not None:
        if state.reader is None:
            raise value_unknown("A tensor made from a list of Tensors (try torch.stack)")
        copy = partial(read, "an element of a new tensor", convert=lambda it: it)
        args = (tree_map_only(RemoteValue, copy, args[0]), *args[1:])
    if mesh is None or device.type == "meta" or first_remote(args, options) is not None:
        return call(function, args, options)
    if args and isinstance(args[0], _Base) and function != torch.tensor:
        return call(function, args, options)
    requires_grad = options.pop("requires_grad", False)
    with locally():
        make = torch.as_tensor if args and isinstance(args[0], _Base) else function
        local = make(*args, **options | {"device": CPU})
    return _upload(local, mesh, in_cpp(device) != CPU).requires_grad_(bool(requires_grad))


def _upload(local: Any, mesh: Any, cuda: bool) -> Any:
    outer, state.placing = state.placing, mesh
    try:
        return dispatch.from_data(local, cuda)
    finally:
        state.placing = outer


@handles(_Base.__getitem__, _Base.__setitem__)
def _index(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A list among the indices is data, too."""
    tensor, index, *rest = args

    def convert(part: Any) -> Any:
        is_data = isinstance(part, list | range | tuple) or hasattr(part, "__array_interface__")
        if not is_data or first_remote([part], {}) is not None or getattr(part, "ndim", 1) == 0:
            return part
        with locally():
            local = torch.as_tensor(part)
            local = local if local.numel() else local.long()
        return _upload(local, tensor._handle.storage.site.mesh, cuda=False)

    if isinstance(tensor, RemoteValue):
        index = tuple(map(convert, index)) if isinstance(index, tuple) else convert(index)
    return call(function, (tensor, index, *rest), kwargs)


@handles(torch._has_compatible_shallow_copy_type)
def _can_take_data(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """So that `Module.cuda()` keeps its parameters, tied ones too."""
    remote = [isinstance(tensor, RemoteValue) for tensor in args]
    return all(remote) if any(remote) else function(*args, **kwargs)


@handles(_Base.data.__set__)
def _set_data(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    tensor, data = args
    if not isinstance(tensor, RemoteValue) and not isinstance(data, RemoteValue):
        function(tensor, data)
        return
    misuse.check("Tensor.data.__set__", [t for t in args if not isinstance(t, RemoteValue)], None)
    device = data._handle.layout.device
    with _C.DisableTorchFunctionSubclass():
        if tensor._handle.layout.device == device:
            function(tensor, data)
        else:
            grad = tensor.grad
            _C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
            if grad is not None and grad.shape == data.shape:
                _set_data(function, (grad, call(_Base.to, (grad, device, data.dtype), {})), {})
                tensor.grad = grad
    dispatch.rebind(tensor, data._handle)


@handles(_Base.backward, torch.autograd.backward, torch.autograd.grad)
def _backward(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """It runs users' hooks and functions, which should see Tensors as all other code does."""
    first = first_remote(args, kwargs)
    if first is None:
        return call(function, args, kwargs)
    if function is _Base.backward:
        options = dict(zip(_BACKWARD_OPTIONS, args[1:], strict=False)) | kwargs
        args, kwargs = (args[0], options.pop("gradient", None)), options
        function = torch.autograd.backward
    again = contextlib.nullcontext() if state.mesh is None else MODE
    outer_stack, state.stack = state.stack, _stacks.capture(3)
    try:
        with again, Activation("mesh", first._handle.storage.site.mesh), autocast.applied(function):
            return _without_overrides(function)(*args, **kwargs)
    finally:
        state.stack = outer_stack


def _without_overrides(function: Any) -> Any:
    """A copy that does not hand itself to us again. What it calls still does."""
    namespace = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, namespace, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy

"""`torch.autocast("cuda")` for cuda Tensors, by torch's own rules.

Torch keeps those in one kernel for each op, which casts only tensors that C++ takes for cuda ones.
So we borrow the dispatch key of another device's autocast, and give it a kernel for the same ops.
That shows torch's kernel some stand-ins, sees what it does to them, and does so to the Tensors.
Being in the dispatcher, it also meets the ops inside composite ones and inside Python functions.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any, Final, NamedTuple

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import _disable_current_modes

from monarch.tensor_engine._ops import hooks
from monarch.tensor_engine._values.wrapping import RemoteValue

_C: Final = torch._C
_KEY: Final = _C.DispatchKey.AutocastIPU
_KEYS: Final = _C.DispatchKeySet(_KEY)
_CPU_KEYS: Final = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
_OPS: Final = (OpOverload, OpOverloadPacket)
_AS_IT_IS: Final = contextlib.nullcontext()
_is_wrapped: Final = _C._functorch.is_functorch_wrapped_tensor


class _Form(NamedTuple):
    """All that torch's rules ask of a tensor."""

    dtype: Any
    cuda: bool


class _Rule(NamedTuple):
    """What torch does with one op, for arguments of some forms."""

    op: Any  # it may be another overload
    casts: dict[str, Any]  # by argument, a dtype, or a list of them with None for no cast
    settings: dict[str, Any]  # arguments that it sets, such as `dtype`


class _Reached(Exception):
    """Torch's kernel has done its casts, and called this op with these arguments."""


class _StandIn(torch.Tensor):  # type: ignore[misc]
    @classmethod
    def of(cls, form: _Form) -> Any:
        device = "cuda" if form.cuda else "cpu"
        return torch.Tensor._make_wrapper_subclass(cls, (1,), dtype=form.dtype, device=device)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == torch.Tensor.to:  # by a rule in Python; torch's own would start CUDA
            return cls.of(_Form(args[1], args[0].is_cuda))
        with _C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.to.dtype:
            return cls.of(_Form(args[1], args[0].is_cuda))
        raise _Reached(op, _by_name(op, args, kwargs or {}))


class _Kernels:
    def __init__(self) -> None:
        self._libraries: dict[str, Any] = {}
        self._covered: set[str] = set()
        self._met: set[object] = set()

    def update(self, function: Any) -> None:
        """Another library's op may have a rule of its own, and be newer than our kernels."""
        op = function if isinstance(function, _OPS) else None
        if op in self._met:
            return
        self._met.add(op)
        if not self._libraries:
            self._library("_").fallback(torch.library.fallthrough_kernel, _KEY.name)
        for name in {*_C._dispatch_get_registrations_for_dispatch_key("AutocastCUDA")}:
            if name not in self._covered:
                self._covered.add(name)
                namespace, _, rest = name.partition("::")
                packet, _, overload = rest.partition(".")
                op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
                self._library(namespace).impl(op, partial(_kernel, op), _KEY.name)

    def _library(self, namespace: str) -> Any:
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        return self._libraries[namespace]


_kernels: Final = _Kernels()
_rules: dict[tuple[Any, ...], _Rule] = {}


def applied(function: Any) -> Any:
    """Surrounds a call of a torch function, whose ops are then cast if autocast is on for "cuda".

    It is torch's guard, as every op under autocast comes this way. Enter it at once.
    """
    if not torch.is_autocast_enabled("cuda"):
        return _AS_IT_IS
    _kernels.update(function)
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return _C._ForceDispatchKeyGuard(included | _KEYS, excluded - _KEYS)


def dtypes() -> list[Any]:
    """For each kind of device, what autocast casts to, or False if it is off."""
    return [
        torch.is_autocast_enabled(it) and torch.get_autocast_dtype(it) for it in ("cpu", "cuda")
    ]


def _kernel(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _C._ExcludeDispatchKeyGuard(_KEYS), _C.DisableTorchFunction():
        if not torch.is_autocast_enabled("cuda"):
            return op(*args, **kwargs)
        forms = (*map(_form, args), *map(_form, kwargs.values()))
        key = (id(op), torch.get_autocast_dtype("cuda"), *kwargs, *forms)
        rule = _rules.get(key) or _rules.setdefault(key, _learn(op, _by_name(op, args, kwargs)))
        if not rule.casts and not rule.settings:
            return op(*args, **kwargs)
        given = _by_name(op, args, kwargs) | rule.settings
        for name, dtype in rule.casts.items():
            given[name] = _cast(given[name], dtype)
        return rule.op(**given)


def _by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs


def _form(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        is_ours = isinstance(value, RemoteValue) or _is_wrapped(value)
        return _Form(value.dtype, is_ours and value.is_meta)
    if isinstance(value, list):
        return tuple(map(_form, value))
    return value if isinstance(value, torch.dtype) else type(value)


def _cast(value: Any, dtype: Any) -> Any:
    if isinstance(dtype, list):
        return list(map(_cast, value, dtype))
    return value if dtype is None else value.to(dtype)


def _learn(op: Any, given: dict[str, Any]) -> _Rule:
    def stand_in(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stand_in, value))
        return _StandIn.of(_form(value)) if isinstance(value, torch.Tensor) else value

    def change(before: Any, after: Any) -> Any:
        if isinstance(before, list):
            changes = list(map(change, before, after))
            return changes if any(changes) else None
        is_cast = isinstance(before, torch.Tensor) and after.dtype != before.dtype
        return after.dtype if is_cast else None

    # With no autograd, a composite op reaches the stand-ins whole.
    with _no_modes(), _C._DisableFuncTorch(), torch.inference_mode():
        stand_ins = {name: stand_in(value) for name, value in given.items()}
        try:
            with _C._EnableTorchFunction(), _C._ExcludeDispatchKeyGuard(_CPU_KEYS):
                op(**stand_ins)
        except _Reached as reached:
            its_op, passed = reached.args
    casts = {name: it for name in given if (it := change(given[name], passed.get(name)))}
    settings = {
        name: value
        for name, value in passed.items()
        if name not in given or (isinstance(value, torch.dtype) and value != given[name])
    }
    return _Rule(its_op, casts, settings)


@contextlib.contextmanager
def _no_modes() -> Iterator[None]:
    with _disable_current_modes(), contextlib.ExitStack() as undo:
        while _C._len_torch_function_stack():
            undo.callback(_C._push_on_torch_function_stack, _C._pop_torch_function_stack())
        yield


def _construct(
    original: Any,
    self: Any,
    device_type: str,
    dtype: Any = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """Torch would turn it off, or refuse the dtype, by the controller's GPU and not the ranks'."""
    is_for_ranks = (
        device_type == "cuda"
        and enabled
        and (hooks.active_mesh() is not None or not torch.cuda.is_available())
    )
    original(self, device_type, dtype, enabled and not is_for_ranks, cache_enabled)
    if is_for_ranks:
        self._enabled = True


hooks.wrap("__init__", _construct, torch.autocast)

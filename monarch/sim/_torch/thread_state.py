"""torch's thread-local state, which the controller must not lend to what runs while it waits."""

import contextlib
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch.overrides import _pop_mode, _push_mode

_C: Any = torch._C
_NOTHING: Final = contextlib.nullcontext()
_AUTOGRAD: Final = _C.DispatchKey.AutogradFunctionality
_AUTOCAST_DEVICES: Final = ("cpu", "cuda")


def set_aside() -> contextlib.AbstractContextManager[None]:
    """Inside, the thread is as a new one would be."""
    return _NOTHING if is_plain() else _set_aside()


def is_plain() -> bool:
    return not (
        _C._len_torch_function_stack()
        or _C._len_torch_dispatch_stack()
        or not _C._is_torch_function_enabled()
        or _C._is_any_autocast_enabled()
        or _C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD)  # in inference mode or in an op
    )


@contextlib.contextmanager
def _set_aside() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        while _C._len_torch_function_stack():
            undo.callback(_push_mode, _pop_mode())
        while _C._len_torch_dispatch_stack():
            undo.callback(_C._push_on_torch_dispatch_stack, _C._pop_torch_dispatch_stack(None))
        undo.enter_context(_C._EnableTorchFunction())
        if torch.is_inference_mode_enabled():
            undo.enter_context(torch.inference_mode(False))
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            torch.set_autocast_enabled(device, False)
            undo.callback(torch.set_autocast_enabled, device, True)
        undo.enter_context(_C._PreserveDispatchKeyGuard())
        for key in (_AUTOGRAD, _C.DispatchKey.ADInplaceOrView, _C.DispatchKey.Python):
            _C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


@contextlib.contextmanager
def bare() -> Iterator[None]:
    """For moving data as a device would: unseen by modes and by autograd."""
    with set_aside(), torch.inference_mode():
        yield

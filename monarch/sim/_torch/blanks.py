"""Keeps the zeros that large fake tensors read as out of checkpoints.

Their copies on the CPU are marked as blank. One that is still all zeros is pickled as a single
zero, in a form that any `torch.load` turns back into the whole tensor.
"""

import sys
from typing import Any, Final

import torch
from torch import Tensor

from monarch.sim._torch import known

_BLANK: Final = "_monarch_blank"
_STANDS_FOR: Final = "_monarch_stands_for"
_DCP_FILES: Final = "torch.distributed.checkpoint.filesystem"


def mark(copy: Tensor) -> None:
    if (storage := copy.untyped_storage()).nbytes() > known.KEPT_BYTES_MAX:
        vars(storage)[_BLANK] = True


def for_dcp(tensor: Tensor) -> Tensor | None:
    """An empty stand-in for a fake tensor's copy, if dcp wants it only to `torch.save` it."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_write_files_from_queue":
        # A planner or a hook may want the copy for something else.
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("monarch.sim.", "torch.overrides", "torch.utils.", _DCP_FILES)):
            return None
        frame = frame.f_back
    if frame is None or "SAFETENSORS" in str(frame.f_locals.get("serialization_format")):
        return None
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    vars(empty.untyped_storage())[_STANDS_FOR] = tensor.shape
    return empty


def reduce(tensor: Tensor, protocol: int) -> Any:
    """None for any tensor that is not blank."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout is not torch.strided:
        return None
    marks = vars(tensor.untyped_storage())
    if _STANDS_FOR in marks:  # dcp only reads what it loads, so that need take no memory either
        zero = torch.zeros((), dtype=tensor.dtype, device="cpu")
        return zero.expand(marks[_STANDS_FOR]).__reduce_ex__(protocol)
    if _BLANK not in marks or not _is_whole(tensor) or not _is_zero(tensor):
        return None
    # The change of dtype is what gives each loaded element memory of its own.
    other = torch.uint8 if tensor.dtype is torch.bool else torch.bool
    zeros = torch.zeros((), dtype=other, device="cpu").expand(tensor.shape)
    args = (zeros, tensor.dtype, "cpu", tensor.requires_grad)
    return torch._utils._rebuild_device_tensor_from_cpu_tensor, args


def _is_whole(tensor: Tensor) -> bool:
    return bool(tensor.nbytes == tensor.untyped_storage().nbytes())


def _is_zero(tensor: Tensor) -> bool:
    return not known.as_bytes(tensor.untyped_storage()).max()

"""Which tensors stand for CUDA tensors.

Underneath they are plain CPU tensors, or `meta` ones when tensors are fake. The label is on the
storage, so that views, `.data` and parameters share it as they would share a device.
"""

from typing import Final, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)

_LABEL: Final = "_monarch_cuda_index"


def mark_cuda(tensor: T, index: int = 0) -> T:
    setattr(_holder(tensor), _LABEL, index)
    return tensor


def is_cuda(tensor: torch.Tensor) -> bool:
    return cuda_index(tensor) is not None


def cuda_index(tensor: torch.Tensor) -> int | None:
    return getattr(_holder(tensor), _LABEL, None)


def _holder(tensor: torch.Tensor) -> object:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else tensor

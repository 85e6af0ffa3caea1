"""How a CPU tensor is pickled. This module imports torch only once it meets a tensor."""

import pickle
from typing import Any

from monarch.runtime.util import Buffer, view_of


def reduce_tensor(tensor: Any) -> Any:
    """As its own elements, out of band, and not as its whole storage."""
    import torch

    plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not plain or not tensor.is_cpu:
        return NotImplemented
    with torch._C._DisableTorchDispatch():  # an active mesh would take these for remote ops
        dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    memory = view_of(dense.data_ptr(), dense.nbytes, dense) if dense.nbytes else bytearray()
    dtype = str(tensor.dtype).removeprefix("torch.")
    args = (pickle.PickleBuffer(memory), dtype, tuple(tensor.shape), tensor.requires_grad)
    return _rebuild, args, vars(tensor) or None, None, None, _set_attributes


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


_ADOPTED_BYTES_MIN = 1 << 20


def _rebuild(memory: Buffer, dtype: str, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    element = getattr(torch, dtype)
    if len(memory) >= _ADOPTED_BYTES_MIN:
        tensor = torch.frombuffer(memory, dtype=element).view(shape).detach()
    else:
        # Memory of torch's own is aligned and resizable, which is worth a small copy.
        tensor = torch.empty(shape, dtype=element, device="cpu")
        if len(memory):
            view_of(tensor.data_ptr(), len(memory), tensor)[:] = memory
    return tensor.requires_grad_(requires_grad)

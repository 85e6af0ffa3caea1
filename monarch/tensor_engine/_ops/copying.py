"""`copy.deepcopy` of a Tensor, which keeps together those that share memory, as torch does."""

import copy
from typing import Any

import torch

from monarch.tensor_engine._values.wrapping import wrap


def deep_copy(tensor: Any, memo: dict[Any, Any]) -> Any:
    if not tensor.is_leaf:
        raise RuntimeError(
            "only a Tensor that is a leaf of its graph can be deep-copied. Detach it, or clone it."
        )
    # Torch gives each parameter memory of its own, and leaves its gradient behind.
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    data = tensor.detach()
    is_apart = is_parameter or not data.numel() or data._handle.layout.lazily
    data = data.clone() if is_apart else _on_copied_memory(data, memo)
    made = memo[id(tensor)] = wrap(data._handle).requires_grad_(tensor.requires_grad)
    attributes = {name: value for name, value in vars(tensor).items() if name != "_handle"}
    vars(made).update(attributes if is_parameter else copy.deepcopy(attributes, memo))
    if not is_parameter:
        made.grad = copy.deepcopy(tensor.grad, memo)
    return made


def _on_copied_memory(tensor: Any, memo: dict[Any, Any]) -> Any:
    layout, storage = tensor._handle.layout, tensor._handle.storage
    if storage not in memo:
        memo[storage] = _whole_memory(tensor).clone()
    memory = memo[storage]
    if memory.dtype != layout.dtype:
        memory = memory[: layout.span * layout.dtype.itemsize].view(layout.dtype)
    return memory.as_strided(layout.shape, layout.strides, layout.offset)


def _whole_memory(tensor: Any) -> Any:
    """As far as any live view reaches. It is in bytes if the views differ in dtype."""
    storage = tensor._handle.storage
    layouts = [it for it in (storage.first, *list((storage.views or {}).values())) if it]
    size_bytes = max(it.span * it.dtype.itemsize for it in layouts)
    if any(it.dtype != tensor.dtype for it in layouts):
        tensor = tensor.as_strided((1,), (1,), 0).view(torch.uint8)
    return tensor.as_strided((size_bytes // tensor.dtype.itemsize,), (1,), 0)

"""The fused kernels that torch would choose on a GPU, and does not choose for fake tensors.

Their unfused forms take far more time and memory, which matters once the simulation has a `device`.
Each function here gives `NotImplemented` for a call that a GPU would not fuse either.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.backends import cuda

_aten: Any = torch.ops.aten
_HEAD_WIDTH_MAX: Final = 256
_FUSES_RMS_NORM: Final = torch.__version__ >= "2.9"


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = (query, key, value)
    if any(it.dim() != 4 or not it.numel() or it.dtype is not query.dtype for it in tensors):
        return NotImplemented
    heads, key_heads = query.shape[1], key.shape[1]
    if key.shape[:3] != value.shape[:3] or query.shape[::3] != key.shape[::3]:
        return NotImplemented
    if heads != key_heads and not (enable_gqa and heads % key_heads == 0):
        return NotImplemented
    if (
        (cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled())
        and attn_mask is None
        and query.dtype in (torch.float16, torch.bfloat16)
        and value.shape[-1] == query.shape[-1] <= _HEAD_WIDTH_MAX
    ):
        flash = _aten._scaled_dot_product_flash_attention.default
        return flash(*tensors, dropout_p, is_causal, scale=scale)[0]
    # cuDNN's kernel has the costs of the memory-efficient one, but takes other arguments.
    suits_cudnn = cuda.cudnn_sdp_enabled() and query.dtype.itemsize == 2
    suits_efficient = cuda.mem_efficient_sdp_enabled() and heads == key_heads
    if query.dtype is torch.float64 or not (suits_cudnn or suits_efficient):
        return NotImplemented
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = attn_mask.to(query.dtype)
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    if heads != key_heads:
        key, value = (it.repeat_interleave(heads // key_heads, 1) for it in (key, value))
    efficient = _aten._scaled_dot_product_efficient_attention.default
    return efficient(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)[0]


def _dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **how: Any
) -> Any:
    if inplace or not how.get("train", training) or not 0 < p < 1:
        return NotImplemented
    return torch.native_dropout(input, p, True)[0]


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    """The fused op falls apart on the meta device. Layer norm touches and saves as much."""
    if not _FUSES_RMS_NORM or (weight is not None and weight.dtype is not input.dtype):
        return NotImplemented
    return torch.layer_norm(input, normalized_shape, weight)


_KERNELS: Final[dict[str, Callable[..., Any]]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "rms_norm": _rms_norm,
}


def call(func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As `func(*args, **kwargs)`, on fake tensors."""
    if (kernel := _KERNELS.get(name)) and (result := kernel(*args, **kwargs)) is not NotImplemented:
        return result
    return func(*args, **kwargs)

"""`torch.autocast("cuda")` for cuda Tensors, which torch's own autocast does not recognise."""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch.utils._pytree import tree_map_only

from monarch.tensor_engine._values.wrapping import RemoteValue

_LOW_PRECISION: Final = """
    __matmul__ __rmatmul__ matmul mm mv bmm addmm addmv addr addbmm baddbmm linear einsum prelu
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    scaled_dot_product_attention multi_head_attention_forward
"""
_FULL_PRECISION: Final = """
    __pow__ __rpow__ pow exp expm1 log log10 log1p log2 reciprocal rsqrt sum prod cumsum cumprod
    norm normalize softmax softmin log_softmax logsumexp softplus layer_norm group_norm cdist
    cosine_similarity cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss kl_div
    binary_cross_entropy_with_logits
"""
_IS_LOW: Final = dict.fromkeys(_LOW_PRECISION.split(), True) | dict.fromkeys(
    _FULL_PRECISION.split(), False
)


def cast(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_low = _IS_LOW.get(getattr(function, "__name__", ""))
    if is_low is None or not torch.is_autocast_enabled("cuda") or kwargs.keys() & {"out", "dtype"}:
        return args, kwargs
    dtype = torch.get_autocast_dtype("cuda") if is_low else torch.float32

    def one(tensor: Any) -> Any:
        layout = tensor._handle.layout
        eligible = layout.cuda and layout.dtype.is_floating_point and layout.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return tree_map_only(RemoteValue, one, (args, kwargs))

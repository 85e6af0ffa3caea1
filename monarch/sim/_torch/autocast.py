"""`autocast("cuda")`, whose kernels never see a simulated CUDA tensor. The lists are CUDA's."""

from typing import Any, Final

import torch

_LOWER: Final = frozenset(
    """__matmul__ __rmatmul__ addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution einsum gru gru_cell
    linalg_multi_dot linear lstm lstm_cell matmul mm multi_head_attention_forward mv prelu rnn_relu
    rnn_relu_cell rnn_tanh rnn_tanh_cell scaled_dot_product_attention""".split()  # noqa: SIM905
)
_FULL: Final = frozenset(
    """__pow__ __rpow__ __rdiv__ __rtruediv__ acos asin bilinear binary_cross_entropy_with_logits
    cdist cosh cosine_embedding_loss cosine_similarity cross cross_entropy cumprod cumsum dist dot
    erfinv exp expm1 grid_sample group_norm hinge_embedding_loss huber_loss kl_div l1_loss
    layer_norm log log10 log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss nll_loss norm normalize pdist poisson_nll_loss pow prod
    reciprocal renorm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softmin softplus sum tan
    tensordot triplet_margin_loss""".split()  # noqa: SIM905
)
_ELIGIBLE: Final = (torch.float32, torch.float16, torch.bfloat16)


def cast(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if (name not in _LOWER and name not in _FULL) or kwargs.get("out") is not None:
        return args, kwargs
    dtype = torch.get_autocast_dtype("cuda") if name in _LOWER else torch.float32
    made: dict[int, torch.Tensor] = {}  # attention asks whether its arguments are one tensor

    def convert(value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(convert, value))
        if not isinstance(value, torch.Tensor) or value.dtype not in _ELIGIBLE:
            return value
        if id(value) not in made:
            made[id(value)] = value.to(dtype)
        return made[id(value)]

    return convert(args), {key: convert(value) for key, value in kwargs.items()}

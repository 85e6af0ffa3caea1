"""`scaled_dot_product_attention` and its gradient, each as one op.

Which fused kernel suits a call depends on the GPU, and each saves other things for its backward. So
these ops leave the choice to the rank's torch, and keep nothing: the second runs the forward again.
"""

import contextlib
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

_ARGUMENTS: Final = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, float dropout_p, bool is_causal,"
    " float? scale, bool enable_gqa, bool[] wanted, str[] backends"
)
_library: Final = torch.library.Library("monarch", "FRAGMENT")


def _attend(*args: Any) -> tuple[Any, list[Any]]:
    """Both ops want the same gradients, as that bears on the kernel, and so on dropout's mask."""
    *tensors, dropout_p, is_causal, scale, enable_gqa, wanted, backends = args
    inputs: list[Any] = [
        None if it is None else it.detach().requires_grad_(wants)
        for it, wants in zip(tensors, wanted, strict=True)
    ]
    with torch.enable_grad(), _choosing_among(backends if inputs[0].is_cuda else ()):
        result = scaled_dot_product_attention(
            *inputs, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return result, [it for it, wants in zip(inputs, wanted, strict=True) if wants]


def _choosing_among(backends: Sequence[str]) -> Any:
    chosen = [getattr(SDPBackend, name) for name in backends]
    return sdpa_kernel(chosen) if chosen else contextlib.nullcontext()


def _forward(*args: Any) -> Any:
    return _attend(*args)[0].detach()


def _backward(grad: Any, *args: Any) -> list[Any]:
    return list(torch.autograd.grad(*_attend(*args), grad))


def _predict_forward(query: Any, key: Any, value: Any, mask: Any, *options: Any) -> Any:
    dropout_p, is_causal, scale, enable_gqa, _, _ = options
    result = scaled_dot_product_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
    # Fused kernels put the heads inside the positions, if the query has them so.
    order = (0, 2, 1, 3) if query.stride(1) < query.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device="meta")


def _predict_backward(grad: Any, *args: Any) -> list[Any]:
    return [torch.empty_like(it) for it, wants in zip(args, args[-2], strict=False) if wants]


def _define(schema: str, run: Any, predict: Any) -> Any:
    name = _library.define(schema, tags=(torch.Tag.nondeterministic_seeded,))
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(name, run, "CompositeExplicitAutograd")
    _library.impl(name, predict, "Meta")
    return getattr(torch.ops.monarch, name).default


FORWARD: Final = _define(f"attention({_ARGUMENTS}) -> Tensor", _forward, _predict_forward)
BACKWARD: Final = _define(
    f"attention_backward(Tensor grad, {_ARGUMENTS}) -> Tensor[]", _backward, _predict_backward
)

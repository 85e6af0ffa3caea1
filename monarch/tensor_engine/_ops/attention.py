"""Keeps `scaled_dot_product_attention` on cuda Tensors whole, so that ranks can fuse it.

On the meta device, torch would split it into ops whose memory is quadratic in the length. This is a
kernel in the dispatcher, so it also gets the calls inside functions such as `MultiheadAttention`'s.
"""

import contextlib
from typing import Any, Final

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from monarch.tensor_engine._ops.generators import Mark
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.attention import BACKWARD, FORWARD

_C: Final = torch._C
_OP: Final = torch.ops.aten.scaled_dot_product_attention.default
_BACKENDS: Final = {
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], *tensors: Any) -> Any:
        ctx.options, ctx.mark = options, Mark() if options[0] else None
        ctx.save_for_backward(*tensors)
        return FORWARD(*tensors, *options)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        # Unpacking may run a checkpoint's function, which draws too.
        tensors, options = ctx.saved_tensors, ctx.options
        with _C.DisableTorchFunction():
            if torch.is_grad_enabled():
                grads = iter(_differentiable_gradients(grad, tensors, options))
            else:
                with ctx.mark.revisited() if ctx.mark else contextlib.nullcontext():
                    grads = iter(BACKWARD(grad, *tensors, *options))
        return None, *(next(grads) if wants else None for wants in options[-2])


def _differentiable_gradients(grad: Any, tensors: Any, options: tuple[Any, ...]) -> Any:
    dropout_p, is_causal, scale, enable_gqa, wanted, _ = options
    if dropout_p:
        raise RuntimeError(
            "fused attention with dropout has no second derivative. Run its forward under"
            " torch.nn.attention.sdpa_kernel(SDPBackend.MATH)."
        )
    inputs = [it if it is None else it.view_as(it) for it in tensors]  # two may be one Tensor
    result = _unfused(*inputs, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    sources = [it for it, wants in zip(inputs, wanted, strict=True) if wants]
    return torch.autograd.grad(result, sources, grad, create_graph=True)


def _unfused(*args: Any, **kwargs: Any) -> Any:
    return _OP._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _kernel(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    tensors = (query, key, value, mask)
    backends = [name for name, is_enabled in _BACKENDS.items() if is_enabled()]
    with _C.DisableTorchFunction():
        if backends in ([], ["MATH"]) or not _may_fuse(query, key, value):
            return _unfused(*tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        wanted = [torch.is_grad_enabled() and getattr(it, "requires_grad", False) for it in tensors]
        narrowed = [] if len(backends) == len(_BACKENDS) else backends
        options = (dropout_p, is_causal, scale, enable_gqa, wanted, narrowed)
        return _Attention.apply(options, *tensors) if any(wanted) else FORWARD(*tensors, *options)


def _may_fuse(*tensors: Any) -> bool:
    """False for what no GPU fuses, whose memory an estimate should show."""
    return (
        all(isinstance(it, RemoteValue) for it in tensors)
        and all(it.ndim == 4 and it.numel() and it.dtype != torch.float64 for it in tensors)
        and forward_ad._current_level < 0
        and not _C._are_functorch_transforms_active()
    )


def _forward_flops(query: Any, key: Any, value: Any, *_: Any, out_shape: Any) -> int:
    return int(2 * out_shape[:-1].numel() * key[-2] * (query[-1] + value[-1]))


def _backward_flops(grad: Any, query: Any, key: Any, value: Any, *_: Any, out_shape: Any) -> int:
    own = 2 * grad[:-1].numel() * key[-2] * (3 * query[-1] + 2 * value[-1])
    return int(own) + _forward_flops(query, key, value, out_shape=grad)


register_flop_formula(FORWARD.overloadpacket)(_forward_flops)
register_flop_formula(BACKWARD.overloadpacket)(_backward_flops)
_library: Final = torch.library.Library("aten", "IMPL")
_library.impl(_OP, _kernel, "AutogradMeta")

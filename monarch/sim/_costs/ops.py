"""The time of one aten op: the longer of its arithmetic and its traffic to memory."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from monarch.sim._costs.device import Device

_FREE_LIBRARIES: Final = ("c10d", "_c10d_functional", "_dtensor", "profiler", "prim")
_OVERWRITE: Final = frozenset(
    """copy_ fill_ zero_ normal_ uniform_ bernoulli_ random_ exponential_ _foreach_copy_
    _foreach_zero_""".split()  # noqa: SIM905
)
# Of their first argument they touch only as much as they give, or are given.
_GATHER: Final = frozenset({"embedding", "index", "index_select", "gather", "take"})
_SCATTER: Final = frozenset(
    """index_put_ _index_put_impl_ index_add_ index_copy_ index_fill_ scatter_ scatter_add_
    scatter_reduce_ put_""".split()  # noqa: SIM905
)
_PICK_TARGETS: Final = ("nll_loss_forward", "nll_loss_backward", "nll_loss2d_forward")


class _Facts(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    written: frozenset[str]
    unread: frozenset[str]
    is_attention: bool


@functools.cache
def _facts(op: Any) -> _Facts | None:
    """None for one that runs no kernel."""
    schema = getattr(op, "_schema", None)
    if schema is None or op.namespace in _FREE_LIBRARIES or op.is_view:
        return None
    name = schema.name.partition("::")[2]
    if "empty" in name or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags:
        return None
    arguments = tuple(it.name for it in schema.arguments)
    written = [it for it in schema.arguments if it.alias_info and it.alias_info.is_write]
    unread = {it.name for it in written if it.kwarg_only}
    if name in _OVERWRITE or name.endswith("_like") or name.startswith("new_"):
        unread.add(arguments[0])
    if name in _PICK_TARGETS:
        unread.add("self")
    is_attention = {"query", "key", "value", "is_causal"} <= set(arguments)
    return _Facts(
        name, arguments, frozenset(it.name for it in written), frozenset(unread), is_attention
    )


def op_seconds(
    device: Device, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any
) -> float:
    """It is 0 for an op that launches nothing. Torch's function modes must be off."""
    if (facts := _facts(op)) is None:
        return 0.0
    given = dict(zip(facts.arguments, args, strict=False), **kwargs)
    inputs = _tensors(given.values())
    known = set(map(id, inputs))
    written = _tensors(given.get(name) for name in facts.written)
    written += [it for it in _tensors((result,)) if id(it) not in known]
    if not (written_bytes := size_bytes(written)):
        return 0.0
    read = _tensors(value for name, value in given.items() if name not in facts.unread)
    touched = size_bytes(read) + written_bytes
    if facts.name in _GATHER:
        touched = size_bytes(read[1:]) + min(size_bytes(read[:1]), written_bytes) + written_bytes
    elif facts.name in _SCATTER:
        touched = size_bytes(read[1:]) + 2 * min(size_bytes(read[1:]), written_bytes)
    if facts.is_attention:
        arithmetic_s = _attention_seconds(device, facts.name, given)
    elif (formula := flop_registry.get(op.overloadpacket)) is not None:
        flops = formula(*args, **kwargs, out_val=result)
        arithmetic_s = flops / _rate(device, inputs[0].dtype, "conv" in facts.name)
    else:
        arithmetic_s = 0.0
    return device.op_latency + max(touched / device.memory_bandwidth, arithmetic_s)


def _attention_seconds(device: Device, name: str, given: dict[str, Any]) -> float:
    query, key, value = given["query"], given["key"], given["value"]
    rows, columns = query.shape[-2], key.shape[-2]
    scores = rows * columns
    if given.get("is_causal"):  # the kernels skip what lies above the diagonal
        side = min(rows, columns)
        scores = side * (side + 1) / 2 + (rows - side) * columns
    width = query.shape[-1] + value.shape[-1]
    if "backward" in name:
        # It works the scores out again. The tensor engine's runs the whole forward again too.
        width = 2 * width + query.shape[-1] + width * ("wanted" in given)
    share = (device.attention_flops or device.flops) / device.flops
    flops = 2 * math.prod(query.shape[:-2]) * scores * width
    return float(flops / (share * _rate(device, query.dtype, False)))


def _rate(device: Device, dtype: torch.dtype, is_convolution: bool) -> float:
    if dtype.itemsize <= 2:
        return device.flops
    if dtype is torch.float32 and _allows_tf32(is_convolution):
        return max(device.flops / 2, device.flops_32)
    return device.flops_32


def _allows_tf32(is_convolution: bool) -> bool:
    flags = torch.backends.cudnn if is_convolution else torch.backends.cuda.matmul
    # Where torch has the newer flag, it refuses to tell the older once the newer has been set.
    precision = getattr(getattr(flags, "conv", flags), "fp32_precision", None)
    return bool(flags.allow_tf32 if precision is None else precision == "tf32")


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def size_bytes(tensors: Iterable[Tensor]) -> int:
    """An expanded tensor's elements count once."""
    total = 0
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            total += size_bytes([tensor._values()]) if tensor.is_sparse else 0
        elif 0 in (strides := tensor.stride()):
            sizes = (
                n if step else min(n, 1) for n, step in zip(tensor.shape, strides, strict=True)
            )
            total += math.prod(sizes) * tensor.element_size()
        else:
            total += tensor.nbytes
    return total

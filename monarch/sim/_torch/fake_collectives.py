"""Collectives on fake tensors, which carry what is known of small ones."""

import dataclasses
from collections.abc import Callable, Sequence

from torch import Tensor

from monarch.sim._torch import collectives, known
from monarch.sim._torch.collectives import Compute, Op, Part


def carry_out(parts: Sequence[Part], compute: Compute) -> None:
    """As `collectives.carry_out`, for tensors of either kind."""
    if not any(tensor.is_meta for part in parts for tensor in part.inputs[:1]):
        collectives.carry_out(parts, compute)
        return
    outputs = [tensor for part in parts for tensor in part.outputs]
    inputs = [tensor for part in parts for tensor in part.inputs]
    factors = [part.op.factor for part in parts if part.op is not None]
    if (
        not all(map(known.fits, inputs + outputs))
        or not any(map(known.has_any, inputs))
        or any(isinstance(factor, Tensor) and factor.is_meta for factor in factors)
    ):
        for tensor in outputs:
            known.forget(tensor)
        return
    data = [_with(part, lambda t: known.values(t).contiguous().clone(), part.op) for part in parts]
    # The same collective says which results are known: those whose every term is.
    flags = [_with(part, known.known_elements, part.op and Op("MIN", None)) for part in parts]
    collectives.carry_out(data, compute)
    collectives.carry_out(flags, compute)
    for part, its_data, its_flags in zip(parts, data, flags, strict=True):
        for output in zip(part.outputs, its_data.outputs, its_flags.outputs, strict=True):
            known.keep(*output)


def _with(part: Part, convert: Callable[[Tensor], Tensor], op: Op | None) -> Part:
    inputs, outputs = (list(map(convert, tensors)) for tensors in (part.inputs, part.outputs))
    return dataclasses.replace(part, inputs=inputs, outputs=outputs, op=op)

"""Where torch's meta kernels predict other results than a device's kernels give."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

aten: Final = torch.ops.aten

# Takes the op's arguments by name, and its result, both without data.
Correction = Callable[[dict[str, Any], Sequence[Any]], Sequence[Any]]


def _statistics(given: dict[str, Any], result: Sequence[Any]) -> Sequence[Any]:
    """On a CPU, a norm's mean and deviation are in float32 only if some argument is."""
    output, mean, deviation, *rest = result
    is_mixed = any(getattr(it, "dtype", output.dtype) != output.dtype for it in given.values())
    shape = mean.shape if given.get("training", True) else (0,)
    dtype = mean.dtype if is_mixed else output.dtype
    return (
        output,
        mean.new_empty(shape, dtype=dtype),
        deviation.new_empty(shape, dtype=dtype),
        *rest,
    )


def _statistics_in_evaluation(given: dict[str, Any], result: Sequence[Any]) -> Sequence[Any]:
    return _statistics(given | {"training": False}, result)


def _loss_of_one_row(given: dict[str, Any], result: Sequence[Any]) -> Sequence[Any]:
    loss, *rest = result
    return (loss.new_empty(()) if given["self"].ndim < 2 else loss), *rest


ON_GPU: Final[dict[Any, Correction]] = {
    aten.multilabel_margin_loss_forward.default: _loss_of_one_row
}
ON_CPU: Final[dict[Any, Correction]] = {
    **ON_GPU,
    aten.native_batch_norm.default: _statistics,
    aten._native_batch_norm_legit.default: _statistics,
    aten._native_batch_norm_legit.no_stats: _statistics,
    aten._native_batch_norm_legit_no_training.default: _statistics_in_evaluation,
    aten._batch_norm_with_update.default: _statistics,
    aten.native_layer_norm.default: _statistics,
    aten.native_group_norm.default: _statistics,
}

"""Tiny CPU Tensors made only from Python constants, whose values the controller keeps as well.

Optimizers count their steps in such tensors, and read them with `item()`.
"""

from collections.abc import Sequence
from typing import Any

from torch.utils._pytree import tree_map_only

from monarch.tensor_engine._ops.predictions import TINY_ELEMENTS_MAX, value_unknown
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.state import locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.kernel import Kernel, flat_results
from monarch.tensor_engine._wire.layout import CPU


def remember(handle: Handle, local: Any) -> None:
    assert handle.layout is not None
    if not handle.layout.cuda and handle.layout.numel <= TINY_ELEMENTS_MAX:
        handle.value, handle.storage.constant = local.clone(), True


def fold(
    kernel: Kernel, scalars: Sequence[Any], inputs: Sequence[Handle], outputs: Sequence[Handle]
) -> bool:
    """Runs the op here too, if its inputs are known. Returns whether it did."""
    results = None
    if all(map(is_known, inputs)):
        try:
            with locally():
                results = flat_results(kernel.run([h.value for h in inputs], scalars, lambda: CPU))
        except Exception:
            pass  # the ranks will raise it too
    if results is None:
        return False
    for handle, position in zip(outputs, kernel.positions or (0,), strict=False):
        handle.value, handle.storage.constant = results[position], True
    return True


def value_of(what: object, tensor: RemoteValue) -> Any:
    if is_known(tensor._handle):
        return tensor._handle.value
    error = value_unknown(what)
    if state.recording is not None and state.recording.is_replayed:
        error.add_note(
            "Inside compile, that goes for constants too, such as Adam's count of steps: a replay"
            " would reuse them. Step the optimizer outside, or make it with fused=True."
        )
    raise error


def evaluate(op: Any, tensors: Sequence[Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(RemoteValue, lambda t: value_of(op, t), (args, kwargs))
    with locally():
        return op(*args, **kwargs)


def is_known(handle: Handle) -> bool:
    if handle.value is None or not handle.storage.constant:
        return False
    return state.recording is None or state.recording.may_rely_on(handle.storage)

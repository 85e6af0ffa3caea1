"""Which tensors stand for CUDA tensors.

Underneath they are plain CPU tensors, or `meta` ones when tensors are fake. The label is on the
storage, so that views, `.data` and parameters share it as they would share a device.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Final

import torch
from torch import Tensor
from torch._C import _functorch

_LABEL: Final = "_monarch_cuda"
PLAIN: Final = (Tensor, torch.nn.Parameter)
_storage_of: Final = torch._C.TensorBase.untyped_storage


class Ledger:
    """Bytes of labelled storage, by device."""

    def __init__(self) -> None:
        self.held: Counter[int] = Counter()
        self.peak: Counter[int] = Counter()


class _Label:
    __slots__ = ("index", "ledger", "size_bytes")

    def __init__(self, index: int, size_bytes: int, ledger: Ledger) -> None:
        self.index, self.size_bytes, self.ledger = index, size_bytes, ledger
        ledger.held[index] += size_bytes
        ledger.peak[index] = max(ledger.peak[index], ledger.held[index])

    def __del__(self) -> None:
        self.ledger.held[self.index] -= self.size_bytes


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], int | float):
            yield from tensors_in(value)


def innermost(tensor: Tensor) -> Tensor:
    """The one that has the data, as in a DTensor."""
    while type(tensor) not in PLAIN and hasattr(tensor, "__tensor_flatten__"):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def memory_of(tensor: Tensor) -> Any:
    """What bears the tensor's label."""
    with torch._C.DisableTorchFunction():
        if type(tensor) not in PLAIN:
            tensor = innermost(tensor)
        try:
            return _storage_of(tensor)
        except (NotImplementedError, RuntimeError):
            if _functorch.is_functorch_wrapped_tensor(tensor):
                return memory_of(_functorch.get_unwrapped(tensor))
            return _storage_of(tensor._values()) if tensor.is_sparse else _Attached.to(tensor)


class _Attached:
    """For a tensor with no storage."""

    @classmethod
    def to(cls, tensor: Tensor) -> "_Attached":
        return vars(tensor).setdefault(_LABEL, cls())  # type: ignore[no-any-return]

    def nbytes(self) -> int:
        return 0


def index_of(memory: Any) -> int | None:
    label = memory.__dict__.get(_LABEL)
    return None if label is None else int(label.index)


def attach(memory: Any, index: int, ledger: Ledger) -> bool:
    """False if it had a label already."""
    if _LABEL in memory.__dict__:
        return False
    memory.__dict__[_LABEL] = _Label(index, memory.nbytes(), ledger)
    return True

"""All that the controller knows of a tensor's form. Equal layouts are one object."""

import math
from collections.abc import Sequence
from typing import Any, Final, NamedTuple
from weakref import WeakValueDictionary

import torch

from monarch.shape.ndslice import row_major_strides

CPU: Final = torch.device("cpu")
# To torch's C++ on the controller, a cuda Tensor is on the meta device, which needs no GPU.
CUDA_STAND_IN: Final = torch.device("meta")

_interned: WeakValueDictionary[tuple[Any, ...], "Layout"] = WeakValueDictionary()


class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: Any
    cuda: bool
    device: Any
    lazily: tuple[bool, bool] | None  # whether it is conjugated, and whether negated
    wrapper_arguments: tuple[Any, ...]  # for _make_wrapper_subclass, which is slow with keywords

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements its storage must have."""
        last = sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        return self.offset + last + 1 if self.numel else 0

    def zeros(self, device: Any) -> Any:
        return self.over(torch.zeros(self.span, dtype=self.dtype, device=device))

    def over(self, tensor: Any) -> Any:
        """A tensor of this layout on the storage of another."""
        if tensor.dtype is self.dtype:
            view = tensor.as_strided(self.shape, self.strides, self.offset)
        else:
            view = torch.empty(0, dtype=self.dtype, device=tensor.device)
            view.set_(tensor.untyped_storage(), self.offset, self.shape, self.strides)
        if self.lazily or view.is_conj() or view.is_neg():
            self.set_flags(view)
        return view

    def set_flags(self, tensor: Any) -> None:
        conjugated, negated = self.lazily or (False, False)
        torch._C._set_conj(tensor, conjugated)
        torch._C._set_neg(tensor, negated)

    def __reduce__(self) -> tuple[Any, ...]:
        return layout, (self.shape, self.strides, self.offset, self.dtype, self.cuda, self.lazily)

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)} on {'cuda' if self.cuda else 'cpu'}"


class Predicted(NamedTuple):
    """A value that a kernel or function will make."""

    layout: Layout | None  # None for an opaque value
    source: int  # the input whose storage it shares, or -1
    storage: int  # outputs that share fresh storage have the same number


def layout(*fields: Any) -> Layout:
    found = _interned.get(fields)
    if found is None:
        found = Layout()
        found.shape, found.strides, found.offset, found.dtype, found.cuda, found.lazily = fields
        found.device = CUDA_STAND_IN if found.cuda else CPU
        form = (found.shape, found.strides, found.offset)
        found.wrapper_arguments = (*form, None, found.dtype, torch.strided, found.device)
        found = _interned.setdefault(fields, found)
    return found


def not_dense() -> NotImplementedError:
    return NotImplementedError(
        "a Tensor on a mesh cannot be sparse, quantized or nested. Use a dense one, or keep such a"
        " tensor inside a function given to monarch.remote."
    )


def layout_of(tensor: Any, cuda: bool) -> Layout:
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise not_dense()
    flags = (tensor.is_conj(), tensor.is_neg())
    form = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    return layout(*form, tensor.dtype, cuda, flags if any(flags) else None)


def dense(shape: Sequence[int], dtype: Any, cuda: bool) -> Layout:
    strides = row_major_strides([max(size, 1) for size in shape])
    return layout(tuple(shape), tuple(strides), 0, dtype, cuda, None)

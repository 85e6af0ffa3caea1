"""How tensors are pickled. This module imports torch only once it meets a tensor.

A tensor travels as a block of bytes, out of band, and as its place in that block. A CUDA tensor's
block goes to the receiver's current GPU, or stays on the CPU in a process that has not used one.

- A tensor that shares no element with another in the message has a block of its own, with only
  its elements. It arrives contiguous, or channels-last if it was so.
- Tensors that overlap are *tied*, and share a block. If they are all the same view, the block is
  as above. If not, it is the stretch of storage that they span, and they keep their strides.

Pickle writes a tensor before it has seen the rest of the message. So the first pass gives each
view a block and notes where it lies, and a second pass follows only if different views overlap.

Tensors on other devices, those made of other tensors (sparse, nested, DTensor) and those with a
`__reduce_ex__` of their own are left to torch. The plain tensors inside them come back here.
"""

import contextlib
import copyreg
import math
import pickle
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any, Final, NamedTuple

from monarch.runtime.proc.pickling.adopting import adopt
from monarch.runtime.util import Buffer, view_of

# A tensor keeps the memory that it arrived in if it, or else its message, has this many bytes.
_ADOPTED_BYTES_MIN: Final = 1 << 20
_ADOPTING_MESSAGE_BYTES_MIN: Final = 8 << 20
_adopts_all: ContextVar[bool] = ContextVar("monarch_adopts_all", default=False)
_ELEMENTS_PER_BYTE: Final = {"torch.quint4x2": 2, "torch.quint2x4": 4}
# Torch can copy these, which it cannot do for every dtype of the same size.
_DTYPE_OF_SIZE: Final = {1: "uint8", 2: "int16", 4: "int32", 8: "int64", 16: "complex128"}


class _View(NamedTuple):
    """Which elements of a storage a tensor has, and how it reads them."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool = False
    is_neg: bool = False

    def bytes_spanned(self, period_bytes: int = 0) -> range:
        """With a period, it leaves out the steps that are a whole number of periods."""
        item_bytes = self.dtype.itemsize
        size_bytes = item_bytes
        for size, stride in zip(self.shape, self.strides, strict=True):
            if not period_bytes or stride * item_bytes % period_bytes:
                size_bytes += (size - 1) * stride * item_bytes
        return range(self.offset * item_bytes, self.offset * item_bytes + size_bytes)


class _Block:
    """An object, so that pickle sends it once however many tensors refer to it."""

    def __init__(self, storage: Any, start: int, size_bytes: int, is_cuda: bool) -> None:
        self.is_cuda = is_cuda
        self._memory: Buffer = bytearray()
        if size_bytes and is_cuda:
            import torch

            with _AsItIs():
                stretch = _tensor_on(storage, _View(torch.uint8, start, (size_bytes,), (1,)))
                storage, start = stretch.to("cpu", copy=True).untyped_storage(), 0
        if size_bytes:
            self._memory = view_of(storage.data_ptr() + start, size_bytes, storage)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = _rebuild_cuda_storage if self.is_cuda else _rebuild_storage
        return rebuild, (pickle.PickleBuffer(self._memory),)


_Place = tuple[_Block, _View]


class TorchReducer:
    """Serves the pickling of one value, through both passes if it takes two."""

    def __init__(self) -> None:
        # By the id of a storage, which is held here so that the id is not used again.
        self._met: dict[int, tuple[Any, dict[_View, _Place]]] = {}

    def reduce(self, tensor: Any) -> Any:
        """For any instance of `torch.Tensor`. `NotImplemented` leaves it to its own class."""
        import torch

        make: Any
        kind = type(tensor)
        if kind is not torch.Tensor and _pickles_itself(kind):
            return NotImplemented
        with torch._C.DisableTorchFunctionSubclass():
            device = tensor.device  # the simulator's mode answers "cuda" for some CPU tensors
        with _AsItIs():
            found = _locate(tensor)
            is_cuda = device.type == "cuda"
            if found is not None:
                is_cuda = is_cuda or _is_relabelled(kind, found[0])
                block, view = self._place(tensor, *found, is_cuda)
                # A class or a dtype takes pickle far longer than None or a string.
                subclass = None if kind is torch.Tensor else kind
                dtype = str(view.dtype).removeprefix("torch.")
                make, args = _rebuild, (subclass, block, dtype, view[1:], *_traits_of(tensor))
            elif is_cuda and kind is torch.Tensor and tensor.is_meta and not tensor.is_sparse:
                # In a simulation with fake tensors. Torch's pickle has its values, if it has any.
                data = tensor._reduce_ex_internal(pickle.HIGHEST_PROTOCOL)[1][0]
                make, args = _rebuild_fake, (data, tensor.requires_grad)
            elif _is_wrapper(tensor) and (is_cuda or tensor.storage_offset()):
                # Torch would keep the sender's GPU, and take a view for a tensor with memory.
                make = _rebuild_wrapper
                view_args = (tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
                args = (kind, tensor.dtype, *view_args, tensor.layout, device, tensor.requires_grad)
            else:
                return NotImplemented
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            tensor._clear_non_serializable_cached_data()
        state = torch._utils._get_obj_state(tensor)
        if not state and kind.__setstate__ is torch.Tensor.__setstate__:
            return make, args
        return make, args, (state,), None, None, _set_state

    def needs_second_pass(self) -> bool:
        """Ask once, after the first pass. If true, drop that pickle and make another with me."""
        is_needed = False
        for storage, places in self._met.values():
            for group in _ties(list(places)):
                places.update(_span(storage, group, places[group[0]][0].is_cuda))
                is_needed = True
        return is_needed

    def _place(self, tensor: Any, storage: Any, view: _View, is_cuda: bool) -> _Place:
        if 0 in view.shape:
            return _own_elements(tensor, storage, view, is_cuda)
        _, places = self._met.setdefault(storage._cdata, (storage, {}))
        if view not in places:
            places[view] = _own_elements(tensor, storage, view, is_cuda)
        return places[view]


class _AsItIs:
    """Keeps out subclasses, transforms and modes. An active mesh would send our ops away."""

    def __enter__(self) -> None:
        import torch

        self._guards = (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch._C._DisableFuncTorch(),
        )
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: object) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def _pickles_itself(kind: Any) -> bool:
    import torch

    usual = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
    return kind.__reduce_ex__ not in usual or kind in copyreg.dispatch_table


def _is_relabelled(kind: Any, storage: Any) -> bool:
    """The simulator's mode passes over some subclasses, but their storage says "cuda" too."""
    import torch

    is_plain = kind in (torch.Tensor, torch.nn.Parameter)
    return not is_plain and torch.serialization.location_tag(storage) != "cpu"


def _locate(tensor: Any) -> tuple[Any, _View] | None:
    """Its storage and view, or None if torch should pickle it. Raises if it cannot be read."""
    import torch

    if _is_transformed(tensor):
        raise TypeError(
            "cannot send a tensor from inside vmap, grad, functionalize or a like transform,"
            " since it has no memory of its own; send what the transform returns"
        )
    if type(tensor) is not torch.Tensor and isinstance(tensor, torch._subclasses.FakeTensor):
        raise TypeError('cannot send a FakeTensor, since it has no data; send a "meta" tensor')
    if tensor.is_mkldnn:
        raise TypeError("cannot send an mkldnn tensor, since it is opaque; send its to_dense()")
    if tensor.is_nested and tensor.layout is torch.strided and tensor.numel():
        # Its values are as long as its storage is now, so only the receiver would notice.
        steps = (tensor._nested_tensor_size() - 1) * tensor._nested_tensor_strides()
        ends = tensor._nested_tensor_storage_offsets() + steps.sum(1) + 1
        ends = ends[tensor._nested_tensor_size().prod(1) > 0]
        _require(tensor.untyped_storage(), int(ends.max()) * tensor.element_size(), "(nested)")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    if not (tensor.is_cpu or tensor.is_cuda) or _is_wrapper(tensor):
        return None
    shape = tuple(tensor.shape)
    if tensor._is_zerotensor():
        tensor = torch.zeros(shape, dtype=tensor.dtype, device=tensor.device)
    storage = tensor.untyped_storage()
    offset, strides = tensor.storage_offset(), tensor.stride()
    view = _View(tensor.dtype, offset, shape, strides, tensor.is_conj(), tensor.is_neg())
    per_byte = _ELEMENTS_PER_BYTE.get(str(tensor.dtype), 1) if tensor.is_quantized else 1
    needed_bytes = 0 if 0 in shape else -(-view.bytes_spanned().stop // per_byte)
    _require(storage, needed_bytes, shape)
    return (storage, view) if per_byte == 1 else None  # strides do not address packed elements


def _require(storage: Any, needed_bytes: int, shape: object) -> None:
    if (held_bytes := storage.nbytes()) < needed_bytes:
        raise ValueError(
            f"cannot send a tensor of shape {shape}: it needs {needed_bytes} bytes of storage and"
            f" has {held_bytes}. Its storage was freed or resized, as FSDP does between uses."
        )
    if needed_bytes and storage.device.type != "meta" and not storage.data_ptr():
        raise ValueError(f"cannot send a tensor of shape {shape}: its storage has no memory")


def _is_transformed(tensor: Any) -> bool:
    import torch

    return bool(
        torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
        or torch._is_functional_tensor(tensor)
        or type(tensor) is torch._subclasses.functional_tensor.FunctionalTensor
    )


def _is_wrapper(tensor: Any) -> bool:
    """Whether its class makes up its elements, as one from `_make_wrapper_subclass` does."""
    import torch

    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_meta:
        return False
    if tensor.data_ptr() not in (0, tensor.storage_offset() * tensor.element_size()):
        return False
    # A freed storage has no address either, but a wrapper's storage claims to have a size.
    is_freed = tensor.numel() and not tensor.untyped_storage().nbytes()
    return not is_freed or any(isinstance(part, torch.Tensor) for part in vars(tensor).values())


def _traits_of(tensor: Any) -> tuple[Any, ...]:
    """The last arguments of `_rebuild`. A newer torch has no named tensors."""
    names = tensor.names if hasattr(type(tensor), "has_names") and tensor.has_names() else None
    return _quantizer_of(tensor), names, tensor.requires_grad


def _quantizer_of(tensor: Any) -> dict[str, Any] | None:
    import torch

    if not tensor.is_quantized:
        return None
    if tensor.qscheme() == torch.per_tensor_affine:
        return {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
    return {
        "scales": tensor.q_per_channel_scales(),
        "zero_points": tensor.q_per_channel_zero_points(),
        "axis": tensor.q_per_channel_axis(),
    }


def _own_elements(tensor: Any, storage: Any, view: _View, is_cuda: bool) -> _Place:
    """Copies them only if they do not already lie together, in the order of their arrival."""
    import torch

    size_bytes = math.prod(view.shape) * view.dtype.itemsize
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(view.shape))
    is_last = last is not None and tensor.is_contiguous(memory_format=last)
    arrival = _View(view.dtype, 0, view.shape, view.strides if is_last else _row_major(view.shape))
    if not size_bytes:
        return _Block(storage, 0, 0, is_cuda), arrival
    is_lazy = view.is_conj or view.is_neg
    if not is_lazy and (is_last or tensor.is_contiguous()):
        return _Block(storage, view.offset * view.dtype.itemsize, size_bytes, is_cuda), arrival
    if not is_lazy:
        view = view._replace(dtype=getattr(torch, _DTYPE_OF_SIZE[view.dtype.itemsize]))
    copy = _tensor_on(storage, view).clone(
        memory_format=last if is_last else torch.contiguous_format
    )
    return _Block(copy.untyped_storage(), 0, size_bytes, is_cuda), arrival


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _span(storage: Any, views: list[_View], is_cuda: bool) -> Iterator[tuple[_View, _Place]]:
    """The place of each view in one block that holds them all."""
    spans = [view.bytes_spanned() for view in views]
    start = min(span.start for span in spans)
    start -= start % max(view.dtype.itemsize for view in views)  # offsets count whole elements
    block = _Block(storage, start, max(span.stop for span in spans) - start, is_cuda)
    for view in views:
        yield view, (block, view._replace(offset=view.offset - start // view.dtype.itemsize))


def _ties(views: list[_View]) -> Iterator[list[_View]]:
    """The groups of two or more that may share an element, found without visiting elements.

    Views are apart if their spans are, as rows are, or if their spans are apart modulo some
    stride, as columns are. The rare disjoint views that neither test separates, such as a diagonal
    and a block beside it, count as tied: that costs bytes, but loses no tie.
    """
    pending = [views] if len(views) > 1 else []
    while pending:
        group = pending.pop()
        strides = {stride * view.dtype.itemsize for view in group for stride in view.strides}
        for period_bytes in (0, *sorted(strides - {0}, reverse=True), math.gcd(*strides)):
            if len(parts := _split(group, period_bytes)) > 1:
                pending += (part for part in parts if len(part) > 1)
                break
        else:
            yield group


def _split(views: Iterable[_View], period_bytes: int) -> list[list[_View]]:
    """Into runs whose spans overlap, along a line or, given a period, around a circle."""
    arcs = []
    for view in views:
        span = view.bytes_spanned(period_bytes)
        start = span.start % period_bytes if period_bytes else span.start
        arcs.append((start, start + len(span), view))
    arcs.sort(key=lambda arc: arc[0])
    runs: list[tuple[int, list[_View]]] = []
    reach = 0
    for start, stop, view in arcs:
        if start >= reach:
            runs.append((start, []))
        runs[-1][1].append(view)
        reach = max(reach, stop)
    parts = [part for _, part in runs]
    if period_bytes:  # the last run may come round again over the first ones
        overrun = sum(start < reach - period_bytes for start, _ in runs[:-1])
        parts[-1] += (view for part in parts[:overrun] for view in part)
        del parts[:overrun]
    return parts


def _tensor_on(storage: Any, view: _View, quantizer: dict[str, Any] | None = None) -> Any:
    import torch

    device = storage.device
    if quantizer is None:
        tensor = torch.empty(0, dtype=view.dtype, device=device)
    elif "axis" in quantizer:
        empty = torch._empty_per_channel_affine_quantized
        tensor = empty([0], dtype=view.dtype, device=device, **quantizer)
    else:
        tensor = torch._empty_affine_quantized([0], dtype=view.dtype, device=device, **quantizer)
    tensor.set_(storage, view.offset, view.shape, view.strides)
    if view.is_conj or view.is_neg:
        torch._C._set_conj(tensor, view.is_conj)
        torch._C._set_neg(tensor, view.is_neg)
    return tensor


@contextlib.contextmanager
def arriving_in(message_bytes: int) -> Iterator[None]:
    token = _adopts_all.set(message_bytes >= _ADOPTING_MESSAGE_BYTES_MIN)
    try:
        yield
    finally:
        _adopts_all.reset(token)


def _rebuild_storage(memory: Buffer) -> Any:
    import torch

    with _AsItIs():
        is_part_of_much = type(memory) is memoryview and _adopts_all.get()
        is_worth_keeping = is_part_of_much or len(memory) >= _ADOPTED_BYTES_MIN
        if is_worth_keeping and (storage := adopt(memory)) is not None:
            return storage
        # Memory of torch's own is aligned and keeps no more alive, which is worth a small copy.
        storage = torch.UntypedStorage(len(memory), device="cpu")
    if len(memory):
        view_of(storage.data_ptr(), len(memory), storage)[:] = memory
    return storage


def _gpu_in_use() -> str | None:
    """Starting CUDA here would take seconds, and memory on what may be another rank's GPU."""
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else None


def _rebuild_cuda_storage(memory: Buffer) -> Any:
    import torch

    storage = _rebuild_storage(memory)
    if (gpu := _gpu_in_use()) is None:
        return storage
    with _AsItIs():
        return torch.serialization.default_restore_location(storage, gpu)


def _rebuild_fake(data: Any, requires_grad: bool) -> Any:
    """One with no values stays a cuda tensor, as on the CPU it would be a mass of zeros."""
    import torch

    if (gpu := _gpu_in_use()) is None and not data.is_meta:
        return data.requires_grad_(requires_grad)
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild(data, data.dtype, gpu or "cuda", requires_grad)


def _rebuild_wrapper(*args: Any) -> Any:
    import torch

    *traits, device, requires_grad = args
    if device.type == "cuda":
        device = torch.device(_gpu_in_use() or "cpu")
    return torch._utils._rebuild_wrapper_subclass(*traits, device, requires_grad)


def _rebuild(
    subclass: Any,
    storage: Any,
    dtype: str,
    view: tuple[Any, ...],
    quantizer: dict[str, Any] | None,
    names: tuple[str | None, ...] | None,
    requires_grad: bool,
) -> Any:
    import torch

    with _AsItIs():
        tensor = _tensor_on(storage, _View(getattr(torch, dtype), *view), quantizer)
        if names is not None:
            tensor.rename_(*names)
        if subclass is not None:
            return torch.Tensor._make_subclass(subclass, tensor, requires_grad)
        return tensor.requires_grad_() if requires_grad else tensor


def _set_state(tensor: Any, boxed: tuple[Any]) -> None:
    """The state is boxed because pickle would skip None, which torch gives to `__setstate__`."""
    import torch

    if type(tensor).__setstate__ is torch.Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, *boxed)
    else:
        tensor.__setstate__(*boxed)

"""Making a rank's tensors match what the controller was told to expect."""

from collections.abc import Sequence
from typing import Any

import torch

from monarch.runtime.seam import DeviceQueue
from monarch.tensor_engine._wire.kernel import Kernel, flat_results
from monarch.tensor_engine._wire.layout import CPU, Layout, Predicted


def storage_id(tensor: Any) -> int:
    address: int = tensor.untyped_storage()._cdata
    return address


def device_for(layout: Layout, queue: DeviceQueue) -> Any:
    return queue.cuda() if layout.cuda else CPU


def _has_strides(tensor: Any, layout: Layout) -> bool:
    steps = zip(layout.shape, layout.strides, tensor.stride(), strict=True)
    return all(size == 1 or ours == theirs for size, ours, theirs in steps) or not layout.numel


def _copy_as(layout: Layout, tensor: Any) -> Any:
    if 0 in layout.strides:  # nothing can be copied into an expanded view
        return tensor.clone()
    with torch._C.DisableTorchFunction():
        memory = torch.empty(layout.span, dtype=tensor.dtype, device=tensor.device)
        return memory.as_strided(layout.shape, layout.strides, layout.offset).copy_(tensor)


def conform(tensor: Any, predicted: Predicted) -> Any:
    """A kernel may choose other strides than predicted, and views made later rely on them."""
    layout = predicted.layout
    assert layout is not None
    if tensor is None or predicted.source >= 0 or tensor.shape != layout.shape:
        return tensor  # such as a by-product that only this device's backward reads
    return tensor if _has_strides(tensor, layout) else _copy_as(layout, tensor)


def require_forms(values: Sequence[Any], layouts: Sequence[Layout | None]) -> None:
    """For values that leave the engine. A few ops' by-products differ from device to device."""
    with torch._C.DisableTorchFunction():
        for value, layout in zip(values, layouts, strict=True):
            if layout and (value.shape != layout.shape or value.dtype is not layout.dtype):
                dtype = str(value.dtype).removeprefix("torch.")
                raise RuntimeError(
                    f"the script took a Tensor to be {layout}, but this device's kernel made"
                    f" {dtype}{list(value.shape)}. Call the op that made it through monarch.remote."
                )


def as_predicted(tensor: Any, predicted: Predicted, aliases_input: bool) -> Any:
    """For a function's result, of which only the shape, dtype and device need be as predicted."""
    layout = predicted.layout
    assert layout is not None
    fits = _has_strides(tensor, layout) and tensor.storage_offset() == layout.offset
    if fits and (predicted.source >= 0 or not aliases_input):
        return tensor
    return _copy_as(layout, tensor)


def results_of(kernel: Kernel, result: Any) -> list[Any]:
    if kernel.positions is None:
        (predicted,) = kernel.outputs
        assert predicted.layout is not None
        # The controller's default dtype may not be ours.
        return [conform(result.to(predicted.layout.dtype), predicted)]
    flat = flat_results(result)
    return [conform(flat[at], it) for at, it in zip(kernel.positions, kernel.outputs, strict=True)]


def pretend(kernel: Kernel, operands: Sequence[Any], queue: DeviceQueue) -> list[Any]:
    """An op's results where cuda tensors have no data."""
    for index in kernel.mutated:
        if not kernel.inputs[index].cuda:
            queue.warn_of_zeros()
            operands[index].zero_()
    results = []
    for layout, source, _ in kernel.outputs:
        assert layout is not None
        if source >= 0:
            results.append(layout.over(operands[source]))
        elif layout.cuda:
            shape, strides, cuda = layout.shape, layout.strides, queue.cuda()
            results.append(torch.empty_strided(shape, strides, dtype=layout.dtype, device=cuda))
        else:
            queue.warn_of_zeros()
            results.append(layout.zeros(CPU))
    return results


def from_bytes(layout: Layout, data: bytes, queue: DeviceQueue) -> Any:
    device = device_for(layout, queue)
    if not data:
        return layout.zeros(device)
    return (
        torch.frombuffer(bytearray(data), dtype=layout.dtype)
        .view(layout.shape)
        .to(device, copy=True)
    )


def to_host(tensor: Any, queue: DeviceQueue) -> Any:
    with torch._C.DisableTorchFunction():
        if queue.shapes_only and tensor.is_meta:
            queue.warn_of_zeros()
            return torch.zeros(tensor.shape, dtype=tensor.dtype, device=CPU)
        return tensor.detach().to(CPU, copy=queue.is_cuda(tensor))

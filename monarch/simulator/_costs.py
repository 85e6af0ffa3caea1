"""What an op or a collective costs on a device."""

import dataclasses
import math
from typing import Any, Final

import torch
from torch.utils.flop_counter import flop_registry

from monarch._public import public
from monarch.tensor_engine._wire.kernel import Kernel, bind
from monarch.tensor_engine._wire.layout import CUDA_STAND_IN, Layout

FLAT_OP_S: Final = 10e-6
FLAT_COMMUNICATION_S: Final = 100e-6


@public("monarch.simulator")
@dataclasses.dataclass(frozen=True)
class Device:
    """The speeds and the memory of one kind of GPU, from which a `Simulator` makes its estimates.

    Args:
        name: What to call it.
        flops: Operations per second, in matrix products of 16 bits or fewer.
        flops_32: Operations per second, in wider ones.
        memory_bandwidth: Bytes per second, to and from its own memory.
        memory: The bytes that it can hold.
        link_bandwidth: Bytes per second, each way, between the devices of a host.
        network_bandwidth: Bytes per second, each way and for each device, between hosts.
        op_latency: The seconds that each op takes to launch.
        link_latency: The seconds for each hop within a host.
        network_latency: The seconds for each hop between hosts.

    Raises:
        ValueError: A figure is not a number above 0. A latency may be 0.
    """

    name: str
    flops: float
    flops_32: float
    memory_bandwidth: float
    memory: float
    link_bandwidth: float
    network_bandwidth: float
    op_latency: float = 3e-6
    link_latency: float = 3e-6
    network_latency: float = 10e-6

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self)[1:]:
            value, may_be_zero = getattr(self, field.name), field.name.endswith("latency")
            if not isinstance(value, int | float) or not (
                value > 0 or (may_be_zero and value == 0)
            ):
                raise ValueError(f"Device {field.name} must be a number above 0, not {value!r}")


# The makers' peak figures, without sparsity.
DEVICES: Final = {
    device.name: device
    for device in (
        Device("A100", 312e12, 19.5e12, 2.0e12, 80e9, 300e9, 25e9),
        Device("H100", 989e12, 67e12, 3.35e12, 80e9, 450e9, 50e9),
        Device("H200", 989e12, 67e12, 4.8e12, 141e9, 450e9, 50e9),
    )
}


class CostModel:
    """With no device, every op and every collective takes a fixed time."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self.capacity_bytes = math.inf if device is None else device.memory
        self._known: dict[int, tuple[Kernel, float]] = {}

    def op_time(self, kernel: Kernel | None) -> float:
        """A kernel of None is a remote function, whose work is unknown."""
        device = self.device
        if device is None or kernel is None:
            return FLAT_OP_S if device is None else device.op_latency
        if id(kernel) not in self._known:
            self._known[id(kernel)] = (kernel, _roofline(device, kernel))
        return self._known[id(kernel)][1]

    def link_time(self, size_bytes: float, hops: int, same_host: bool) -> float:
        device = self.device
        if device is None:
            return FLAT_COMMUNICATION_S
        if same_host:
            return hops * device.link_latency + size_bytes / device.link_bandwidth
        return hops * device.network_latency + size_bytes / device.network_bandwidth


def _roofline(device: Device, kernel: Kernel) -> float:
    fresh = [it.layout for it in kernel.outputs if it.layout and it.source < 0]
    is_allocation = "empty" in kernel.name
    if not kernel.uses_cuda or is_allocation or not (fresh or kernel.mutated):
        return 0.0
    written = [*fresh, *(kernel.inputs[index] for index in kernel.mutated)]
    memory_s = sum(map(_bytes, (*kernel.inputs, *written))) / device.memory_bandwidth
    rate = device.flops if written[0].dtype.itemsize <= 2 else device.flops_32
    return device.op_latency + max(memory_s, _flops(kernel) / rate)


def _bytes(layout: Layout) -> int:
    size: int = min(layout.numel, layout.span) * layout.dtype.itemsize  # less if it is expanded
    return size


def _flops(kernel: Kernel) -> float:
    """Torch counts those of matrix products, convolutions and attention."""
    formula = flop_registry.get(kernel.op.overloadpacket)
    if formula is None:
        return 0.0

    def count(*args: Any, **kwargs: Any) -> float:
        return float(formula(*args, **kwargs, out_val=kernel.op(*args, **kwargs)))

    with torch._C.DisableTorchFunction():
        tensors = [layout.zeros(CUDA_STAND_IN) for layout in kernel.inputs]
        ones: Any = _Ones()
        return float(bind(count, kernel.args, kernel.kwargs)(tensors, ones, lambda: CUDA_STAND_IN))


class _Ones:
    def __getitem__(self, index: int) -> float:
        return 1.0

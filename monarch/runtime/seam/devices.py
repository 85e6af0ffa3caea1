"""The part of the seam that the tensor engine needs: accelerators and process groups."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol


class DeviceQueue(Protocol):
    """One stream's use of its proc's device.

    Calls come from that stream's thread. An actor that has been given its tensors may also call
    `adopt` and `record_event`, which then mean the CUDA stream that the actor is using.
    """

    shapes_only: bool  # cuda tensors have no data here
    is_gpu: bool
    capacity_bytes: float  # the limit that the engine must enforce, since no allocator does
    # Where time is virtual, it is given each op's name, seq and kernel.
    charge: Callable[[str, int, Any], None] | None

    def now(self) -> float: ...

    def cuda(self) -> Any:
        """The torch device on which cuda tensors live. RuntimeError if there is none."""

    def is_cuda(self, tensor: Any) -> bool: ...

    def present(self, tensor: Any) -> None:
        """That cuda tensor is about to be given to a user's code."""

    def warn_of_zeros(self) -> None:
        """A tensor with no data was read."""

    def settle(self) -> None:
        """Lets the time pass that the ops so far have cost, before another thread can tell."""

    def meeting(self, name: str, seq: int) -> AbstractContextManager[None]:
        """Surrounds a collective or a user's code."""

    def drawing(self) -> AbstractContextManager[None]:
        """Surrounds a random op on cuda tensors."""

    def keeping_generators(self) -> AbstractContextManager[None]:
        """Puts torch's random generators back afterwards."""

    def record_event(self) -> object: ...

    def wait_event(self, event: object) -> None: ...

    def adopt(self, value: object) -> None:
        """That may be a tensor from another stream, whose memory this one now uses too."""

    def finish(self) -> None:
        """Waits for this stream's work on the device."""

    def is_ruined(self) -> bool:
        """Whether a kernel has failed, after which this process can never use the device again."""

    def synchronize(self) -> None:
        """Waits for all work on the device."""

    def group(
        self, name: str, rank: int, size: int, cuda: bool | None, store: Callable[[], str]
    ) -> Any:
        """Joins a torch process group for cuda tensors, for CPU ones or, with None, for both.

        `store()` gives what one proc's `open_store` returned.
        """


class Devices(Protocol):
    has_gpus: bool  # real ones

    def queue(self, stream: str, local_rank: int) -> DeviceQueue: ...

    def abort(self, groups: Sequence[Any]) -> None:
        """Ends the kernels of all these groups at once. Work that they have queued is lost."""

    def has_failed(self, group: Any) -> bool:
        """Whether one of its collectives has failed since it was launched. It does not wait."""

    def open_store(self) -> tuple[str, object]:
        """The address of a place for groups to meet, and what keeps it open."""


@contextmanager
def span(note: Callable[[str, str, str], None], swimlane: str, name: str) -> Iterator[None]:
    """Shows a stream's work in the trace, as an actor's call is shown."""
    note("call", swimlane, name)
    try:
        yield
    except Exception:
        note("raise", swimlane, name)
        raise
    note("return", swimlane, name)


def process_group_of(store: Any, rank: int, size: int, backends: dict[str, tuple[Any, Any]]) -> Any:
    """`backends` has a kind and a backend for each type of device."""
    import torch

    group = torch.distributed.ProcessGroup(store, rank, size)
    for device, (kind, backend) in backends.items():
        group._register_backend(torch.device(device), kind, backend)
        group._set_default_backend(kind)
    return group

"""Simulated devices for the tensor engine: ops that take virtual time, on lanes of the trace."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Final

import torch

from monarch.sim._torch import cuda, groups

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc

OP_TIME_S: Final = 1e-5


class SimDevices:
    def __init__(self, proc: "SimProc") -> None:
        self._proc = proc

    def queue(self, name: str, local_rank: int) -> "SimQueue":
        return SimQueue(self._proc, name)

    def open_store(self) -> tuple[str, object]:
        return "", None  # groups meet by name


class SimQueue:
    """Ops run at once and owe their time, which spares a switch of carrier for each."""

    def __init__(self, proc: "SimProc", lane: str) -> None:
        self.shapes_only = proc.world.tensors == "fake"
        self.charge: Callable[[str, Any], None] | None = self._charge
        self._proc = proc
        self._lane = lane
        self._observer = proc.world.observer
        self._device = torch.device("meta" if self.shapes_only else "cpu")
        self._owed_s = 0.0
        self._ops = 0
        self._observer.actor_spawned(lane, proc.id)

    def cuda(self) -> Any:
        return self._device

    def is_cuda(self, tensor: Any) -> bool:
        return cuda.is_cuda(tensor)

    def present(self, tensor: Any) -> None:
        cuda.mark_cuda(tensor)

    def settle(self) -> None:
        if self._ops:
            name, owed_s = f"{self._ops} op{'s' * (self._ops > 1)}", self._owed_s
            self._ops, self._owed_s = 0, 0.0
            with self._span(name):
                self._proc.sleep(owed_s, "its ops to finish")

    def meeting(self, name: str) -> contextlib.AbstractContextManager[None]:
        self.settle()
        return self._span(name)

    def keeping_generators(self) -> Any:
        return torch.random.fork_rng([])

    def record_event(self) -> object:
        return None

    def wait_event(self, event: object) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def group(
        self, name: str, rank: int, size: int, cuda: bool | None, store: Callable[[], str]
    ) -> Any:
        return groups.new_group(self._proc, name, rank, size)

    def _charge(self, name: str, kernel: Any) -> None:
        self._ops += 1
        self._owed_s += OP_TIME_S

    @contextlib.contextmanager
    def _span(self, name: str) -> Iterator[None]:
        self._observer.note("call", self._lane, name)
        try:
            yield
        except Exception:
            self._observer.note("raise", self._lane, name)
            raise
        self._observer.note("return", self._lane, name)

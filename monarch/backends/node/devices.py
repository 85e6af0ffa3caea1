"""Real devices for the tensor engine: CUDA streams and events, NCCL and gloo."""

import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import cuda as gpus

from monarch.backends.net import addresses
from monarch.runtime import ids
from monarch.runtime.proc import context
from monarch.runtime.roster import ProcRoster
from monarch.runtime.seam import Backend, Observer, process_group_of, span

# A rank may be far behind its peers. That one has died is for the runtime to find out.
_TIMEOUT: Final = timedelta(days=7)
_Kind: Final = dist.ProcessGroup.BackendType
_CUDA: Final = torch.device("cuda")
_ERROR_HANDLING: Final = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_environment_lock: Final = threading.Lock()


def gpu_for(local_rank: int, host: str, procs: ProcRoster, count: int) -> int | None:
    """The index of a rank's GPU among the `count` that it sees, or None if there is none for it."""
    hosts = dict.fromkeys((*procs.hosts, *map(ids.host_of, procs.replaced.values()), host))
    beside = [other for other in hosts if _machine_of(other) == _machine_of(host)]
    if len(beside) * procs.per_host <= count:
        return beside.index(host) * procs.per_host + local_rank
    if local_rank < count:
        return local_rank
    # What it was shown may be its alone. If not, NCCL will say so.
    return local_rank % count if count and "CUDA_VISIBLE_DEVICES" in os.environ else None


def _machine_of(host: str) -> str | None:
    worker = ids.worker_of(host)
    return addresses.host(worker) if worker else None


@contextlib.contextmanager
def _without_watchdog() -> Iterator[None]:
    """For making an NCCL group. Its watchdog would end this process for a peer's death."""
    with _environment_lock:
        users = os.environ.get(_ERROR_HANDLING)
        os.environ[_ERROR_HANDLING] = "0"
        try:
            yield
        finally:
            if users is None:
                del os.environ[_ERROR_HANDLING]
            else:
                os.environ[_ERROR_HANDLING] = users


def _nccl_of(group: Any) -> Any:
    return group._get_backend(_CUDA) if _CUDA in group._device_types else None


class RealDevices:
    def __init__(self, backend: Backend, address: str) -> None:
        self._backend = backend
        self.has_gpus = gpus.is_available()
        family, location = addresses.parse(address)
        self._host = "127.0.0.1" if family == socket.AF_UNIX else location[0]

    def queue(self, stream: str, local_rank: int) -> "RealQueue":
        observer, swimlane, running = self._backend.observer, None, context.running()
        assert running is not None
        if observer is not None:
            swimlane = (observer, f"stream {stream} of {running.id}")
            observer.actor_spawned(swimlane[1], running.proc.id)
        count = gpus.device_count() if self.has_gpus else 0
        index = gpu_for(local_rank, ids.host_of(running.proc.id), running.procs()[0], count)
        shortage = (
            f"local rank {local_rank} needs a GPU of its own, and its host has {count} that torch"
            ' can use. Start fewer procs on each host, use device="cpu", or run in the simulator.'
        )
        return RealQueue(self._host, index, shortage, swimlane)

    def abort(self, groups: Sequence[Any]) -> None:
        """As torch's `_abort_process_group` does, since aborts one by one can deadlock."""
        backends = [nccl for group in reversed(groups) if (nccl := _nccl_of(group)) is not None]
        if backends:
            backends[0]._group_start()
            try:
                for nccl in backends:
                    nccl.abort()
            finally:
                backends[0]._group_end()

    def has_failed(self, group: Any) -> bool:
        get_error = getattr(_nccl_of(group), "get_error", None)  # torch 2.6 has none
        return get_error is not None and get_error().name != "SUCCESS"

    def open_store(self) -> tuple[str, object]:
        """On a socket of ours, since torch's own would listen on every interface."""
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        listener = socket.create_server((self._host, 0), family=family)
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            self._host,
            port,
            is_master=True,
            timeout=_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=torch.__version__ >= "2.11",  # in 2.6 that server refuses a socket
        )
        return f"{self._host} {port}", store


class RealQueue:
    shapes_only = False
    capacity_bytes = math.inf
    charge: Callable[[str, int, Any], None] | None = None

    def __init__(
        self, host: str, index: int | None, shortage: str, swimlane: tuple[Observer, str] | None
    ) -> None:
        self._swimlane = swimlane
        self._host = host
        self._shortage = shortage
        self._store: Any = None
        self._device: Any = None
        self.is_gpu = index is not None
        if self.is_gpu:
            self._device = torch.device("cuda", index)
            gpus.set_device(self._device)
            gpus.set_stream(gpus.Stream(self._device))

    def now(self) -> float:
        return time.time()

    def cuda(self) -> Any:
        if self._device is None:
            raise RuntimeError(self._shortage)
        return self._device

    def is_cuda(self, tensor: Any) -> bool:
        return bool(tensor.is_cuda)

    def present(self, tensor: Any) -> None:
        pass

    def warn_of_zeros(self) -> None:
        pass

    def settle(self) -> None:
        pass

    def meeting(self, name: str, seq: int) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext()
            if self._swimlane is None
            else span(self._swimlane[0].note, self._swimlane[1], name)
        )

    def drawing(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def keeping_generators(self) -> Any:
        return torch.random.fork_rng([] if self._device is None else [self._device])

    def record_event(self) -> object:
        return None if self._device is None else self._stream().record_event()

    def wait_event(self, event: object) -> None:
        if event is not None:
            self._stream().wait_event(event)

    def adopt(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            value.record_stream(gpus.current_stream(value.device))

    def finish(self) -> None:
        if self._device is not None:
            self._stream().synchronize()

    def is_ruined(self) -> bool:
        try:
            if self._device is not None:
                self._stream().query()
        except RuntimeError:
            return True
        return False

    def synchronize(self) -> None:
        if self._device is not None:
            gpus.synchronize(self._device)

    def group(
        self, name: str, rank: int, size: int, cuda: bool | None, store: Callable[[], str]
    ) -> Any:
        if self._store is None:
            host, port = store().split()
            self._store = dist.TCPStore(host, int(port), timeout=_TIMEOUT)
        backends = {}
        if not cuda:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._host)]
            options._timeout = _TIMEOUT
            gloo = dist.ProcessGroupGloo(self._place(name, "gloo"), rank, size, options)
            backends["cpu"] = (_Kind.GLOO, gloo)
        if cuda or (cuda is None and self._device is not None):
            self.cuda()
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = _TIMEOUT
            with _without_watchdog():
                nccl = dist.ProcessGroupNCCL(self._place(name, "nccl"), rank, size, options)
            backends["cuda"] = (_Kind.NCCL, nccl)
        return process_group_of(self._place(name, "group"), rank, size, backends)

    def _stream(self) -> Any:
        return gpus.current_stream(self._device)

    def _place(self, name: str, part: str) -> Any:
        return dist.PrefixStore(f"{name}/{part}", self._store)

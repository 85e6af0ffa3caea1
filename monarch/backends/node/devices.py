"""Real devices for the tensor engine: CUDA streams and events, NCCL and gloo."""

import contextlib
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Final

import torch
import torch.distributed as dist

from monarch.backends.net import addresses
from monarch.runtime.proc import context
from monarch.runtime.seam import Backend, Observer, process_group_of, span

# A rank may be far behind its peers. That one has died is for the runtime to find out.
_TIMEOUT: Final = timedelta(days=7)
_Kind: Final = dist.ProcessGroup.BackendType


class RealDevices:
    def __init__(self, backend: Backend, address: str) -> None:
        self._backend = backend
        family, location = addresses.parse(address)
        self._host = "127.0.0.1" if family == socket.AF_UNIX else location[0]

    def queue(self, stream: str, local_rank: int) -> "RealQueue":
        observer, swimlane = self._backend.observer, None
        if observer is not None and (running := context.running()) is not None:
            swimlane = (observer, f"stream {stream} of {running.id}")
            observer.actor_spawned(swimlane[1], running.proc.id)
        return RealQueue(self._host, local_rank, swimlane)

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
    charge: Callable[[str, int, Any], None] | None = None

    def __init__(self, host: str, local_rank: int, swimlane: tuple[Observer, str] | None) -> None:
        self._swimlane = swimlane
        self._host = host
        self._store: Any = None
        self._device: Any = None
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        # A rank that was given one GPU of its own sees it as the first.
        is_narrowed = count == 1 and os.environ.get("CUDA_VISIBLE_DEVICES") == str(local_rank)
        index = 0 if is_narrowed else local_rank
        self._shortage = (
            f"local rank {local_rank} needs a GPU of its own, and its host has {count} that torch"
            ' can use. Start fewer procs on each host, use device="cpu", or run in the simulator.'
        )
        self.is_gpu = index < count
        if self.is_gpu:
            self._device = torch.device("cuda", index)
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(torch.cuda.Stream(self._device))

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
        return None if self._device is None else torch.cuda.current_stream().record_event()

    def wait_event(self, event: object) -> None:
        if event is not None:
            torch.cuda.current_stream().wait_event(event)

    def adopt(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            value.record_stream(torch.cuda.current_stream())

    def finish(self) -> None:
        if self._device is not None:
            torch.cuda.current_stream().synchronize()

    def abort(self, group: Any) -> None:
        if self._device is not None and torch.device("cuda") in group._device_types:
            group._get_backend(self._device).abort()

    def synchronize(self) -> None:
        if self._device is not None:
            torch.cuda.synchronize()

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
            nccl = dist.ProcessGroupNCCL(self._place(name, "nccl"), rank, size, options)
            backends["cuda"] = (_Kind.NCCL, nccl)
        return process_group_of(self._place(name, "group"), rank, size, backends)

    def _place(self, name: str, part: str) -> Any:
        return dist.PrefixStore(f"{name}/{part}", self._store)

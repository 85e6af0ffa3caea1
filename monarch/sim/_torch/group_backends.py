"""A stock group's backends, as one rank uses them: what they refuse, and the streams they use."""

import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING

import torch

from monarch.sim._backend import SimProc
from monarch.sim._torch import labels, nccl
from monarch.sim._torch.collectives import Part
from monarch.sim._torch.cuda import Gpus, gpus_of
from monarch.sim._torch.memory import owner_of
from monarch.sim._torch.meter import Meter, Span
from monarch.sim._torch.regions import Region
from monarch.sim._torch.stream_order import TIME, Access, Launch, Op, Queue, users_line
from monarch.sim._torch.work import SimWork

if TYPE_CHECKING:
    from monarch.sim._torch.meeting import Member

_TRANSFERS = ("send", "recv")


class GroupBackends:
    def __init__(self, proc: SimProc, member: "Member", config: str) -> None:
        """`config` is such as "cpu:gloo,cuda:nccl"."""
        self._gpus = gpus_of(proc)
        self._member = member
        self._label = member.meeting.label
        self._backends = dict(pair.split(":") for pair in config.split(","))
        self._claimed: set[tuple[int, int | None]] = set()
        self._queues: dict[tuple[int, int | None], Queue] = {}

    def claim(self, index: int, peer: int | None = None) -> None:
        """NCCL is about to use this GPU, for the whole group or for one peer."""
        if self._backends.get("cuda") == "nccl" and (index, peer) not in self._claimed:
            nccl.claim_gpu(self._gpus.proc, self._member, self._gpus.name_of(index), peer)
            self._claimed.add((index, peer))

    def begin(
        self,
        post: Callable[[], SimWork],
        part: Part,
        is_coalescing: bool,
        peer: int | None = None,
        tag: int = 0,
    ) -> SimWork:
        """Posts it, unless its backend would refuse it or it races with another stream."""
        gpus, callers = self._gpus, nccl.callers()
        # On a GPU their bytes go through the current device. Ours stay on the CPU.
        has_objects = any("_object" in name for name in callers)
        is_batched = is_coalescing or not callers or "batch_isend_irecv" in callers
        with torch._C.DisableTorchFunction():
            tensors = (*part.inputs, *part.outputs)
            indices = [labels.index_of(labels.memory_of(tensor)) for tensor in tensors]
            index = next((index for index in indices if index is not None), None)
            if index is None and gpus.meter is not None and tensors:  # as for DDP's buckets
                owner = owner_of(labels.memory_of(tensors[0]))
                index = None if owner is None else owner.memory.index
            if callers and not has_objects:
                self._refuse_devices(part, index, indices)
            on_gpu = index is not None or "cpu" not in self._backends
            backend = self._backends.get("cuda" if on_gpu else "cpu")
            if backend == "nccl" and (tensors or part.kind == "barrier"):
                part.backend = "nccl"
            if backend == "nccl" and tensors:
                self._check_nccl(
                    part, peer, tag, is_batched, gpus.current if has_objects else index
                )
            elif backend == "gloo" and part.kind in _TRANSFERS and not tensors[0].is_contiguous():
                raise RuntimeError(
                    f"tensor must be contiguous: gloo refuses {part} with strides"
                    f" {tensors[0].stride()}. Pass a tensor from .contiguous()."
                )
        waits_for_gpu = (has_objects or part.kind == "barrier") and gpus.in_use
        if index is None and not (waits_for_gpu and self._backends.get("cuda") == "nccl"):
            return post()
        index = gpus.current if index is None else index
        op = self._enqueue(part, index, None if is_batched else peer, backend)
        if (meter := gpus.meter) is not None:
            part.ready_ns = meter.ready_ns(op.queue)
        work = post()
        launch = gpus.order.launch(op, blocks_host=waits_for_gpu or backend != "nccl")
        if part.kind == "send":
            sending = weakref.ref(work)
            launch.has_arrived = lambda: (it := sending()) is None or it.exchange is None
        work.on_seen = lambda by_host: launch.finish(None if by_host else gpus.queue(index))
        if meter is not None:
            _Timed(gpus, meter, work, launch, index)
        return work

    def close(self) -> None:
        for queue in self._queues.values():
            self._gpus.order.host_waits_for(queue.seen)

    def _refuse_devices(self, part: Part, index: int | None, indices: list[int | None]) -> None:
        if index is not None and "cuda" not in self._backends:
            raise RuntimeError(
                f"No backend type associated with device type cuda: {self._label} takes only CPU"
                f" tensors, and so refuses {part}"
            )
        if "cpu" in self._backends and index is None:
            return
        pairs = zip((*part.inputs, *part.outputs), indices, strict=True)
        has_cpu_tensor = any(its_index is None and tensor.is_cpu for tensor, its_index in pairs)
        if has_cpu_tensor and self._backends.get("cuda") == "nccl" and _labels_are_complete():
            raise RuntimeError(
                "No backend type associated with device type cpu: NCCL takes only cuda tensors,"
                f" and so refuses {part} on {self._label}. Move its tensors to the GPU, or keep"
                ' them all on the CPU and give the group the backend "cpu:gloo,cuda:nccl".'
            )

    def _check_nccl(
        self, part: Part, peer: int | None, tag: int, is_batched: bool, index: int | None
    ) -> None:
        nccl.refuse_arguments(part)
        if part.kind == "recv" and peer is None:
            raise RuntimeError(
                "ProcessGroupNCCL does not support recvAnysource: NCCL cannot receive from just any"
                " rank. Give recv a src."
            )
        if index is None and len(self._gpus.ledger.peak) == 1:
            [index] = self._gpus.ledger.peak  # C++ made the tensor, and there is only one candidate
        if index is not None:
            self.claim(index, peer)
        if peer is not None:
            transfer = nccl.Transfer.of(part, peer, tag, is_batched)
            nccl.pair_up(self._gpus.proc, self._member, transfer)

    def _enqueue(self, part: Part, index: int, peer: int | None, backend: str | None) -> Op:
        """On the stream of the group, or of a pair of ranks, which waits for the current one."""
        order = self._gpus.order
        if (index, peer) not in self._queues:
            name = f"{'NCCL' if backend == 'nccl' else backend}'s stream for {self._label}"
            self._queues[index, peer] = order.new_queue(name, is_collective=True)
        queue = self._queues[index, peer]
        queue.wait_for(self._gpus.queue(index).seen)
        op = queue.add(part.kind, users_line())
        for tensors, writes in ((part.inputs, False), (part.outputs, True)):
            for tensor in tensors:
                memory = labels.memory_of(tensor)
                if labels.index_of(memory) is not None and (region := Region.of(tensor)):
                    order.check(memory, access := Access(op, writes, region))
                    order.record(memory, access)
        return op


class _Timed:
    """Makes whoever waits for a collective wait until the time at which it would end."""

    def __init__(self, gpus: Gpus, meter: Meter, work: SimWork, launch: Launch, index: int) -> None:
        self._gpus, self._meter, self._launch, self._index = gpus, meter, launch, index
        self._work = weakref.proxy(work)  # a cycle would keep its tensors' memory
        self._end_ns: int | None = None
        work.on_seen, work.on_future = self._seen, self._given_to_future

    def _learn_end(self) -> int:
        if self._end_ns is None:
            start_ns, self._end_ns = self._work.span_ns
            op = self._launch.op
            op.queue.wait_for({TIME: self._end_ns})
            self._meter.note(Span(op.queue.name, op.name, start_ns, self._end_ns, True))
        return self._end_ns

    def _seen(self, by_host: bool) -> None:
        self._launch.clock[TIME] = self._learn_end()
        self._launch.finish(None if by_host else self._gpus.queue(self._index))

    def _given_to_future(self) -> None:
        """We cannot see who waits for it. In a backward pass, as with DDP, that is its end."""
        thread, end_ns = self._gpus.thread(), self._learn_end()
        if thread.backward is None:
            self._gpus.queue(self._index).wait_for({TIME: end_ns})
        else:
            thread.futures_end_ns = max(thread.futures_end_ns, end_ns)
        self._launch.clock[TIME] = 0
        self._launch.finish(None)


def _labels_are_complete() -> bool:
    """Not in a backward pass or inside another op, where tensors come straight from C++."""
    if torch._C._current_graph_task_id() != -1:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "__torch_dispatch__":
            return False
        if frame.f_globals.get("__name__") == "monarch.sim._torch.cuda_mode":
            module = getattr(frame.f_locals.get("func"), "__module__", "")
            if module != "torch.distributed.distributed_c10d":
                return False
        frame = frame.f_back
    return True

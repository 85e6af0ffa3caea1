"""A `torch.distributed.ProcessGroup` whose members are simulated procs."""

import contextlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from monarch.sim._backend import SimProc
from monarch.sim._channel import Far
from monarch.sim._torch import far_parts, meeting
from monarch.sim._torch.collectives import Op, Part
from monarch.sim._torch.work import AllOf, FarWork, SimWork

Tensors: TypeAlias = Tensor | Sequence[Tensor]


def new_group(proc: SimProc, name: str, rank: int, size: int) -> dist.ProcessGroup:
    """Returns at once. Its waits have no timeout until `set_timeout`; `abort` ends them."""
    return SimGroup(meeting.join(proc, name, rank, size, f"group {name!r}"), name)


class SimGroup(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, member: meeting.Member, name: str, backend: str = "simulated") -> None:
        super().__init__(member.rank, member.meeting.size)
        self.member = member
        self._name = name
        self._backend = backend
        self._description = "undefined"
        self._coalesced: list[SimWork] | None = None

    def allreduce(self, tensors: Tensors, opts: Any = None, *, op: Any = None) -> SimWork:
        tensors = _list(tensors)
        return self._post(Part("all_reduce", tensors, tensors, op=_op(op or opts)))

    def reduce(self, tensors: Tensors, opts: Any = None, op: Any = None) -> SimWork:
        tensors, root = _list(tensors), self._root(opts)
        outputs = tensors if root == self.rank() else []
        return self._post(Part("reduce", tensors, outputs, root, _op(op or opts)))

    def broadcast(self, tensors: Tensors, opts: Any = None) -> SimWork:
        if (root := self._root(opts)) == self.rank():
            return self._post(Part("broadcast", _list(tensors), [], root))
        return self._post(Part("broadcast", [], _list(tensors), root))

    def allgather(self, outputs: Any, inputs: Tensors, opts: Any = None) -> SimWork:
        return self._post(Part("all_gather", _list(inputs), self._one_each("all_gather", outputs)))

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> SimWork:
        self._require_multiple("all_gather", output, input)
        return self._post(Part("all_gather", [input], [output]))

    def gather(self, outputs: Any, inputs: Tensors, opts: Any = None) -> SimWork:
        root = self._root(opts)
        outputs = self._one_each("gather", outputs) if root == self.rank() else []
        return self._post(Part("gather", _list(inputs), outputs, root))

    def scatter(self, outputs: Tensors, inputs: Any, opts: Any = None) -> SimWork:
        root = self._root(opts)
        inputs = self._one_each("scatter", inputs) if root == self.rank() else []
        return self._post(Part("scatter", inputs, _list(outputs), root))

    def reduce_scatter(self, outputs: Tensors, inputs: Any, opts: Any = None) -> SimWork:
        inputs = self._one_each("reduce_scatter", inputs)
        return self._post(Part("reduce_scatter", inputs, _list(outputs), op=_op(opts)))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> SimWork:
        self._require_multiple("reduce_scatter", input, output)
        return self._post(Part("reduce_scatter", [input], [output], op=_op(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> SimWork:
        inputs, outputs = (self._one_each("all_to_all", ts) for ts in (inputs, outputs))
        return self._post(Part("all_to_all", inputs, outputs))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_sizes: Sequence[int] | None,
        input_sizes: Sequence[int] | None,
        opts: Any = None,
    ) -> SimWork:
        return self.alltoall(self._split(output, output_sizes), self._split(input, input_sizes))

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> AllOf:
        pairs = zip(outputs, inputs, strict=True)
        return AllOf(self.member, [self.all_gather_single(*pair) for pair in pairs])

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> AllOf:
        pairs = zip(outputs, inputs, strict=True)
        return AllOf(self.member, [self.reduce_scatter_single(*pair, opts) for pair in pairs])

    def allgather_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> AllOf:
        pairs = zip(zip(*outputs, strict=True), inputs, strict=True)
        return AllOf(self.member, [self.allgather(*pair) for pair in pairs])

    def barrier(self, opts: Any = None) -> SimWork:
        return self._post(Part("barrier"))

    def connect(self, what: str) -> None:
        """Waits for all the members."""
        self._post(Part(what)).wait()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Tensors, dst: int, tag: int = 0) -> SimWork:
        return self._transfer(Part("send", inputs=_list(tensors)), self._require_rank(dst), tag)

    def recv(self, tensors: Tensors, src: int, tag: int = 0) -> SimWork:
        return self._transfer(Part("recv", outputs=_list(tensors)), self._require_rank(src), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> SimWork:
        return self._transfer(Part("recv", outputs=_list(tensors)), None, tag)

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> AllOf:
        works, self._coalesced = self._coalesced or [], None
        return AllOf(self.member, works)

    # The names vary between versions of torch.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def set_timeout(self, timeout: timedelta) -> None:
        self.member.timeout = timeout

    def abort(self) -> None:
        self.member.leave("aborted the group")

    def shutdown(self) -> None:
        """Collectives that nobody has waited for still complete, since the others may need them."""
        for work in list(self.member.unfinished):
            if work.kind not in ("send", "recv"):
                with contextlib.suppress(dist.DistBackendError):
                    work.wait()
        self.member.leave("destroyed the group")

    def getBackendName(self) -> str:
        return self._backend

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def __repr__(self) -> str:
        return f"<rank {self.rank()} of {self.size()} in simulated {self.member.meeting.label}>"

    def _post(self, part: Part) -> SimWork:
        return self._begin(self.member.meeting.collective, part)

    def _transfer(self, part: Part, peer: int | None, tag: int) -> SimWork:
        return self._begin(self.member.meeting.transfer, part, peer, tag)

    def _begin(self, post: Callable[..., SimWork], part: Part, *details: object) -> SimWork:
        if isinstance(self.member, Far):
            far = post(self.member, far_parts.Outline(part), *details)
            work: SimWork = FarWork(self.member, part, far)
        else:
            work = post(self.member, part, *details)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _root(self, opts: Any) -> int:
        return self._require_rank(getattr(opts, "rootRank", opts) or 0)

    def _require_rank(self, rank: int) -> int:
        if not 0 <= rank < self.size():
            raise ValueError(f"{self.member.meeting.label} has no rank {rank}")
        return rank

    def _one_each(self, kind: str, tensors: Any) -> list[Tensor]:
        tensors = tensors[0] if tensors and not isinstance(tensors[0], Tensor) else tensors
        if len(tensors) != self.size():
            raise ValueError(
                f"{kind} needs one tensor for each of {self.size()} ranks, not {len(tensors)}"
            )
        return list(tensors)

    def _require_multiple(self, kind: str, whole: Tensor, piece: Tensor) -> None:
        if whole.numel() != self.size() * piece.numel() or whole.dtype != piece.dtype:
            raise ValueError(
                f"{kind} over {self.size()} ranks needs {self.size() * piece.numel()} elements of"
                f" {piece.dtype} in all, not {whole.numel()} of {whole.dtype}"
            )

    def _split(self, tensor: Tensor, sizes: Sequence[int] | None) -> Sequence[Tensor]:
        if not sizes and len(tensor) % self.size():
            raise ValueError(f"all_to_all cannot divide {len(tensor)} rows by {self.size()} ranks")
        sizes = sizes or [len(tensor) // self.size()] * self.size()
        return list(torch.split_with_sizes(tensor.detach(), list(sizes)))


def _list(tensors: Tensors) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _op(opts: Any) -> Op:
    op = getattr(opts, "reduceOp", opts)
    name = getattr(getattr(op, "op", op), "name", "SUM")
    return Op(name, op.__getstate__()[1] if name == "PREMUL_SUM" else None)

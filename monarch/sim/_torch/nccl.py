"""What NCCL refuses, or silently gets wrong, and the simulator's own group would simply do.

A mistake that takes two ranks is found in the controller's process, by whichever makes it second.
It breaks the group for the ranks that it involves, so that each gets the same error.
"""

import dataclasses
import os
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Final

import torch
import torch.distributed as dist
from torch import Tensor

from monarch.sim._backend import SimProc
from monarch.sim._channel import in_controllers_process
from monarch.sim._torch.collectives import Part
from monarch.sim._torch.stream_order import users_line

if TYPE_CHECKING:
    from monarch.sim._torch.meeting import Meeting, Member

_NO_SUCH_TYPE: Final = (torch.int16, torch.uint16)
_BITWISE: Final = ("BAND", "BOR", "BXOR")
_FORMATS: Final = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_BUFFER_BYTES: Final = 4 * 2**20  # NCCL_BUFFSIZE. A send that fits may end before its recv starts.
_ON_THE_WAY: Final = (
    "monarch.sim.",
    "monarch.faults.",
    "torch.overrides",
    "torch.distributed.c10d_logger",
    "torch.utils._device",
    "typing_extensions",
)


def callers() -> list[str]:
    """The functions of `torch.distributed` through which Python code has reached a group."""
    frame: FrameType | None = sys._getframe(1)
    names = []
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module == "torch.distributed.distributed_c10d":
            names.append(frame.f_code.co_name)
        elif not module.startswith(_ON_THE_WAY):
            break
        frame = frame.f_back
    return names


def refuse_arguments(part: Part) -> None:
    """Raises what torch's NCCL backend would, for a mistake that one rank makes alone."""
    if part.op_name in _BITWISE:
        raise ValueError(
            f"Cannot use ReduceOp.{part.op_name} with NCCL, which has no bitwise reductions. For"
            " flags, use MIN or MAX; or reduce a CPU tensor over gloo."
        )
    for tensor in (*part.inputs, *part.outputs):
        if tensor.layout is not torch.strided:
            raise ValueError(f"Tensors must be CUDA and dense: NCCL refuses a sparse one in {part}")
        if tensor.dtype in _NO_SUCH_TYPE:
            raise TypeError(
                "Input tensor data type is not supported for NCCL process group: NCCL has no"
                f" 16-bit integers, so it refuses {part}. Convert the tensor, or view it as uint8."
            )
    for tensor in _handed_over(part):
        if part.kind in ("send", "recv", "all_to_all"):
            is_accepted = _is_dense(tensor)
        else:
            is_accepted = any(tensor.is_contiguous(memory_format=it) for it in _FORMATS)
        if not is_accepted:
            raise ValueError(
                f"Tensors must be contiguous, but one in {part} has strides {tensor.stride()}. NCCL"
                " moves a flat run of memory, so on a GPU torch refuses this, or the wrong elements"
                " travel. Pass a tensor from .contiguous()."
            )


def _handed_over(part: Part) -> Iterable[Tensor]:
    """torch copies the other tensors to or from a flat buffer of its own."""
    if part.kind == "all_gather" and part.outputs[0].numel() == part.inputs[0].numel():
        return part.inputs
    if part.kind == "all_gather" and len(part.outputs) > 1:
        return part.inputs
    if part.kind == "reduce_scatter" and len(part.inputs) > 1:
        return part.outputs
    return (*part.inputs, *part.outputs)


def _layout(tensor: Tensor) -> tuple[tuple[int, int], ...]:
    """Each dimension's stride and size, the same for all tensors that are contiguous."""
    if tensor.is_contiguous():
        return ()
    return tuple(it for it in zip(tensor.stride(), tensor.shape, strict=True) if it[1] > 1)


def _is_dense(tensor: Tensor) -> bool:
    expected = 1
    for stride, size in sorted(_layout(tensor)):
        if stride != expected:
            return False
        expected *= size
    return True


@dataclasses.dataclass(eq=False)
class Transfer:
    """A send or a recv, as far as its peer is concerned."""

    kind: str
    peer: int
    tag: int
    is_batched: bool
    layout: object
    strides: tuple[int, ...]
    size_bytes: int
    place: str
    partner: "Transfer | None" = None
    has_started: bool = False  # nothing is ahead of it on its stream

    @classmethod
    def of(cls, part: Part, peer: int, tag: int, is_batched: bool) -> "Transfer":
        tensor, line = (part.inputs or part.outputs)[0], users_line()
        place = "" if line is None else f" ({os.path.basename(line[0])}:{line[1]})"
        size_bytes = tensor.numel() * tensor.element_size()
        return cls(
            part.kind, peer, tag, is_batched, _layout(tensor), tensor.stride(), size_bytes, place
        )


class _Communicator:
    def __init__(self) -> None:
        self.gpus: dict[int, tuple[str, str]] = {}  # by rank: its host, and the GPU's name there
        self.ranks_on: dict[tuple[str, str], dict[int, None]] = defaultdict(dict)
        self.unmatched: dict[tuple[int, int], deque[Transfer]] = defaultdict(deque)  # by from, to
        self.streams: dict[tuple[int, int], deque[Transfer]] = defaultdict(deque)  # by rank, peer
        self.connected: set[tuple[int, int]] = set()
        self.refusal: str | None = None


_communicators: "weakref.WeakKeyDictionary[Meeting, _Communicator]" = weakref.WeakKeyDictionary()


def _communicator(member: "Member") -> _Communicator:
    if member.meeting not in _communicators:
        _communicators[member.meeting] = _Communicator()
    return _communicators[member.meeting]


@in_controllers_process
def claim_gpu(proc: SimProc, member: "Member", gpu: str, peer: int | None) -> None:
    """For all the group's collectives, or for transfers with that peer."""
    shared, place = _communicator(member), (proc.host.name, gpu)
    if shared.refusal is not None:
        raise dist.DistBackendError(shared.refusal)
    if member.rank in shared.gpus:
        del shared.ranks_on[shared.gpus[member.rank]][member.rank]
    others = [rank for rank in shared.ranks_on[place] if peer in (None, rank)]
    shared.gpus[member.rank], shared.ranks_on[place][member.rank] = place, None
    if others:
        first, second = sorted((others[0], member.rank))
        shared.refusal = (
            f"Duplicate GPU detected: ranks {first} and {second} of {member.meeting.label} are both"
            f" on GPU {gpu} of {proc.host.name}, and NCCL refuses ranks that share a GPU. Call"
            ' torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) first, in the same thread.'
        )
        _break(member, member.meeting.members, shared.refusal)


@in_controllers_process
def pair_up(proc: SimProc, member: "Member", ours: Transfer) -> None:
    """NCCL gives the nth send to the nth recv, and runs a pair's unbatched transfers in turn."""
    shared, rank = _communicator(member), member.rank
    way = (rank, ours.peer) if ours.kind == "send" else (ours.peer, rank)
    waiting, problem = shared.unmatched[way], None
    if waiting and waiting[0].kind != ours.kind:
        theirs = ours.partner = waiting.popleft()
        theirs.partner = ours
        problem = _mismatch(way, *((ours, theirs) if ours.kind == "send" else (theirs, ours)))
    else:
        waiting.append(ours)
    if ours.is_batched or ours.peer == rank:
        ours.has_started = True
    else:
        shared.streams[rank, ours.peer].append(ours)
    problem = problem or _deadlock(shared, rank, ours.peer)
    if problem is not None:
        _break(member, (rank, ours.peer), f"on {member.meeting.label}, {problem}")


def _mismatch(way: tuple[int, int], send: Transfer, recv: Transfer) -> str | None:
    sender, receiver = f"rank {way[0]}'s send{send.place}", f"rank {way[1]}'s recv{recv.place}"
    if send.tag != recv.tag:
        return (
            f"{sender} has tag {send.tag}, and {receiver} has tag {recv.tag}. NCCL ignores tags, so"
            " on a GPU this recv would silently get that send's data. Receive in the order of"
            " the sends."
        )
    if send.layout != recv.layout:
        return (
            f"{sender} has strides {send.strides}, and {receiver} has strides {recv.strides}. NCCL"
            " copies memory as it lies, so on a GPU the elements would arrive scrambled. Make both"
            " tensors contiguous."
        )
    return None


def _deadlock(shared: _Communicator, rank: int, peer: int) -> str | None:
    """Runs the pair's two streams as far as they go."""

    def advance(way: tuple[int, int]) -> bool:
        if not (stream := shared.streams[way]):
            return False
        first = stream[0]
        was_started, first.has_started = first.has_started, True
        is_met = first.partner is not None and first.partner.has_started
        if first.kind == "send" and is_met:
            shared.connected.add(way)
        fits = way in shared.connected and first.size_bytes <= _BUFFER_BYTES
        if is_met or (first.kind == "send" and fits):
            stream.popleft()
            return True
        return not was_started

    while advance((rank, peer)) or advance((peer, rank)):
        pass
    if not (shared.streams[rank, peer] and shared.streams[peer, rank]):
        return None
    ours, theirs = shared.streams[rank, peer][0], shared.streams[peer, rank][0]
    other = "recv" if ours.kind == "send" else "send"
    return (
        f"rank {peer}{theirs.place} and rank {rank}{ours.place} have each started a {ours.kind}"
        f" that needs the other's {other}. NCCL runs the transfers between two ranks in turn, so"
        " on a GPU they would deadlock. Put them in one dist.batch_isend_irecv, or have one rank"
        f" {other} first."
    )


def _break(member: "Member", ranks: Iterable[int], message: str) -> None:
    for rank in list(ranks):
        if (involved := member.meeting.members.get(rank)) is not None:
            involved.leave(f"was refused by NCCL: {message}", message)
    raise dist.DistBackendError(message)

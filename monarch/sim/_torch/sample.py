"""A job of which only a few ranks run. The others answer collectives as their likes do.

Some things only a rank itself can give: its end of a send, or what it broadcasts to steer the
others. The sample notes who needs whom, and stops the run if such a rank is absent.
"""

import bisect
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Final

import torch
from torch import Tensor

from monarch.sim._backend import SimProc
from monarch.sim._channel import Stays
from monarch.sim._scheduler import NS_PER_S
from monarch.sim._torch import collectives, far_parts, known
from monarch.sim._torch.collectives import Part
from monarch.sim._torch.exchange import Exchange
from monarch.sim._torch.meeting import Meeting, Member
from monarch.sim._torch.work import SimWork

_PATIENCE_NS: Final = NS_PER_S  # for the other ranks to say whom they need


class Incomplete(Exception):
    """A rank that runs needs one that does not."""


class Sample(Stays):
    def __init__(self, live: Sequence[int], world_size: int, per_host: int) -> None:
        self.live = sorted(live)
        self.world_size = world_size
        self.per_host = per_host
        self.needs: dict[int, set[int]] = defaultdict(set)
        self.transfer_groups: dict[int, set[tuple[int, ...]]] = {}  # by the rank that used them

    def new_meeting(self, proc: SimProc, label: str, ranks: Sequence[int]) -> Meeting:
        return _SampledMeeting(proc, label, ranks, self)

    def need(self, asker: SimProc, rank: int, other: int) -> bool:
        """Whether the other runs."""
        self.needs[rank].add(other)
        if other not in self.live:
            world = asker.world
            world.scheduler.after(_PATIENCE_NS, None, partial(world.interrupt, Incomplete()))
        return other in self.live


class _SampledMeeting(Meeting):
    def __init__(self, proc: SimProc, label: str, ranks: Sequence[int], sample: Sample) -> None:
        super().__init__(proc, label, len(ranks))
        self._sample = sample
        self._ranks = tuple(ranks)
        self._hosts = len({rank // sample.per_host for rank in ranks})
        live = set(sample.live)
        self.present = [place for place, rank in enumerate(ranks) if rank in live]
        self._likes = _likes(self.present, self.size)
        self._weights = Counter(self._likes)

    def collective(self, member: Member, part: Part) -> SimWork:
        if part.kind in ("broadcast", "scatter") and any(map(_may_steer, part.outputs)):
            assert part.root is not None
            if not self._needs(member, part.root):
                return self._for_ever(member, part)
        return super().collective(member, part)

    def transfer(self, member: Member, part: Part, peer: int | None, tag: int) -> SimWork:
        groups = self._sample.transfer_groups.setdefault(self._ranks[member.rank], set())
        if self.size < self._sample.world_size:
            groups.add(self._ranks)
        for other in range(self.size) if peer is None else (peer,):
            self._needs(member, other)
        return super().transfer(member, part, peer, tag)

    def extent(self, exchange: Exchange) -> tuple[int, int]:
        if exchange.swimlane is None:
            return self.size, self._hosts
        return 2, len({self._ranks[rank] // self._sample.per_host for rank in exchange.ranks})

    def check(self, parts: Sequence[Part]) -> None:
        if parts[0].kind == "all_to_all" or (
            parts[0].kind == "all_gather" and len(parts[0].outputs) > 1
        ):
            parts = [self._among_present(part) for part in parts]
        collectives.check(parts)

    def carry_out(self, parts: Sequence[Part]) -> None:
        first = parts[0]
        if first.kind == "send" or len(parts) == self.size:
            far_parts.carry_out(parts)
        elif first.kind in ("broadcast", "scatter") and first.root not in self.present:
            # Nothing is known of the data, which is what fake tensors are for.
            far_parts.forget_outputs(parts)
        else:
            far_parts.carry_out(parts, self._results)

    def _needs(self, member: Member, other: int) -> bool:
        return self._sample.need(member.proc, self._ranks[member.rank], self._ranks[other])

    def _for_ever(self, member: Member, part: Part) -> SimWork:
        return self._enter(Exchange(self, range(self.size), None), member, part)

    def _among_present(self, part: Part) -> Part:
        inputs, outputs = (
            [tensors[rank] for rank in self.present] if len(tensors) > 1 else tensors
            for tensors in (part.inputs, part.outputs)
        )
        return dataclasses.replace(part, inputs=inputs, outputs=outputs)

    def _results(self, parts: Sequence[Part]) -> Sequence[Sequence[Tensor]]:
        """As `collectives.results`, given the parts of only those who are present."""
        first, present = parts[0], self.present
        match first.kind:
            case "all_reduce" | "reduce":
                return [self._reduce(parts)] * len(parts)
            case "reduce_scatter":
                totals = self._reduce(parts)
                shares = totals if len(totals) > 1 else totals[0].view(self.size, -1)
                return [[shares[rank]] for rank in present]
            case "broadcast":
                return [[it.clone() for it in parts[present.index(first.root)].inputs]] * len(parts)
            case "scatter":
                return [[parts[present.index(first.root)].inputs[it].clone()] for it in present]
            case "all_gather" | "gather":
                pieces = [part.inputs[0].flatten().clone() for part in parts]
                if len(first.outputs) == 1:
                    return [[torch.stack(pieces)[self._likes]]] * len(parts)
                return [_fitted([pieces[like] for like in self._likes], part) for part in parts]
            case "all_to_all":
                return [
                    _fitted([parts[like].inputs[rank].clone() for like in self._likes], part)
                    for rank, part in zip(present, parts, strict=True)
                ]
        return [[]] * len(parts)

    def _reduce(self, parts: Sequence[Part]) -> list[Tensor]:
        """Each term counts once for each rank that is like its own."""
        name, weighted = parts[0].op_name or "SUM", []
        for place, part in enumerate(parts):
            weight, terms = self._weights[place], part.inputs
            if name == "AVG" and terms[0].is_floating_point():
                terms = [it * (weight * len(parts) / self.size) for it in terms]
            elif name in ("SUM", "PREMUL_SUM") and terms[0].dtype is not torch.bool:
                terms = [it * weight for it in terms]
            elif name == "PRODUCT" and terms[0].dtype is not torch.bool:
                terms = [it**weight for it in terms]
            elif name == "BXOR" and weight % 2 == 0:
                terms = [torch.zeros_like(it) for it in terms]
            weighted.append(dataclasses.replace(part, kind="all_reduce", inputs=terms))
        return list(collectives.results(weighted)[0])


def _likes(present: Sequence[int], size: int) -> list[int]:
    """For each rank of a group, the place in `present` of the one that stands for it."""
    count, step = len(present), present[1] - present[0] if len(present) > 1 else 1
    if list(present) == list(range(0, count * step, step)) and size % (count * step) == 0:
        return [rank // step % count for rank in range(size)]  # one for each stage, say
    # Rank 0 often does more than the rest, so a rank is like the next one above it.
    return [min(bisect.bisect_left(present, rank), count - 1) for rank in range(size)]


def _may_steer(tensor: Tensor) -> bool:
    """Whether it may hold a size, a seed or an object, and not just data."""
    if not tensor.is_meta:
        return True
    return not tensor.is_floating_point() and tensor.nbytes <= known.KEPT_BYTES_MAX


def _fitted(pieces: Sequence[Tensor], part: Part) -> list[Tensor]:
    """An absent rank's share may be of another size than its like's."""
    return [
        piece if piece.numel() == output.numel() else piece.new_zeros(output.shape)
        for piece, output in zip(pieces, part.outputs, strict=False)
    ]

"""The process groups of one stream. Each is formed at its first use, by its members alone."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import distributed_c10d

from monarch.runtime.seam import DeviceQueue, process_group_of
from monarch.shape import Shape
from monarch.tensor_engine._rank.rank import Rank
from monarch.tensor_engine._wire.commands import GroupSpec

_rank_var: ContextVar[int] = ContextVar("monarch_default_group_rank", default=0)


@lru_cache(maxsize=4096)
def members_along(shape: Shape, dims: tuple[str, ...], rank: int) -> tuple[int, ...]:
    fixed = {dim: index for dim, index in shape.coordinates(rank).items() if dim not in dims}
    return tuple(shape.index(**fixed).ndslice)


class _DefaultGroup(dist.ProcessGroup):  # type: ignore[misc]
    """It only knows ranks, which `dist.get_rank(group)` asks of it."""

    users = 0

    def rank(self) -> int:
        return _rank_var.get()


class _Owner(Protocol):
    """A stream. It has its device only once its thread has started."""

    name: str
    rank: Rank
    device: DeviceQueue


class Groups:
    def __init__(self, stream: _Owner) -> None:
        self._stream = stream
        self._rank = stream.rank
        self._own: dict[tuple[str, tuple[int, ...], bool], Any] = {}
        self._users: dict[int, Any] = {}

    def of(self, purpose: str, members: tuple[int, ...], cuda: bool) -> Any:
        key = (purpose, members, cuda)
        if key not in self._own:
            self._own[key] = self._join(f"{purpose} on {'cuda' if cuda else 'cpu'}", members, cuda)
        return self._own[key]

    def for_user(self, spec: GroupSpec) -> Any:
        if spec.id not in self._users:
            members = members_along(spec.shape, spec.dims, self._rank.number)
            group = self._join(f"{self._stream.name} group {spec.id}", members, None)
            self._users[spec.id] = _register(group, members)
        return self._users[spec.id]

    def inert(self, spec: GroupSpec) -> Any:
        """Of the true size. Its collectives do nothing."""
        members = members_along(spec.shape, spec.dims, self._rank.number)
        backend = getattr(FakeProcessGroup, "_create_internal", FakeProcessGroup)(0, len(members))
        backends = dict.fromkeys(
            ("cpu", "cuda", "meta"), (dist.ProcessGroup.BackendType.CUSTOM, backend)
        )
        group = process_group_of(dist.HashStore(), 0, len(members), backends)
        return _register(group, (self._rank.number, *(-1 - n for n in range(1, len(members)))))

    def drop(self, id: int) -> None:
        forget(self._users.pop(id, None))

    def abort(self) -> None:
        """From any thread."""
        for group in (*self._own.values(), *self._users.values()):
            self._stream.device.abort(group)

    def close(self) -> None:
        for id in list(self._users):
            self.drop(id)
        self._own.clear()

    @contextlib.contextmanager
    def with_default(self) -> Iterator[None]:
        """Lends torch a default group, unless the proc has one of its own."""
        world, lock = distributed_c10d._world, self._rank.proc.mailbox.lock
        _rank_var.set(self._rank.number)
        with lock:
            if world.default_pg is None:
                shape = self._rank.cell.roster.shape
                world.default_pg = _register(_DefaultGroup(0, len(shape)), shape.ranks())
            default = world.default_pg
            if is_ours := isinstance(default, _DefaultGroup):
                default.users += 1
        try:
            yield
        finally:
            with lock:
                if is_ours:
                    default.users -= 1
                    if not default.users and world.default_pg is default:
                        world.default_pg = None
                        forget(default)

    def _join(self, purpose: str, members: tuple[int, ...], cuda: bool | None) -> Any:
        rank = self._rank
        name = f"{rank.cell.key}: {purpose}, ranks {list(members)}"
        position = members.index(rank.number)
        return self._stream.device.group(name, position, len(members), cuda, rank.store_address)


def _register(group: Any, members: Sequence[int]) -> Any:
    # Torch looks a group's backend up to report any error in it.
    distributed_c10d._world.pg_map[group] = ("nccl" if torch.cuda.is_available() else "gloo", None)
    distributed_c10d._world.pg_group_ranks[group] = {rank: n for n, rank in enumerate(members)}
    return group


def forget(group: Any) -> None:
    distributed_c10d._world.pg_group_ranks.pop(group, None)
    distributed_c10d._world.pg_map.pop(group, None)

"""The process groups of one stream. Each is formed at its first use, by its members alone.

An NCCL group costs hundreds of megabytes, so the engine's own collectives share one for each set of
members. Users' code gets others, because it can keep them, and launch when it is not its turn. No
group ends before the engine does: one that a user drops serves the next with the same members.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, Final, NoReturn, Protocol

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import distributed_c10d

from monarch.runtime import ids
from monarch.runtime.errors import SupervisionError, headline, safe_str
from monarch.runtime.proc import Proc, context
from monarch.runtime.seam import DeviceQueue, process_group_of
from monarch.runtime.util import OwnLock
from monarch.shape import Shape
from monarch.tensor_engine._rank.rank import PeersStranded, Rank
from monarch.tensor_engine._wire.commands import GroupSpec

# A group's members, and the actors that have been given it and may still hold it.
_Kind = tuple[tuple[int, ...], frozenset[str]]
_numbers: Final = itertools.count()
_default_lock: Final = OwnLock()  # not a mailbox's, as in-process procs share the default group


@lru_cache(maxsize=4096)
def members_along(shape: Shape, dims: tuple[str, ...], rank: int) -> tuple[int, ...]:
    fixed = {dim: index for dim, index in shape.coordinates(rank).items() if dim not in dims}
    return tuple(shape.index(**fixed).ndslice)


def stranding(error: BaseException) -> PeersStranded:
    remedy = ""
    if "Duplicate GPU" in safe_str(error):
        remedy = (
            "two ranks share a GPU, which NCCL refuses. Start no more procs on a machine than it"
            " has GPUs, or give each its own with CUDA_VISIBLE_DEVICES. "
        )
    return PeersStranded(f"it could not join a collective: {remedy}{headline(error)}")


def may_be_a_peers_death(error: BaseException | None) -> bool:
    """Whether it comes from a process group or a call. Gloo's errors are plain RuntimeErrors."""
    seen: list[BaseException] = []
    while error is not None and error not in seen:
        if (
            isinstance(error, dist.DistError | SupervisionError)
            or "gloo" in safe_str(error).lower()
        ):
            return True
        seen.append(error)
        error = error.__cause__ or error.__context__
    return False


class _DefaultGroup(dist.ProcessGroup):  # type: ignore[misc]
    """It only knows ranks, which `dist.get_rank(group)` asks of it from any thread."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.users: Counter[Proc] = Counter()  # several, where procs share an interpreter

    def rank(self) -> int:
        running, users = context.running(), list(self.users)
        if running is not None and running.proc in users:
            return ids.rank_of(running.proc.id)
        if len(users) != 1:
            raise RuntimeError(
                "this thread belongs to none of the ranks that share this process, so it has no"
                " rank. Use group.rank(), or proc_mesh() in place of local_proc_mesh()"
            )
        return ids.rank_of(users[0].id)

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise RuntimeError(
            "the default process group on a mesh cannot communicate. Pass the one from"
            " mesh.process_group() as group= or process_group="
        )

    allgather = allreduce = barrier = broadcast = gather = reduce = scatter = _refuse


class _Owner(Protocol):
    """A stream. It has its device only once its thread has started."""

    name: str
    rank: Rank
    device: DeviceQueue


class Groups:
    def __init__(self, stream: _Owner) -> None:
        self._stream = stream
        self._rank = stream.rank
        self._on_cpu: dict[tuple[str, tuple[int, ...]], Any] = {}
        self._users: dict[int, tuple[Any, _Kind]] = {}  # by id
        self._spares: dict[_Kind, list[Any]] = {}

    @property
    def has_users(self) -> bool:
        return bool(self._users or self._spares)

    def on_cpu(self, purpose: str, members: tuple[int, ...]) -> Any:
        if (purpose, members) not in self._on_cpu:
            self._on_cpu[purpose, members] = self._join(f"{purpose} on cpu", members, False)
        return self._on_cpu[purpose, members]

    def on_gpu(self, members: tuple[int, ...]) -> Any:
        """The stream must have the turn."""
        if members not in self._rank.communicators:
            self._rank.communicators[members] = self._join("cuda", members, True)
        return self._rank.communicators[members]

    def for_user(self, spec: GroupSpec, actor_key: str | None = None) -> Any:
        members = members_along(spec.shape, spec.dims, self._rank.number)
        holders = frozenset(() if actor_key is None else (actor_key,))
        if spec.id in self._users:
            group, (_, earlier) = self._users[spec.id]
            holders |= earlier
        elif spares := self._spares.get((members, holders)):
            group = spares.pop()
        else:
            try:
                group = self._join(f"{self._stream.name} group {spec.id}", members, None)
            except Exception as error:
                raise stranding(error) from error
            _register(group, members)
        self._users[spec.id] = (group, (members, holders))
        return group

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
        if id in self._users:
            group, kind = self._users.pop(id)
            self._spares.setdefault(kind, []).append(group)

    def close(self) -> None:
        for id in list(self._users):
            self.drop(id)
        while self._spares:
            for group in self._spares.popitem()[1]:
                forget(group)
        self._on_cpu.clear()

    @contextlib.contextmanager
    def with_default(self) -> Iterator[None]:
        """Lends torch a default group, unless the proc has one of its own."""
        world, proc = distributed_c10d._world, self._rank.proc
        with _default_lock:
            if world.default_pg is None:
                shape = self._rank.cell.roster.shape
                default = _DefaultGroup(self._rank.number, len(shape))
                world.default_pg = _register(default, shape.ranks())
            default = world.default_pg
            if is_ours := isinstance(default, _DefaultGroup):
                default.users[proc] += 1
        try:
            yield
        finally:
            with _default_lock:
                if is_ours:
                    default.users -= Counter([proc])
                    if not default.users and world.default_pg is default:
                        world.default_pg = None
                        forget(default)

    def _join(self, purpose: str, members: tuple[int, ...], cuda: bool | None) -> Any:
        rank = self._rank
        name = f"{rank.cell.key}: {purpose}, ranks {list(members)}"
        position = members.index(rank.number)
        group = self._stream.device.group(name, position, len(members), cuda, rank.store_address)
        rank.keep_group(group)
        return group


def _register(group: Any, members: Sequence[int]) -> Any:
    # Torch looks a group's backend up to report any error in it.
    distributed_c10d._world.pg_map[group] = ("nccl" if torch.cuda.is_available() else "gloo", None)
    distributed_c10d._world.pg_group_ranks[group] = {rank: n for n, rank in enumerate(members)}
    return group if isinstance(group, _DefaultGroup) else _name(group)


def _name(group: Any) -> Any:
    """DTensor finds groups by name, in a table that all the ranks in this process share."""
    name, world = f"monarch-{next(_numbers)}", distributed_c10d._world
    group._set_group_name(name)
    world.pg_names[group], world.pg_to_tag[group] = name, f"ptd:{name}"
    distributed_c10d._register_process_group(name, group)
    return group


def forget(group: Any) -> None:
    distributed_c10d._world.pg_group_ranks.pop(group, None)
    distributed_c10d._world.pg_map.pop(group, None)
    distributed_c10d._world.pg_to_tag.pop(group, None)
    if name := distributed_c10d._world.pg_names.pop(group, None):
        distributed_c10d._unregister_process_group(name)

"""A mesh of procs, on which actors are spawned."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast

from monarch.actor import _tensors
from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._interface import check_arguments, describe, parameters_of
from monarch.actor._mesh import Deed, Mesh
from monarch.actor._monitor import Monitor
from monarch.runtime import ids
from monarch.runtime.proc import Future, Mapped, Proc, all_done, context, resolved
from monarch.runtime.proc.owning import OwnedActors, OwnedProcs
from monarch.runtime.proc.serving import NeedsGate
from monarch.runtime.roster import ProcRoster, Roster, Target, one_rank
from monarch.runtime.util import Payload
from monarch.shape import Shape, rank_table

if TYPE_CHECKING:
    from monarch.actor._host_mesh import HostMesh

A = TypeVar("A", bound=Actor)


class Options(NamedTuple):
    """How the actors spawned on a proc mesh behave."""

    interleave: bool | None = None  # None leaves it to the actor_queue_dispatch setting
    escalate: bool = True


class ProcMesh(Mesh[OwnedProcs]):
    """It can be used at once: messages wait for procs that are still starting."""

    def __init__(
        self,
        home: Proc,
        roster: ProcRoster,
        shape: Shape,
        options: Options,
        deed: Deed[OwnedProcs] | None = None,
    ) -> None:
        super().__init__(home, shape, deed)
        self._target = Target(Roster.of_procs(roster), shape)
        self._roster = roster
        self._options = options

    def spawn(self, name: str, Class: type[A], *args: Any, **kwargs: Any) -> A:
        """Starts `Class(*args, **kwargs)` on each proc, and returns their ActorMesh at once."""
        if not isinstance(name, str):
            raise TypeError(f"spawn takes a name first, then the class; got {name!r}")
        if not (isinstance(Class, type) and issubclass(Class, Actor)):
            raise ValueError(f"{Class!r} must subclass monarch.actor.Actor to be spawned")
        constructor = () if Class.__init__ is object.__init__ else parameters_of(Class.__init__)
        check_arguments(f"{Class.__qualname__}()", constructor, args, kwargs)
        interface = describe(Class)
        owner = context.speaker(self._home)
        proc = owner.proc
        interleave, escalate = self._options
        if interleave is None:
            interleave = not proc.settings.actor_queue_dispatch
        key = f"{name}-{proc.backend.unique_name()}"
        class_name = f"{Class.__module__}.{Class.__name__}"
        roster = Roster(self._roster, self._shape, name, key, class_name, owner.as_creator())
        deeds = []

        def pickle() -> Payload:
            return proc.serializer.dumps((Class, args, kwargs))

        def send(payload: Payload, gate: str | None = None) -> None:
            with proc.mailbox.lock:
                self._require_running()
                deeds.append(Deed(OwnedActors(owner, roster, interleave, escalate, payload, gate)))

        try:
            send(pickle())
        except NeedsGate:
            pass
        if not deeds:
            _tensors.engine().hand_over(owner, Target(roster, self._shape), name, pickle, send)
        return cast(A, ActorMesh(proc, roster, self._shape, interface, deeds[0]))

    def activate(self) -> Any:
        """Makes torch ops run on these procs, through a tensor engine that all views share."""
        return _tensors.engine().spawn_tensor_engine(self).activate()

    def rank_tensor(self, dim: str | Sequence[str]) -> Any:
        """A Tensor on the active mesh that holds each rank's coordinate in this one."""
        return _tensors.engine().spawn_tensor_engine(self).rank(dim)

    def rank_tensors(self) -> dict[str, Any]:
        return {dim: self.rank_tensor(dim) for dim in self._shape.labels}

    def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> Future[None]:
        """Forwards these procs' output and log records to the controller, merged per window."""
        from monarch.actor import _logs

        return _logs.logging_option(self, stream_to_client, aggregate_window_sec, level)

    def stop(self, reason: str | None = None) -> Future[None]:
        """Stops the actors, then the processes. What outlasts `stop_timeout` is killed."""
        return self._require_deed("stop", ValueError).stop(reason)

    def replace_failed(self, spares: "HostMesh | None" = None) -> Future[Self]:
        """A mesh of the same shape with fresh procs in place of the dead ones.

        The ranks of a lost host move to a host from `spares`. Ownership moves to the mesh returned.
        """
        deed = self._require_deed("replace the failed ranks of", ValueError)
        owned = deed.owned
        with owned.mailbox.lock:
            ranks = owned.replace_failed(self._spare_hosts(spares))
            roster = Roster.of_procs(owned.roster)
            ready: list[Future[None]] = [
                owned.proc.calls.readiness(owned.owner, Target(roster, one_rank(r))) for r in ranks
            ]
            heir = type(self)(self._home, owned.roster, self._shape, self._options, Deed(owned))
            return deed.pass_on(ready, all_done(owned.proc.backend, owned, ready), heir)

    def monitor(self) -> Future[Monitor]:
        """An async iterator of `ProcEvent`s. A mesh has at most one."""
        owned = self._require_deed("monitor", ValueError).owned
        with owned.mailbox.lock:
            return resolved(owned.proc.backend, Monitor(owned.monitor()))

    @property
    def host_mesh(self) -> "HostMesh":
        """A reference to the hosts that these procs run on."""
        from monarch.actor._host_mesh import HostMesh

        hosts = tuple(dict.fromkeys(map(ids.host_of, self._node_ids())))
        return HostMesh(self._home, hosts, Shape.from_sizes({"hosts": len(hosts)}))

    def to_table(self) -> str:
        per_host = self._roster.per_host
        return rank_table(self._shape, lambda rank: f"{rank // per_host}.gpu[{rank % per_host}]")

    async def __aenter__(self) -> Self:
        self._require_deed("enter", ValueError).owned.require_running()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._deed is not None
        await self._deed.stop(None)  # even if the block replaced some ranks

    def __repr__(self) -> str:
        return f"<ProcMesh {self._roster.name} {self._shape.extent}{self._condition()}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._roster, self._shape, self._options)

    def _require_running(self) -> None:
        if self._deed is not None:
            self._deed.owned.require_running()

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._home, self._roster, shape, self._options, self._deed)

    def _node_ids(self) -> list[str]:
        return list(map(self._roster.proc, self._shape.ndslice))

    def _ask_if_ready(self) -> Future[bool]:
        sender = context.speaker(self._home)
        return Mapped(sender.proc.calls.readiness(sender, self._target), _true_or_raise)


def _true_or_raise(ready: Future[None]) -> bool:
    ready.get()
    return True


def _receive(roster: ProcRoster, shape: Shape, options: Options) -> ProcMesh:
    home = context.receiving_proc(roster.job, f"proc mesh {roster.name}")
    return ProcMesh(home, roster, shape, options)

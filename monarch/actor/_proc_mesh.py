"""A mesh of procs, on which actors are spawned."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar, cast, get_origin

from monarch._public import public
from monarch.actor import _patching, _preloading, _tensors
from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._interface import check_arguments, describe, parameters_of
from monarch.actor._mesh import Deed, Mesh
from monarch.actor._monitor import Monitor
from monarch.runtime import ids
from monarch.runtime.proc import Future, Mapped, Proc, all_done, context, resolved
from monarch.runtime.proc.owning import OwnedActors, OwnedProcs, once_hosts_are_found
from monarch.runtime.proc.pickling import NeedsGate
from monarch.runtime.roster import ProcRoster, Roster, Target, one_rank
from monarch.runtime.util import Payload, one_line
from monarch.shape import Shape, rank_table

if TYPE_CHECKING:
    from monarch.actor._host_mesh import HostMesh

A = TypeVar("A", bound=Actor)


class Options(NamedTuple):
    """How the actors spawned on a proc mesh behave."""

    interleave: bool | None = None  # None leaves it to the actor_queue_dispatch setting
    escalate: bool = True


@public("monarch.actor")
class ProcMesh(Mesh[OwnedProcs]):
    """A mesh of procs (processes), on which `spawn` starts actors.

    Get one from `HostMesh.spawn_procs` or `proc_mesh`. There is no need to wait for it, since
    messages are held for procs that are still starting. It runs until it is stopped or its owner,
    the actor or controller that made it, ends. `async with procs:` stops it at the end of the
    block.

    A mesh that is sent in a message arrives as a reference, which can spawn actors but cannot stop,
    replace or monitor the procs.
    """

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
        """Starts an actor, `Class(*args, **kwargs)`, on each proc, with the caller as their owner.

        Args:
            name: The mesh's name in errors, logs and status. It need not be unique.
            Class: A subclass of `Actor`.
            *args: Positional arguments for its `__init__`, which are pickled now.
            **kwargs: Keyword arguments for it.

        Returns:
            An `ActorMesh` of this mesh's shape, without waiting for the actors to start. To a type
            checker it is an instance of `Class`, so that its endpoints keep their types.

        Raises:
            ValueError: `Class` is not a subclass of `Actor`.
            TypeError: The arguments do not fit its `__init__`.
            RuntimeError: This mesh has been stopped.
        """
        if not isinstance(name, str):
            raise TypeError(f"spawn takes a name first, then the class; got {name!r}")
        Class = _patching.class_to_spawn(get_origin(Class) or Class)  # of `Box[int]`
        if not (isinstance(Class, type) and issubclass(Class, Actor)):
            raise ValueError(f"{Class!r} must subclass monarch.actor.Actor to be spawned")
        constructor = () if Class.__init__ is object.__init__ else parameters_of(Class.__init__)
        check_arguments(f"{Class.__qualname__}()", constructor, args, kwargs)
        owner = context.speaker(self._home)
        proc = owner.proc
        _preloading.before_spawn(proc, self._roster, Class)
        interleave, escalate = self._options
        if interleave is None:
            interleave = not proc.settings.actor_queue_dispatch
        interface = describe(Class, interleave)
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
        mesh: ActorMesh[A] = ActorMesh(proc, roster, self._shape, interface, deeds[0])
        mesh._class, mesh._proc_mesh = Class, self
        return cast(A, mesh)

    def activate(self) -> Any:
        """Makes torch ops run on these procs, as in `with procs.activate():`. See docs/tensors.md.

        The first use starts a tensor engine, which every slice of this mesh shares.

        Returns:
            A context manager that gives the `monarch.DeviceMesh` of these procs.
        """
        return _tensors.engine().spawn_tensor_engine(self).activate()

    def rank_tensor(self, dim: str | Sequence[str]) -> Any:
        """Returns a scalar `monarch.Tensor`, on the active mesh, of each rank's index in this mesh.

        Args:
            dim: The dimension that the index is along. Several combine into one index, with the
                first outermost.
        """
        return _tensors.engine().spawn_tensor_engine(self).rank(dim)

    def rank_tensors(self) -> dict[str, Any]:
        """Returns the `rank_tensor` of each dimension, in a dict by label."""
        return {dim: self.rank_tensor(dim) for dim in self._shape.labels}

    def logging_option(
        self,
        stream_to_client: bool = False,
        aggregate_window_sec: float | None = None,
        level: int = logging.INFO,
    ) -> Future[None]:
        """Chooses whether these procs' output is forwarded to the controller, and their log level.

        It applies to the procs that run now, so call it again after `replace_failed`.

        Args:
            stream_to_client: Whether the controller prints their stdout and stderr, with the time
                and the rank before each line.
            aggregate_window_sec: Seconds for which lines are held, so that those of different ranks
                that differ only in numbers can be merged. It needs `stream_to_client`.
            level: The lowest level of log record that the procs write to their stderr.

        Returns:
            A Future that resolves once the options apply.

        Raises:
            ValueError: A window is given without streaming, or a number is out of range.
        """
        from monarch.actor import _logs

        return _logs.logging_option(self, stream_to_client, aggregate_window_sec, level)

    def sync_workspace(
        self,
        *folders: Any,
        workspace: Any = None,
        exclude: Sequence[str] = (),
        max_bytes: int = 2**30,
        conda: bool = False,
        auto_reload: bool = False,
    ) -> Future[int]:
        """Copies folders of your code to these procs' hosts, as `HostMesh.sync_workspace` does, and
        lets these procs import from them too. A module that is already loaded stays as it is.

        Args:
            *folders: The folders; by default, the script's own.
            workspace: A `Workspace`, whose `dirs` are more folders.
            exclude: Glob patterns of more names or relative paths to leave out.
            max_bytes: The most that one folder may hold.
            conda: It must be false, since an environment is never copied.
            auto_reload: It must be false, since a loaded module is never reloaded.

        Returns:
            A Future of the number of files that were sent.
        """
        from monarch.actor import _workspace

        self._require_running()
        given = _workspace.folders_given(folders, workspace, conda, auto_reload)
        return _workspace.sync(self.host_mesh, given, exclude, max_bytes, self)

    def stop(self, reason: str | None = None) -> Future[None]:
        """Stops every actor on these procs, and then the processes.

        Whatever is still running after the `stop_timeout` setting is killed.

        Args:
            reason: Text for the `SupervisionError` that later calls get.

        Returns:
            A Future that resolves when the processes have ended.

        Raises:
            ValueError: This is a slice, a reference, or a mesh that has been replaced.
        """
        return self._require_deed("stop", ValueError).stop(reason)

    def replace_failed(self, spares: "HostMesh | None" = None) -> Future[Self]:
        """Starts a fresh proc in place of each dead one, and leaves the rest running.

        The new procs run `bootstrap` but have no actors; `ActorMesh.replace_failed` restores both.
        Only procs that are already known to be dead are replaced.

        Args:
            spares: Hosts for the ranks whose own host was lost. Without one, a host that can come
                back, such as a `KubernetesJob`'s pod, is waited for.

        Returns:
            A Future of a mesh of the same shape. Use it from then on: ownership moves to it.

        Raises:
            ValueError: This is a slice, a reference, or a mesh that has already been replaced.
            RuntimeError: A host was lost for good, and `spares` has no unused host for it.
        """
        deed = self._require_deed("replace the failed ranks of", ValueError)
        owned = deed.owned

        def replace() -> Future[Self]:
            ranks = owned.replace_failed(self._spare_hosts(spares))
            roster = Roster.of_procs(owned.roster)
            ready: list[Future[None]] = [
                owned.proc.calls.readiness(owned.owner, Target(roster, one_rank(r))) for r in ranks
            ]
            heir = type(self)(self._home, owned.roster, self._shape, self._options, Deed(owned))
            return deed.pass_on(ready, all_done(owned.proc.backend, owned, ready), heir)

        with owned.mailbox.lock:
            return once_hosts_are_found(
                owned, lambda: owned.hosts_to_find(self._spare_hosts(spares)), replace
            )

    def monitor(self) -> Future[Monitor]:
        """Starts to report each of these procs that crashes or stops. A failed actor is a crash.

        Returns:
            A Future of an async iterator of `ProcEvent`s, which begins with any earlier crashes and
            ends when the mesh has stopped.

        Raises:
            ValueError: This is a slice, a reference, or a mesh that has been replaced.
            RuntimeError: The mesh already has a monitor, or has been stopped.
        """
        owned = self._require_deed("monitor", ValueError).owned
        with owned.mailbox.lock:
            return resolved(owned.proc.backend, Monitor(owned.monitor()))

    @property
    def host_mesh(self) -> "HostMesh":
        """A reference to the hosts that these procs run on, with the one dimension "hosts"."""
        from monarch.actor._host_mesh import HostMesh

        hosts = tuple(dict.fromkeys(map(ids.host_of, self._node_ids())))
        return HostMesh(self._home, hosts, Shape.from_sizes({"hosts": len(hosts)}))

    def to_table(self) -> str:
        """Returns a text grid of this mesh, which shows each proc as `host.gpu[index]`.

        Raises:
            ValueError: The mesh has more than three dimensions.
        """
        per_host = self._roster.per_host
        return rank_table(self._shape, lambda rank: f"{rank // per_host}.gpu[{rank % per_host}]")

    async def __aenter__(self) -> Self:
        self._require_deed("enter", ValueError).owned.require_running()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._deed is not None
        await self._deed.stop(None)  # even if the block replaced some ranks

    def __repr__(self) -> str:
        return one_line(f"<ProcMesh {self._roster.name} {self._shape.extent}{self._condition()}>")

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._roster, self._shape, self._options)

    @property
    def _labels(self) -> list[str]:
        return self._shape.labels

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


def own_mesh(proc: Proc) -> ProcMesh:
    """For `proc.feature`, which keeps it, since libraries store attributes on `this_proc()`."""
    return ProcMesh(proc, proc.roster, proc.roster.shape, Options())


def _true_or_raise(ready: Future[None]) -> bool:
    ready.get()
    return True


def _receive(roster: ProcRoster, shape: Shape, options: Options) -> ProcMesh:
    home = context.receiving_proc(roster.job, f"proc mesh {roster.name}", roster.nodes())
    return ProcMesh(home, roster, shape, options)

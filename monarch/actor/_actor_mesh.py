"""A mesh of actors, as its owner or any other caller holds it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from monarch._public import public
from monarch.actor._endpoint import Endpoint, PlainMethod
from monarch.actor._interface import Interface
from monarch.actor._mesh import Deed, Mesh
from monarch.runtime.errors import FAILED
from monarch.runtime.proc import Future, Mapped, Proc, all_done, context
from monarch.runtime.proc.calling import Readiness
from monarch.runtime.proc.owning import OwnedActors, once_hosts_are_found
from monarch.runtime.roster import Roster, Target
from monarch.runtime.util import one_line, report
from monarch.shape import Shape

if TYPE_CHECKING:
    from monarch.actor._host_mesh import HostMesh
    from monarch.actor._proc_mesh import ProcMesh

T = TypeVar("T")


@public("monarch.actor")
class ActorMesh(Mesh[OwnedActors], Generic[T]):
    """A mesh of actors of one class, as `ProcMesh.spawn` returns it. Each endpoint of the class is
    an attribute, so `mesh.step.call()` calls `step` on every actor.

    The actor or controller that spawned the mesh is its owner. A mesh that is sent in a message
    arrives as a reference, which can call the actors but cannot stop or replace them.
    """

    def __init__(
        self,
        home: Proc,
        roster: Roster,
        shape: Shape,
        interface: Interface,
        deed: Deed[OwnedActors] | None = None,
    ) -> None:
        super().__init__(home, shape, deed)
        self._target = Target(roster, shape)
        self._interface = interface
        for name in _SHADOWABLE.intersection(interface):
            if interface[name].is_endpoint:
                shadowed = getattr(self, name) if callable(getattr(ActorMesh, name)) else None
                setattr(self, name, Endpoint(home, self._target, interface[name], shadowed))
            elif name == "status":  # a common name, which `as_endpoint` must still find
                setattr(self, name, PlainMethod(home, self._target, interface[name]))

    def stop(self, reason: str | None = None) -> Future[None]:
        """Stops the actors, after the meshes that they own. The procs keep running.

        A running sync endpoint finishes, async ones are cancelled, and then `__cleanup__` runs.
        Queued and later calls fail with `SupervisionError`.

        Args:
            reason: Text for those errors.

        Returns:
            A Future that resolves when the actors have ended, or else after the `stop_timeout`
            setting, in which case the unfinished ranks are printed.

        Raises:
            NotImplementedError: This is a slice, a reference, or a mesh that has been replaced.
        """
        deed = self._require_deed("stop", NotImplementedError)

        def finish(_: object) -> None:
            owned = deed.owned
            ranks, owned.unconfirmed = sorted(owned.unconfirmed), []
            if ranks:
                report(one_line(f"{owned}: ranks {ranks} had not finished within stop_timeout"))

        return Mapped(deed.stop(reason), finish)

    def replace_failed(self, spares: "HostMesh | None" = None) -> Future[Self]:
        """Starts a new actor in place of each one that has failed, and leaves the rest running.

        `__init__` runs again with the spawn arguments, on a fresh proc if the old one died and the
        caller owns the procs. Only ranks that are already known to have failed are replaced.

        Args:
            spares: Hosts for the ranks whose own host was lost. Without one, a host that can come
                back, such as a `KubernetesJob`'s pod, is waited for.

        Returns:
            A Future of a mesh of the same shape. Use it from then on, and send it to peers:
            ownership moves to it, and old handles still address the failed actors.

        Raises:
            ValueError: This is a slice, a reference, or a mesh that has already been replaced.
            RuntimeError: A host was lost for good, and `spares` has no unused host for it.
        """
        deed = self._require_deed("replace the failed ranks of", ValueError)
        owned = deed.owned

        def replace() -> Future[Self]:
            targets = owned.replace_failed(self._spare_hosts(spares))
            ready: list[Future[None]] = [
                owned.proc.calls.readiness(owned.owner, t) for t in targets
            ]
            heir = type(self)(self._home, owned.roster, self._shape, self._interface, Deed(owned))
            self._share_origin(heir)
            return deed.pass_on(ready, all_done(owned.proc.backend, owned, ready), heir)

        with owned.mailbox.lock:
            return once_hosts_are_found(
                owned, lambda: owned.hosts_to_find(self._spare_hosts(spares)), replace
            )

    def __getattr__(self, name: str) -> Any:
        method = vars(self).get("_interface", {}).get(name)
        if method is None:
            owner = self._target.roster.class_name if "_target" in vars(self) else "ActorMesh"
            raise AttributeError(f"a mesh of {owner} has no endpoint or attribute {name!r}")
        kind = Endpoint if method.is_endpoint else PlainMethod
        return vars(self).setdefault(name, kind(self._home, self._target, method))

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *(n for n, m in self._interface.items() if m.is_endpoint)]

    def __repr__(self) -> str:
        roster = self._target.roster
        facts = f"{self._shape.extent}{self._condition()}"
        return one_line(f"<ActorMesh {roster.name} of {roster.class_name} {facts}>")

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._target.roster, self._shape, self._interface)

    def _with_shape(self, shape: Shape) -> Self:
        view = type(self)(self._home, self._target.roster, shape, self._interface, self._deed)
        self._share_origin(view)
        return view

    # Libraries read and assign these two. A copy that was received works them out when asked.

    @cached_property
    def _class(self) -> Any:
        from monarch.actor import _spawned_class

        return _spawned_class.of(self._home, self._target.roster)

    @cached_property
    def _proc_mesh(self) -> "ProcMesh":
        from monarch.actor._proc_mesh import Options, ProcMesh

        roster = self._target.roster
        return ProcMesh(self._home, roster.procs, roster.shape, Options())

    def _share_origin(self, other: Self) -> None:
        known = vars(self)
        vars(other).update({it: known[it] for it in ("_class", "_proc_mesh") if it in known})

    def _node_ids(self) -> list[str]:
        return list(map(self._target.roster.procs.proc, self._shape.ndslice))

    def _ask_if_ready(self) -> Future[None]:
        sender = context.speaker(self._home)
        return sender.proc.calls.readiness(sender, self._target)

    def _when_ready(self, initialized: Future[Any]) -> Self:
        assert isinstance(initialized, Readiness)
        error = initialized.exception()
        # A failed `__init__` goes to the owner and to callers, like any failure of an actor.
        if error is not None and not (initialized.cause and initialized.cause.kind == FAILED):
            raise error
        return self


_SHADOWABLE = {name for name in dir(ActorMesh) if not name.startswith("_")}


def _receive(roster: Roster, shape: Shape, interface: Interface) -> ActorMesh[Any]:
    home = context.receiving_proc(
        roster.procs.job, f"actor mesh {roster.name}", roster.procs.nodes()
    )
    return ActorMesh(home, roster, shape, interface)

"""What running code can learn about itself."""

from typing import NamedTuple

from monarch.actor import _backend_choice
from monarch.actor._proc_mesh import Options, ProcMesh
from monarch.runtime import messages
from monarch.runtime.errors import FAILED, STOPPED, Cause
from monarch.runtime.proc import NO_POINT, Instance
from monarch.runtime.proc import context as runtime_context
from monarch.runtime.util import unpack
from monarch.shape import Extent, Point


class ActorInstance:
    """The running actor; outside actors, the controller or the worker itself."""

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.rank = instance.point
        self.name = instance.name
        self.class_name = instance.class_name or None
        self.actor_id = instance.id
        self.proc_id = instance.proc.id
        self.creator = instance.creator

    @property
    def proc(self) -> ProcMesh:
        """Its own proc, as a mesh of no dimensions."""
        proc = self._instance.proc
        return ProcMesh(proc, proc.roster, proc.roster.shape, Options())

    @property
    def proc_mesh(self) -> ProcMesh:
        """A reference to the procs that its mesh was spawned on."""
        return ProcMesh(self._instance.proc, *self._instance.procs(), Options())

    def stop(self, reason: str | None = None) -> None:
        """Ends this actor in good order, once the running sync endpoint has returned."""
        self._instance.end(Cause(STOPPED, reason or "it stopped itself"))

    def abort(self, reason: str | None = None) -> None:
        """Fails this actor. The call in progress gets no reply but a SupervisionError."""
        self._instance.end(Cause(FAILED, f"it aborted: {reason or 'no reason was given'}"))

    kill = abort

    def __str__(self) -> str:
        return str(self._instance)

    __repr__ = __str__


class Context:
    """Has `message_rank` and `actor_instance`."""

    def __init__(self, actor_instance: ActorInstance, message_rank: Point) -> None:
        self.actor_instance = actor_instance
        self.message_rank = message_rank


def context() -> Context:
    """The running actor, and the message that it is handling."""
    return Context(ActorInstance(_backend_choice.latest()), current_rank())


def current_rank() -> Point:
    """This actor's place in the slice that the current message addressed."""
    call = runtime_context.call_var.get()
    if call is not None:
        return Point(call[messages.POSITION], Extent(*unpack(call[messages.DETAIL][1])))
    running = runtime_context.running()
    return NO_POINT if running is None else running.point


def current_size() -> dict[str, int]:
    """The sizes of the slice that the current message addressed."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """A unique id that contains the spawn name."""
    return _backend_choice.latest().id


class _MailboxView(NamedTuple):
    actor_id: str


class MonarchContext(NamedTuple):
    """The older form of `context()`."""

    point: Point
    proc_id: str
    mailbox: _MailboxView

    @staticmethod
    def get() -> "MonarchContext":
        running = _backend_choice.latest()
        return MonarchContext(current_rank(), running.proc.id, _MailboxView(running.id))


class _Config:
    """Another way to reach the setting of this name."""

    __slots__ = ()

    @property
    def prefix_python_logs_with_actor(self) -> bool:
        return runtime_context.settings().prefix_python_logs_with_actor

    @prefix_python_logs_with_actor.setter
    def prefix_python_logs_with_actor(self, value: bool) -> None:
        runtime_context.settings().update({"prefix_python_logs_with_actor": value})

    def __reduce__(self) -> str:
        return "config"


config = _Config()

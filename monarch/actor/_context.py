"""What running code can learn about itself."""

from typing import NamedTuple

from monarch._public import public
from monarch.actor import _backend_choice
from monarch.actor._proc_mesh import Options, ProcMesh, own_mesh
from monarch.runtime import messages
from monarch.runtime.errors import FAILED, STOPPED, Cause
from monarch.runtime.proc import NO_POINT, Instance
from monarch.runtime.proc import context as runtime_context
from monarch.runtime.roster import Creator
from monarch.runtime.util import unpack
from monarch.shape import Extent, Point


class ActorId(str):
    """An actor's unique id, as text.

    Attributes:
        actor_name: The name that was given to `spawn`, or "client" in the controller.
    """

    actor_name: str


def _actor_id(id: str, owner: Instance | Creator) -> ActorId:
    actor_id = ActorId(id)
    actor_id.actor_name = "client" if str(owner) == "<root>" else owner.name
    return actor_id


class ActorInstance:
    """The actor that is running, as `context().actor_instance` gives it.

    Outside any actor, it stands for the controller or the worker itself.

    Attributes:
        rank: Its `Point` in the mesh that it was spawned in.
        name: The name that was given to `spawn`.
        class_name: Its class's module and name; None outside actors.
        actor_id: Its unique id, a `str` whose `actor_name` is `name`, or "client" in the
            controller.
        proc_id: The id of its proc.
        creator: The `actor_id`, `proc_id`, `name` and `rank` of whoever spawned it, or None.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self.rank = instance.point
        self.name = instance.name
        self.class_name = instance.class_name or None
        self.actor_id = _actor_id(instance.id, instance)
        self.proc_id = instance.proc.id
        self.creator = creator = instance.creator
        if creator is not None:
            self.creator = creator._replace(actor_id=_actor_id(creator.actor_id, creator))

    @property
    def proc(self) -> ProcMesh:
        """The proc that this actor runs in, as a `ProcMesh` of no dimensions."""
        return self._instance.proc.feature(own_mesh)

    @property
    def proc_mesh(self) -> ProcMesh:
        """A reference to all the procs that this actor's mesh was spawned on."""
        return ProcMesh(self._instance.proc, *self._instance.procs(), Options())

    def stop(self, reason: str | None = None) -> None:
        """Ends this actor in good order, once the running sync endpoint has returned.

        This is not a failure, so its owner is not told.

        Args:
            reason: Text for the `SupervisionError` that later calls get.
        """
        self._instance.end(Cause(STOPPED, reason or "it stopped itself"))

    def abort(self, reason: str | None = None) -> None:
        """Fails this actor, and so tells its owner. `kill` is another name for this method.

        The call in progress gets a `SupervisionError` in place of its reply.

        Args:
            reason: Text for that error, and for the owner's `MeshFailure`.
        """
        self._instance.end(Cause(FAILED, f"it aborted: {reason or 'no reason was given'}"))

    kill = abort

    def __str__(self) -> str:
        return str(self._instance)

    __repr__ = __str__


@public("monarch.actor")
class Context:
    """A description of the running actor and the message that it is handling, from `context()`.

    Attributes:
        actor_instance: The actor: its name, rank and proc, and ways to stop or fail it.
        message_rank: Its `Point` in the slice that the message addressed, as `current_rank()` gives
            it.
    """

    def __init__(self, actor_instance: ActorInstance, message_rank: Point) -> None:
        self.actor_instance = actor_instance
        self.message_rank = message_rank


def context() -> Context:
    """Returns a `Context` that describes the running actor and the message that it is handling.

    Outside any actor, it describes the controller.
    """
    return Context(ActorInstance(_backend_choice.current()), current_rank())


def current_rank() -> Point:
    """Returns this actor's `Point` in the mesh or slice that the current message was sent to.

    `current_rank().rank` is its position as an int, and `current_rank()["gpus"]` its index along a
    dimension. So the same actor has another rank when it is called through a slice;
    `context().actor_instance.rank` never changes. In `__init__` the two are equal, and in the
    controller the Point has no dimensions.
    """
    call = runtime_context.call_var.get()
    if call is not None:
        return Point(call[messages.POSITION], Extent(*unpack(call[messages.DETAIL][1])))
    running = runtime_context.running()
    return NO_POINT if running is None else running.point


def current_size() -> dict[str, int]:
    """Returns the size of each dimension of the mesh or slice that the current call went to."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """Returns the running actor's unique id, which contains the name that was given to `spawn`."""
    return _backend_choice.current().id


class _MailboxView(NamedTuple):
    """The `mailbox` of a `MonarchContext`, which holds only the running actor's `actor_id`."""

    actor_id: str


@public("monarch.actor")
class MonarchContext(NamedTuple):
    """The older form of `Context`: it says which actor is running, and where.

    Attributes:
        point: The actor's place, as `current_rank()` gives it.
        proc_id: The id of its proc.
        mailbox: An object whose `actor_id` is the actor's id.
    """

    point: Point
    proc_id: str
    mailbox: _MailboxView

    @staticmethod
    def get() -> "MonarchContext":
        """Returns the context of the running actor, or of the controller outside any actor."""
        running = _backend_choice.current()
        mailbox = _MailboxView(_actor_id(running.id, running))
        return MonarchContext(current_rank(), running.proc.id, mailbox)


class _Config:
    """An object with one attribute, `prefix_python_logs_with_actor`, which reads and writes the
    setting of that name. `monarch.config` reaches every setting.
    """

    __slots__ = ()

    @property
    def prefix_python_logs_with_actor(self) -> bool:
        """Whether an actor's log records begin with `[actor=...]`."""
        return runtime_context.settings().prefix_python_logs_with_actor

    @prefix_python_logs_with_actor.setter
    def prefix_python_logs_with_actor(self, value: bool) -> None:
        runtime_context.settings().update({"prefix_python_logs_with_actor": value})

    def __reduce__(self) -> str:
        return "config"


config = _Config()

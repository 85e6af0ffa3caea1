"""Named singletons that live in the controller's process."""

from typing import Any, TypeVar

from monarch.actor import _backend_choice
from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._constructors import this_proc
from monarch.actor._decorators import endpoint
from monarch.actor._interface import describe
from monarch.runtime.proc import NO_POINT, Future, Instance
from monarch.runtime.proc.owning import send_spawn
from monarch.runtime.roster import Creator, ProcRoster, Roster, Target

A = TypeVar("A", bound=Actor)

_KEY = "controllers"


class Controllers(Actor):
    def __init__(self) -> None:
        self._meshes: dict[str, Any] = {}

    @endpoint
    async def get_or_spawn(self, name: str, Class: type[Actor], args: Any, kwargs: Any) -> Any:
        if name not in self._meshes:
            self._meshes[name] = this_proc(escalate=False).spawn(name, Class, *args, **kwargs)
        mesh = self._meshes[name]
        await mesh._ask_if_ready()  # raises if it has failed
        return mesh


def singleton(
    key: str, Class: type[Actor], caller: Instance | None = None, where: str | None = None
) -> Any:
    """The mesh of the one actor under that key in a proc; by default, in the controller's."""
    caller = caller or _backend_choice.latest()
    proc = caller.proc
    where = where or proc.controller
    procs = ProcRoster.of_one(proc.job, "root", where)
    creator = Creator("root", where, "root", NO_POINT, "<root>")
    roster = Roster(procs, procs.shape, key, key, Class.__name__, creator)
    payload = proc.serializer.dumps((Class, (), {}))
    with proc.mailbox.lock:
        # Anyone may be first to ask, and a spawn under a key that is in use does nothing.
        send_spawn(caller, [Target(roster, roster.shape)], True, payload)
    return ActorMesh(proc, roster, roster.shape, describe(Class))


def get_or_spawn_controller(name: str, Class: type[A], *args: Any, **kwargs: Any) -> Future[A]:
    """Returns a Future of the job's one actor of this name, and spawns it if nobody has yet.

    The actor lives in the controller's process, and any actor of the job can ask for it. Only the
    first request's class and arguments are used.

    Args:
        name: The name by which everyone finds it.
        Class: A subclass of `Actor`.
        *args: Positional arguments for its `__init__`.
        **kwargs: Keyword arguments for it.
    """
    registry = singleton(_KEY, Controllers)
    future: Future[A] = registry.get_or_spawn.call_one(name, Class, args, kwargs)
    return future

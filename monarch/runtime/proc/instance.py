"""Anything that sends messages and owns meshes: an actor, or a proc's own code outside actors."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Protocol

from monarch.runtime import messages
from monarch.runtime.errors import Cause, MeshFailure
from monarch.runtime.proc.future import Future, all_done
from monarch.runtime.roster import Creator, ProcRoster
from monarch.shape import Extent, Point, Shape

if TYPE_CHECKING:
    from monarch.runtime.proc.proc import Proc

NO_POINT = Point(0, Extent([], []))


class Stoppable(Protocol):
    """What an instance can own: a mesh, or anything else that must end when it does."""

    def stop(self, reason: str, budget_s: float) -> Future[None]: ...


class Instance(ABC):
    key = messages.PROC_KEY
    class_name = ""
    creator: Creator | None = None
    point = NO_POINT

    def __init__(self, proc: "Proc", id: str, name: str) -> None:
        self.proc = proc
        self.id = id
        self.name = name
        self.owns: dict[Stoppable, None] = {}
        self.ending: Cause | None = None
        self.ended = False

    def __str__(self) -> str:
        return f"<{self.name}>"

    def as_creator(self) -> Creator:
        return Creator(self.id, self.proc.id, self.name, self.point, str(self))

    def procs(self) -> tuple[ProcRoster, Shape]:
        """The proc mesh that it runs on."""
        return self.proc.roster, self.proc.roster.shape

    def stop_owned(self, reason: str, budget_s: float) -> Future[None]:
        stops = [mesh.stop(reason, budget_s) for mesh in list(self.owns)]
        return all_done(self.proc.backend, "its meshes to stop", stops)

    @abstractmethod
    def supervise(self, failure: MeshFailure, escalate: bool) -> bool:
        """Takes a failure of a mesh that it owns. False if that leaves it unreported."""

    @abstractmethod
    def end(self, cause: Cause, error: BaseException | None = None) -> None:
        """Stops or fails, according to the cause."""


def unhandled(failure: MeshFailure) -> tuple[str, str]:
    """The summary and detail with which an owner fails in its turn."""
    return f"it did not handle a failure of {failure.mesh_name}", failure.report()

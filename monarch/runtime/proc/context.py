"""Who is running: the actor of this thread or task, or else the proc itself."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast
from weakref import WeakValueDictionary

from monarch.runtime import ids
from monarch.runtime.messages import Envelope
from monarch.runtime.seam import Threads
from monarch.runtime.settings import Settings
from monarch.runtime.settings import settings as process_settings

if TYPE_CHECKING:
    from monarch.runtime.proc.instance import Instance
    from monarch.runtime.proc.proc import Proc

instance_var: ContextVar["Instance | None"] = ContextVar("monarch_instance", default=None)
call_var: ContextVar[Envelope | None] = ContextVar("monarch_call", default=None)
# A call, and what to tell if that call raises, before its caller hears.
on_raise_var: ContextVar[tuple[Envelope, Callable[[BaseException], None]] | None] = ContextVar(
    "monarch_on_raise", default=None
)
unpickling_var: ContextVar["Proc | None"] = ContextVar("monarch_unpickling", default=None)

# Who code outside any actor speaks as: the last entry. A simulation pushes its controller.
default_roots: list["Instance"] = []
# By job, for what was pickled in one of several jobs that share this process.
job_roots: WeakValueDictionary[str, "Instance"] = WeakValueDictionary()

_os_threads = Threads()


class Unjoined:
    """Stands for this process's proc in a job that it has not joined. Any use of it joins."""

    # What merely making a handle reads.
    settings = process_settings
    passed_on = ()

    def __init__(self, job: str) -> None:
        self.job = job
        self.hosts: dict[str, None] = {}  # of that job, as its handles name them

    def __getattr__(self, name: str) -> Any:
        return getattr(joined(self).proc, name)


unjoined: WeakValueDictionary[str, Unjoined] = WeakValueDictionary()  # by job
# Makes this process a client of the job of a fork's parent, or of a handle. Gives its new root.
join: Callable[["Proc | Unjoined"], "Instance"] | None = None


def joined(home: "Proc | Unjoined") -> "Instance":
    root = job_roots.get(home.job)
    assert join is not None, "monarch.actor supplies it"
    return join(home) if root is None or root.proc.is_inherited or root.ending else root


def running() -> "Instance | None":
    return instance_var.get() or (default_roots[-1] if default_roots else None)


def threads() -> Threads:
    instance = running()
    return _os_threads if instance is None else instance.proc.backend


def settings() -> Settings:
    instance = running()
    return process_settings if instance is None else instance.proc.settings


def speaker(home: "Proc") -> "Instance":
    """Who is using a mesh or port that was made or received in `home`."""
    instance = instance_var.get()
    if instance is None or instance.proc.job != home.job:
        instance = home.root
    return joined(instance.proc) if instance.proc.is_inherited else instance


def receiving_proc(job: str, what: str, nodes: Iterable[str]) -> "Proc":
    """The proc in which a mesh or port of `job` is being unpickled. It leads to those `nodes`."""
    proc = unpickling_var.get()
    if proc is not None and proc.job == job:
        return proc
    if proc is None or (proc.job.startswith(ids.REAL_JOB) and job.startswith(ids.REAL_JOB)):
        instance = running()
        if instance is None or instance.proc.job != job:
            instance = job_roots.get(job)
        if instance is not None:
            return instance.proc
        if job.startswith(ids.REAL_JOB):
            stand_in = unjoined.setdefault(job, Unjoined(job))
            stand_in.hosts.update(dict.fromkeys(map(ids.host_of, nodes)))
            return cast("Proc", stand_in)
    raise RuntimeError(
        f"{what} belongs to {job}, and cannot be used in {proc.job if proc else 'this process'}"
        ": a simulation's meshes and ports work only inside it, and no others do"
    )

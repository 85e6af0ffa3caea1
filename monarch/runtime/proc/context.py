"""Who is running: the actor of this thread or task, or else the proc itself."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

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
    if instance is not None and instance.proc.job == home.job:
        return instance
    return home.root


def receiving_proc(job: str, what: str) -> "Proc":
    """The proc in which a mesh or port of `job` is being unpickled."""
    proc = unpickling_var.get()
    if proc is None:
        instance = running()
        if instance is None or instance.proc.job != job:
            instance = job_roots.get(job)
        proc = instance.proc if instance is not None else None
    if proc is None or proc.job != job:
        raise RuntimeError(
            f"{what} belongs to {job}, and cannot be used in {proc.job if proc else 'this process'}"
            ": meshes and ports do not travel between simulations and real jobs"
        )
    return proc

"""How things end, and the errors that tell a user so."""

import signal
import textwrap
import traceback
from typing import Any, NamedTuple

from monarch._public import public
from monarch.runtime.util import Author, author_of, one_line, open_files, printable

STOPPED = "stopped"  # on request; the only kind that is no failure
FAILED = "failed"  # an actor, whose proc lives on
REFUSED = "refused"  # an actor that never started
DIED = "died"  # a proc
BOOTSTRAP = "bootstrap"  # a proc whose bootstrap raised
LOST = "lost"  # a host

ABANDONED = "It had not finished within stop_timeout."  # the detail of such a stop

_TEXT_CHARS_MAX = 100_000


class Cause(NamedTuple):
    """Why an actor, a proc or a host has ended."""

    kind: str
    summary: str
    detail: str = ""
    host: str | None = None
    pid: int | None = None
    exit_code: int | None = None
    signal: int | None = None
    error: bytes | None = None  # a packed exception, for BOOTSTRAP
    witnessed: bool = False  # some caller was waiting on the actor
    presumed: bool = False  # nobody saw it end, so it may be alive and out of reach

    def __str__(self) -> str:
        facts = [f"{k} {v}" for k, v in (("host", self.host), ("pid", self.pid)) if v is not None]
        place = f" ({', '.join(facts)})" if facts else ""
        summary = str(self.summary).replace("\n", "\n    ")  # so that no line of it passes for ours
        return printable(f"{summary}{place}\n{self.detail}").rstrip()


def exit_cause(returncode: int, host: str, pid: int, stacks: str = "") -> Cause:
    """`returncode` is as in `subprocess`: negative for a signal."""
    if returncode >= 0:
        summary = f"its process exited with code {returncode}"
        return Cause(DIED, summary, stacks, host, pid, exit_code=returncode)
    try:
        name = signal.Signals(-returncode).name
    except ValueError:
        name = f"signal {-returncode}"
    return Cause(DIED, f"its process was killed by {name}", stacks, host, pid, signal=-returncode)


def clip(text: str) -> str:
    if len(text) <= _TEXT_CHARS_MAX:
        return text
    half = _TEXT_CHARS_MAX // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"


def safe_str(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<exception str() failed>"


def headline(error: BaseException) -> str:
    first_line = safe_str(error).partition("\n")[0][:500]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")


def format_traceback(error: BaseException) -> str:
    """The traceback with its cause chain, without the runtime's frames at its start."""
    start = error.__traceback__
    while start and author_of(start.tb_frame.f_code.co_filename) is Author.PLUMBING:
        start = start.tb_next
    return clip("".join(traceback.format_exception(type(error), error, start)))


@public("monarch.actor")
class ActorError(Exception):
    """The error that a caller gets when an endpoint raised an exception. The actor lives on.

    Its text includes the traceback from the actor's side. Each argument is also an attribute.

    Args:
        exception: The exception that the endpoint raised, rebuilt in the caller's process.
        message: A line that says which call failed.
        remote_traceback: The traceback as text. By default it is taken from `exception`.
    """

    def __init__(
        self,
        exception: BaseException,
        message: str = "A remote actor call has failed.",
        remote_traceback: str | None = None,
    ) -> None:
        if remote_traceback is None:
            remote_traceback = format_traceback(exception)
        super().__init__(exception, message, remote_traceback)
        self.exception = exception
        self.message = message
        self.remote_traceback = remote_traceback

    def __str__(self) -> str:
        return printable(f"{one_line(str(self.message))}\n{self.remote_traceback}").rstrip()


@public("monarch.actor")
class MeshFailure:
    """The news that one rank of a mesh has failed, as that mesh's owner receives it.

    An actor gets it in `__supervise__`, and the script in `unhandled_fault_hook`.

    Attributes:
        mesh_name: The name that the mesh was spawned under, and a suffix that makes it unique.
        crashed_ranks: A list that holds the one rank that failed.
        mesh: The owner's `ActorMesh` or `ProcMesh`. In a copy that was pickled, it is None.
    """

    mesh: Any = None

    def __init__(
        self, mesh_name: str, rank: int, subject: str, cause: Cause, generation: object = None
    ) -> None:
        self._generation = generation  # changes whenever ranks are replaced
        self.mesh_name = mesh_name
        self.crashed_ranks = [rank]
        self._subject = one_line(subject)
        self._cause = cause

    def report(self) -> str:
        """Returns text that says which actor or proc failed and why, with any traceback."""
        if self._cause.kind == STOPPED:
            return f"The {self._subject} was stopped: {self._cause}"
        cause = textwrap.indent(str(self._cause), "  ")
        # The words are all that a proc which could not start, or reach its agent, leaves behind.
        if self._cause.kind in (DIED, LOST) and open_files.RAN_OUT in cause:
            return f"The {self._subject} cannot be used, for lack of open files:\n{cause}"
        return f"The {self._subject} and all its descendants have failed:\n{cause}"

    def __getstate__(self) -> dict[str, Any]:
        """A failure may outlive its job, or be read outside it."""
        return {name: value for name, value in vars(self).items() if name != "mesh"}

    def __repr__(self) -> str:
        return (
            f"MeshFailure(mesh_name={one_line(self.mesh_name)}, "
            f"crashed_ranks={self.crashed_ranks}, event={self.report()})"
        )


@public("monarch.actor")
class SupervisionError(RuntimeError):
    """The error that a call gives when its actor or proc has failed or was stopped.

    No answer will come, and the call may have run in part or in full. Each attribute is None where
    it does not apply.

    Attributes:
        mesh_name: The mesh that was called.
        endpoint: The name of the endpoint.
        rank: The rank that ended.
        host: The name of the host that it was on.
        pid: The id of its process.
        exit_code: The code with which that process, or `sys.exit` in the actor, exited.
        signal: The number of the signal that killed the process.
    """

    mesh_name: str | None = None
    endpoint: str | None = None
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    exit_code: int | None = None
    signal: int | None = None


def supervision_error(action: str, failure: MeshFailure, endpoint: str | None) -> SupervisionError:
    cause = failure._cause
    error = SupervisionError(f"{one_line(action)} failed, {failure.report()}")
    facts: dict[str, Any] = {
        "mesh_name": failure.mesh_name,
        "endpoint": endpoint,
        "rank": failure.crashed_ranks[0],
        **{name: getattr(cause, name) for name in ("host", "pid", "exit_code", "signal")},
    }
    vars(error).update(facts)
    return error


@public("monarch.actor")
class QueueFullError(RuntimeError):
    """The error that a send raises when its receiver's queue is full and it cannot wait for room.

    Async code cannot wait, and nor can an actor that sends to itself. Nothing was sent, so wait for
    earlier calls and try again, or raise the `max_queued_bytes` setting.
    """


class ProcHalted(BaseException):
    """Unwinds a thread whose proc no longer exists. The runtime lets it pass and does nothing."""

"""How things end, and the errors that tell a user so."""

import signal
import textwrap
import traceback
from typing import Any, NamedTuple

from monarch.runtime.util import Author, author_of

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
        return f"{self.summary}{place}\n{self.detail}".rstrip()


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


class ActorError(Exception):
    """An endpoint raised `exception`. The actor is still running."""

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
        return f"{self.message}\n{self.remote_traceback}".rstrip()


class MeshFailure:
    """One failed rank of a mesh, as its owner is told."""

    def __init__(
        self, mesh_name: str, rank: int, subject: str, cause: Cause, generation: object = None
    ) -> None:
        self._generation = generation  # changes whenever ranks are replaced
        self.mesh_name = mesh_name
        self.crashed_ranks = [rank]
        self._subject = subject
        self._cause = cause

    def report(self) -> str:
        if self._cause.kind == STOPPED:
            return f"The {self._subject} was stopped: {self._cause}"
        cause = textwrap.indent(str(self._cause), "  ")
        return f"The {self._subject} and all its descendants have failed:\n{cause}"

    def __repr__(self) -> str:
        return (
            f"MeshFailure(mesh_name={self.mesh_name}, crashed_ranks={self.crashed_ranks}, "
            f"event={self.report()})"
        )


class SupervisionError(RuntimeError):
    """The actor or proc addressed has failed or was stopped, so there will be no answer."""

    mesh_name: str | None = None
    endpoint: str | None = None
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    exit_code: int | None = None
    signal: int | None = None


def supervision_error(action: str, failure: MeshFailure, endpoint: str | None) -> SupervisionError:
    cause = failure._cause
    error = SupervisionError(f"{action} failed, {failure.report()}")
    facts: dict[str, Any] = {
        "mesh_name": failure.mesh_name,
        "endpoint": endpoint,
        "rank": failure.crashed_ranks[0],
        **{name: getattr(cause, name) for name in ("host", "pid", "exit_code", "signal")},
    }
    vars(error).update(facts)
    return error


class QueueFullError(RuntimeError):
    """A receiver is too far behind, and this sender cannot wait for it. Nothing was sent."""


class ProcHalted(BaseException):
    """Unwinds a thread whose proc no longer exists. The runtime lets it pass and does nothing."""

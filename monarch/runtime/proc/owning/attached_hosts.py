"""Hosts on workers, as the proc that attached to them keeps them."""

from collections.abc import Callable, Sequence

from monarch.runtime import ids
from monarch.runtime.errors import LOST, Cause
from monarch.runtime.messages import Gone
from monarch.runtime.proc.future import Future, Mapped, Promise, all_done, on_done
from monarch.runtime.proc.instance import Instance
from monarch.runtime.proc.owning.owned_hosts import OwnedHosts

_PROBLEMS_SHOWN_MAX = 8


class AttachedHosts(OwnedHosts):
    """When their owner ends, the hosts do. The workers stay, unless they were shut down.

    With `find_again`, a host that is lost can have a successor: a new host, in the same rank.
    """

    def __init__(self, owner: Instance, name: str | None) -> None:
        super().__init__(owner, transient=False)
        self.current: list[str] = []  # by rank
        self._name = name or "hosts"
        self._problems: dict[str, Promise[str | None]] = {}

    def __str__(self) -> str:
        return f"host mesh {self._name}"

    def attach(self, worker: str, tls: tuple[str, str] | None) -> str:
        """Returns the new host. Call it without the lock, since looking up a name may block."""
        assert not self.mailbox.is_locked()
        problem: Promise[str | None] = Promise(self.proc.backend, f"the worker at {worker}")

        def settle(text: str | None) -> None:
            with self.mailbox.lock:
                problem.resolve(lambda: text)

        host = self.proc.backend.attach_host(worker, self.proc.id, tls, settle)
        with self.mailbox.lock:
            self._adopt(host)
            self._problems[host] = problem
            on_done(problem, lambda: self._on_attached(host, problem.get()))
        return host

    def succeed(self, lost: str, successor: str) -> None:
        self.current[self.current.index(lost)] = successor
        self.proc.owned.successors[lost] = successor

    def declare_lost(self, host: str, summary: str, detail: str = "", *, presumed: bool) -> None:
        """On news from outside the job, such as a scheduler's."""
        if not self.mailbox.fate(host):
            cause = Cause(LOST, summary, detail, ids.host_name(host), presumed=presumed)
            self.mailbox.send(self.mailbox.host, Gone(host, cause))
            self.mailbox.mark_gone(host, cause)

    def readiness(self, hosts: Sequence[str]) -> Future[bool]:
        outcomes: list[Future[str | None]] = [self._problems[host] for host in hosts]

        def check(_: object) -> bool:
            problems = [problem for outcome in outcomes if (problem := outcome.get())]
            if (hidden := len(problems) - _PROBLEMS_SHOWN_MAX) > 0:
                problems[_PROBLEMS_SHOWN_MAX:] = [f"and {hidden} more"]
            if problems:
                raise ConnectionError("\n".join(problems))
            return True

        return Mapped(all_done(self.proc.backend, f"{self} to attach", outcomes), check)

    def _on_attached(self, host: str, problem: str | None) -> None:
        if problem is None:
            self.mailbox.watch(host)  # so that a spare that was lost is not chosen
        else:
            self.declare_lost(host, problem, presumed=True)

    def _end_host(self, host: str, on_ended: Callable[[], None]) -> None:
        backend = self.proc.backend
        # The address of a host that has a successor may be another worker's by now.
        with_worker = self.shutting_down and host in self.current
        (backend.end_worker if with_worker else backend.end_host)(host, on_ended)

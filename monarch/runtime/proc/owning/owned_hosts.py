"""Hosts as the proc that started them keeps them."""

from collections.abc import Callable, Sequence
from functools import partial

from monarch.runtime import ids
from monarch.runtime.errors import STOPPED, Cause
from monarch.runtime.proc.future import Future, Promise, all_done, on_done, resolved
from monarch.runtime.proc.instance import Instance
from monarch.runtime.proc.owning.owned_procs import OwnedProcs
from monarch.runtime.proc.owning.ownership import Owned


class OwnedHosts(Owned):
    """Hosts that this proc started. Transient ones end with the last proc mesh on them."""

    def __init__(self, owner: Instance, transient: bool) -> None:
        super().__init__(owner)
        self.hosts: tuple[str, ...] = ()
        self.transient = transient
        self.shutting_down = False  # by request, rather than with their owner
        # Looks for a host's worker anew. Once that is done, a host that is lost has a successor.
        self.find_again: Callable[[str], Future[None]] | None = None

    def __str__(self) -> str:
        return f"a mesh of {len(self.hosts)} hosts"

    def start(self, in_process: bool) -> None:
        """Adds a host on this machine. Call it without the lock, since a process is started."""
        assert not self.mailbox.is_locked()
        host = self.proc.backend.start_host(in_process)
        with self.mailbox.lock:
            self._adopt(host)

    def _adopt(self, host: str) -> None:
        if self.stopping is not None:  # its owner ended while the host was starting
            self._end_host(host, lambda: None)
            raise RuntimeError(f"{self.owner} has ended, so the host that it started was stopped")
        self.hosts += (host,)
        self.proc.owned.hosts[host] = self
        self.proc.owned.place(self, host)

    def users(self) -> list[OwnedProcs]:
        return procs_on(self.owner, self.hosts)

    def readiness(self, hosts: Sequence[str]) -> Future[bool]:
        # A local host's socket is listening before its mesh exists.
        return resolved(self.proc.backend, True)

    def _stop(self, reason: str, budget_s: float) -> None:
        def end_hosts() -> None:
            ends: list[Promise[None]] = [Promise(backend, host) for host in self.hosts]
            for host, end in zip(self.hosts, ends, strict=True):
                is_far = bool(ids.worker_of(host))  # so the order to end it may not arrive
                cause = Cause(STOPPED, reason, host=ids.host_name(host), presumed=is_far)
                self.mailbox.mark_gone(host, cause)
                self._end_host(host, partial(self._resolve, end))
            on_done(all_done(backend, self, list(ends)), self._stopped)

        backend = self.proc.backend
        for host in self.hosts:
            self.proc.owned.hosts.pop(host, None)
        stops = [procs.stop(reason, budget_s) for procs in self.users()]
        on_done(all_done(backend, self, stops), end_hosts)

    def _end_host(self, host: str, on_ended: Callable[[], None]) -> None:
        self.proc.backend.end_host(host, on_ended)

    def _resolve(self, promise: Promise[None]) -> None:
        with self.mailbox.lock:
            promise.resolve()


def procs_on(instance: Instance, hosts: Sequence[str]) -> list[OwnedProcs]:
    """The proc meshes owned from this proc that have, or had, a rank on any of `hosts`."""
    owned, now = instance.proc.owned, set(hosts)
    before = [host for host in owned.successors if owned.latest(host) in now]
    return list({procs: None for host in (*before, *hosts) for procs in owned.at(host, OwnedProcs)})

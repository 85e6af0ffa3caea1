"""Bringing back a lost host, by attaching to its worker wherever that is now."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Final

from monarch.actor._host_mesh import HostMesh
from monarch.runtime.proc import Future, Promise, context, raising
from monarch.runtime.proc.owning import AttachedHosts
from monarch.shape import Shape

# A scheduler may name a worker that has just ended, until it hears of that itself.
_ATTACHES_MAX: Final = 3
# Of `host_liveness_timeout`: how long the verdict on a host whose worker has moved may take.
_VERDICT_TIMEOUTS: Final = 1.5


class WorkerFinder:
    """Each search has a thread of its own, since `find_worker` may wait for a scheduler."""

    def __init__(
        self,
        hosts: AttachedHosts,
        workers: Sequence[str],
        tls: tuple[str, str] | None,
        find_worker: Callable[[int], str],
    ) -> None:
        self._hosts = hosts
        self._workers = list(workers)
        self._tls = tls
        self._find_worker = find_worker
        self._searches: dict[str, Promise[None]] = {}

    def find_again(self, host: str) -> Future[None]:
        """With the lock held. Those who ask for one host at the same time share a search."""
        if host in self._searches:
            return self._searches[host]
        hosts = self._hosts
        rank = hosts.current.index(host)
        search = self._searches[host] = Promise(hosts.proc.backend, f"host {rank} of {hosts}")

        def run() -> None:
            context.instance_var.set(hosts.owner)
            finish: Callable[[], None] = _nothing
            try:
                self._search(host, rank)
            except Exception as error:
                finish = raising(error)
            with hosts.mailbox.lock:
                del self._searches[host]
                search.resolve(finish)

        hosts.proc.backend.start_thread("find_worker", run)
        return search

    def _search(self, host: str, rank: int) -> None:
        from monarch.actor import _workspace

        hosts = self._hosts
        worker = self._find_worker(rank)
        if not self._is_lost(host, has_moved=worker != self._workers[rank]):
            return
        for attaches_left in reversed(range(_ATTACHES_MAX)):
            successor = hosts.attach(worker, self._tls)
            with hosts.mailbox.lock:
                ready = hosts.readiness([successor])
            if ready.exception() is None or not attaches_left:
                break
            worker = self._find_worker(rank)
        ready.get()
        _workspace.sync_again(host, HostMesh(hosts.proc, (successor,), Shape.unity()))
        with hosts.mailbox.lock:
            self._workers[rank] = worker
            hosts.succeed(host, successor)

    def _is_lost(self, host: str, has_moved: bool) -> bool:
        """The verdict is waited for, and never forced: the host's procs might still be running."""
        proc = self._hosts.proc
        verdict: Promise[None] = Promise(proc.backend, f"the verdict on {host}")

        def on_gone(id: str, _: object) -> None:
            if id == host:
                verdict.resolve()

        with proc.mailbox.lock:
            if proc.owned.is_lost(host) or not has_moved:
                return proc.owned.is_lost(host)
            proc.mailbox.on_gone.append(on_gone)
        with contextlib.suppress(TimeoutError):
            verdict.get(proc.settings.host_liveness_timeout * _VERDICT_TIMEOUTS)
        with proc.mailbox.lock:
            proc.mailbox.on_gone.remove(on_gone)
            return proc.owned.is_lost(host)


def _nothing() -> None:
    pass

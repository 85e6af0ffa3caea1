"""Workers, which lend their machines as hosts, and attaching to them. See docs/clusters.md."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

from monarch.actor import _backend_choice
from monarch.actor._backend_choice import File
from monarch.actor._host_mesh import HostMesh
from monarch.actor._mesh import Deed
from monarch.actor._worker_finder import WorkerFinder
from monarch.runtime import ids
from monarch.runtime.proc import Future, Proc, Promise, context
from monarch.runtime.proc.owning import AttachedHosts, OwnedHosts
from monarch.runtime.util import either, standard_streams
from monarch.shape import Shape

__all__ = [
    "attach",
    "attach_to_workers",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "start_worker_loop_forever",
]


class Worker:
    """It is serving once it has been made."""

    def __init__(
        self, address: str, ca: File | None, private_key: File | None, token_text: str | None = None
    ) -> None:
        if not isinstance(address, str):
            raise TypeError(f"address must be a string like tcp://host:port, not {address!r}")
        if _backend_choice.simulating():
            raise RuntimeError(
                "a worker cannot run inside a Simulation, and none is needed: there,"
                " attach_to_workers() gives simulated hosts"
            )
        tls = _backend_choice.tls_files(ca, private_key)
        self.ended: Promise[None] = Promise(context.threads(), f"the worker at {address} to end")
        self._server = _backend_choice.start_worker(address, tls, token_text, self.ended.resolve)
        self.address = self._server.address

    def pass_notices_on(self) -> None:
        """Makes a scheduler's signals go to the procs, unless this program handles them itself."""
        if threading.current_thread() is threading.main_thread():
            for number in self._server.NOTICES:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, lambda number, _: self._server.give_notice(number))

    def wait(self) -> None:
        """Until a client shuts it down. If this is interrupted, its procs end first."""
        try:
            self.ended.get()
        except BaseException:
            self.end().get()
            raise

    def end(self) -> Future[None]:
        self._server.end()
        return self.ended


def run_worker_loop_forever(
    *, address: str, ca: File | None = None, private_key: File | None = None
) -> NoReturn:
    """Makes this process a worker, which lends its machine as a host to the clients that call
    `attach_to_workers`. When one of them shuts it down, the process exits with code 0.

    Args:
        address: Where to listen, such as "tcp://0.0.0.0:22222".
        ca: For TLS, a PEM file with the certificate of the authority. None or
            "trust_all_connections" means no TLS.
        private_key: For TLS, a PEM file with a key and then its certificate.

    Raises:
        ValueError: The address is malformed, or only one of the TLS files is given.
        OSError: It cannot listen at that address.
        RuntimeError: It was called inside a Simulation, which needs no workers.
    """
    worker = Worker(address, ca, private_key)
    worker.pass_notices_on()
    worker.wait()
    if threading.current_thread() is not threading.main_thread():
        standard_streams.flush()
        os._exit(0)
    sys.exit(0)


def run_worker_loop_until_shutdown(
    *, address: str, ca: File | None = None, private_key: File | None = None
) -> None:
    """Serves as a worker, as `run_worker_loop_forever` does, but returns when it is shut down.

    Args:
        address: Where to listen, such as "tcp://0.0.0.0:22222".
        ca: For TLS, a PEM file with the certificate of the authority. None or
            "trust_all_connections" means no TLS.
        private_key: For TLS, a PEM file with a key and then its certificate.

    Raises:
        ValueError: The address is malformed, or only one of the TLS files is given.
        OSError: It cannot listen at that address.
        RuntimeError: It was called inside a Simulation, which needs no workers.
    """
    Worker(address, ca, private_key).wait()


def start_worker_loop_forever(
    *, address: str, ca: File | None = None, private_key: File | None = None
) -> Future[None]:
    """Serves as a worker, as `run_worker_loop_forever` does, but on a background thread.

    Args:
        address: Where to listen, such as "tcp://0.0.0.0:22222".
        ca: For TLS, a PEM file with the certificate of the authority. None or
            "trust_all_connections" means no TLS.
        private_key: For TLS, a PEM file with a key and then its certificate.

    Returns:
        A Future that resolves when a client shuts the worker down.

    Raises:
        ValueError: The address is malformed, or only one of the TLS files is given.
        OSError: It cannot listen at that address.
        RuntimeError: It was called inside a Simulation, which needs no workers.
    """
    return Worker(address, ca, private_key).ended


def attach_to_workers(
    *,
    workers: Iterable[str | Future[str]],
    ca: File | None = None,
    name: str | None = None,
    private_key: File | None = None,
    find_worker: Callable[[int], str] | None = None,
    attach_to: str | None = None,
) -> HostMesh:
    """Connects to running workers (see `monarch worker`), and returns a `HostMesh` with a host on
    each.

    The workers must have the caller's token; see docs/clusters.md. In a Simulation, it gives
    simulated hosts and connects to nothing.

    Args:
        workers: Their addresses, such as "tcp://node0:22222", or Futures of addresses, which the
            first use of the mesh waits for.
        ca: For TLS, a PEM file with the certificate of the authority. None or
            "trust_all_connections" means no TLS.
        name: The mesh's name in errors.
        private_key: For TLS, a PEM file with a key and then its certificate.
        find_worker: For workers that come back when they are lost, a function from a host's rank
            to its worker's address now, which waits until there is one. With it, `replace_failed`
            needs no spares.
        attach_to: The address of a gateway, for workers that this machine cannot reach or that
            cannot reach it. See `attach`.

    Returns:
        A mesh with the one dimension "hosts", without waiting for the workers to answer. Its
        `initialized` raises `ConnectionError` if one cannot be attached.

    Raises:
        ValueError: There are no workers, an address is malformed, or only one TLS file is given.
        RuntimeError: This job has already started: on loopback, though a worker is on another
            machine, or without these TLS files.
    """
    if isinstance(workers, str | bytes) or not isinstance(workers, Iterable):
        raise TypeError(f"workers must be a list of addresses, not {workers!r}")
    given = [worker if isinstance(worker, Future) else _address(worker) for worker in workers]
    if not given:
        raise ValueError("workers is empty: give the address of at least one")
    if find_worker is not None and not callable(find_worker):
        raise TypeError(f"find_worker must be a function of a host's rank, not {find_worker!r}")
    tls = _backend_choice.tls_files(ca, private_key)
    known = [worker for worker in given if isinstance(worker, str)]
    gateway = _current_gateway() if attach_to is None else _Gateway(_address(attach_to))
    attach_all = partial(_attach, tls=tls, name=name, find_worker=find_worker, gateway=gateway)
    if len(known) == len(given):
        return attach_all(known)
    return _AwaitedHosts(given, attach_all)


def attach(
    address: str | None = None,
    *,
    addr: str | None = None,
    ca: File | None = None,
    private_key: File | None = None,
) -> None:
    """Names a gateway, through which this job reaches the workers that it attaches to from now on.

    A gateway is any one worker that this machine can connect to, as through `kubectl port-forward`
    or `ssh -L`. All traffic with the workers then goes over connections that are opened from here,
    so nothing need be able to dial this machine. The workers' own addresses are the ones that they
    have for each other.

    Args:
        address: Where this machine reaches that worker, such as "tcp://127.0.0.1:22222".
        addr: Another name for `address`.
        ca: For TLS, a PEM file with the certificate of the authority. None or
            "trust_all_connections" means no TLS.
        private_key: For TLS, a PEM file with a key and then its certificate.

    Raises:
        ValueError: The address is malformed, or only one of the TLS files is given.
    """
    address = either("attach", address=address, addr=addr)
    gateway = _Gateway(_address(address), _backend_choice.tls_files(ca, private_key))
    _gateways[_backend_choice.for_meshes((), gateway.tls).proc] = gateway


class _Gateway(NamedTuple):
    address: str
    tls: tuple[str, str] | None = None


_gateways: WeakKeyDictionary[Proc, _Gateway] = WeakKeyDictionary()


def _current_gateway() -> _Gateway:
    """The one that `attach` named, or else the one that this proc is behind."""
    if (running := context.running()) is None:
        return _Gateway("")
    return _gateways.get(running.proc) or _Gateway(ids.gateway_of(running.proc.id))


def _address(worker: object) -> str:
    if not isinstance(worker, str):
        raise TypeError(f"a worker is an address like tcp://host:port, not {worker!r}")
    return _backend_choice.dialled_address(worker)


def _attach(
    workers: Sequence[str],
    tls: tuple[str, str] | None,
    name: str | None,
    find_worker: Callable[[int], str] | None,
    gateway: _Gateway,
) -> HostMesh:
    tls = tls or gateway.tls
    owner = _backend_choice.for_meshes(() if gateway.address else workers, tls)
    as_reached = partial(ids.behind_gateway, gateway=gateway.address)
    workers = list(map(as_reached, workers))
    with owner.proc.mailbox.lock:
        owned = AttachedHosts(owner, name)
    deed: Deed[OwnedHosts] = Deed(owned)
    try:
        owned.current = [owned.attach(worker, tls) for worker in workers]
    except BaseException:
        deed.stop("attaching failed")
        raise
    if find_worker is not None:
        finder = WorkerFinder(
            owned, workers, tls, lambda rank: as_reached(_address(find_worker(rank)))
        )
        owned.find_again = finder.find_again
    return HostMesh(owner.proc, owned.hosts, Shape.from_sizes({"hosts": len(workers)}), deed)


class _AwaitedHosts(HostMesh):
    """Hosts whose addresses are still to come. Whatever first needs those waits for them."""

    def __init__(
        self, workers: Sequence[str | Future[str]], attach: Callable[[list[str]], HostMesh]
    ) -> None:
        async def attach_when_known() -> HostMesh:
            return attach([_address(w if isinstance(w, str) else await w) for w in workers])

        self._shape = Shape.from_sizes({"hosts": len(workers)})
        self._sliced = False
        self._attached = Future(attach_when_known)

    def __getattr__(self, name: str) -> Any:
        if name not in ("_home", "_deed", "_hosts", "_all_hosts"):
            raise AttributeError(f"'HostMesh' object has no attribute {name!r}")
        return getattr(self._attached.get(), name)

    @cached_property
    def _initialized(self) -> Future[bool]:
        async def ready() -> bool:
            return bool(await (await self._attached).initialized)

        return Future(ready)

    def get(self, timeout: float | None = None) -> Any:
        self._initialized.get(timeout)
        return self

    def __await__(self) -> Any:
        yield from self._initialized.__await__()
        return self

    def _with_shape(self, shape: Shape) -> Any:
        return self._attached.get()._with_shape(shape)

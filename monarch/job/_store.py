"""Hosts on the machines of a torchrun job, found through that job's key-value store."""

import contextlib
import dataclasses
import json
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final, Protocol, Self
from weakref import WeakKeyDictionary

from monarch._public import public
from monarch.actor import ChannelTransport, HostMesh, _backend_choice, local_host_mesh
from monarch.job import _store_worker
from monarch.job._cache import StrPath
from monarch.job._errors import JobError
from monarch.job._job import JobState
from monarch.job._worker_job import (
    WorkerJob,
    checked_names,
    checked_number,
    checked_tls,
    checked_words,
    refuse_client_script,
    tls_here,
)
from monarch.runtime.proc import Proc, context

_TRANSPORTS: Final = {"ipc": "ipc", "tcp": "tcp", "tcp-hostname": "tcp"}


class Store(Protocol):
    def set(self, key: str, value: Any, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...


@public("monarch.job.spmd")
@dataclasses.dataclass(eq=False)
class StoreJob(WorkerJob):
    """A job with a host on each machine of a torchrun job. Get one from `from_store`.

    Args:
        worker_addrs: The addresses of workers that are running.
        name: The name of its one mesh.
        ca: For TLS, a PEM file with the certificate of the authority.
        private_key: For TLS, a PEM file with a key and then its certificate.
    """

    worker_addrs: Sequence[str]
    name: str
    _: dataclasses.KW_ONLY
    ca: str | None = None
    private_key: str | None = None

    _is_killed = False

    def __post_init__(self) -> None:
        self.worker_addrs = checked_words("worker_addrs", self.worker_addrs)
        checked_names([self.name])
        self.ca, self.private_key = checked_tls(self.ca, self.private_key)

    @classmethod
    def from_store(
        cls,
        store: Store,
        *,
        monarch_port: int = 0,
        name: str = "monarch_worker",
        transport: str | ChannelTransport = "ipc",
        rank: int | None = None,
        local_rank: int | None = None,
        world_size: int | None = None,
        local_world_size: int | None = None,
        ca: str | None = None,
        private_key: str | None = None,
    ) -> Self | None:
        """Starts a worker on each machine of a torchrun job. Every rank must call it.

        Each machine's first rank starts one, which ends when that rank does.

        Args:
            store: A `torch.distributed.Store` that the ranks share. It carries only addresses.
            monarch_port: The port at which each worker listens. 0 takes any free one.
            name: The name of the job's one mesh.
            transport: "tcp", or "ipc" if all the ranks are on one machine.
            rank: This process's rank; by default, the variable `RANK`.
            local_rank: Its rank on this machine; by default, `LOCAL_RANK`.
            world_size: The number of ranks; by default, `WORLD_SIZE`.
            local_world_size: The number on this machine; by default, `LOCAL_WORLD_SIZE`.
            ca: For TLS, a PEM file with the certificate of the authority.
            private_key: For TLS, a PEM file with a key and then its certificate.

        Returns:
            On rank 0, the job, once every worker listens. On the others, None.

        Raises:
            ValueError: A rank or size is missing or impossible, or the transport will not do.
            JobError: A worker cannot start. That is raised on its own rank, and on rank 0.
        """
        job = cls([], name, ca=ca, private_key=private_key)
        place = _Place.of(rank, local_rank, world_size, local_world_size)
        kind = _checked_transport(transport, place)
        checked_number("monarch_port", monarch_port, least=0, most=65535)
        if place.local_rank != 0:
            return None
        prefix = _fresh_prefix(name)
        notice = {"ranks": place.local_world_size, "address": "", "error": ""}
        try:
            if not _backend_choice.simulating():
                master = None if place.is_alone else _master(store)
                listen = _store_worker.where_to_listen(kind, monarch_port, master)
                notice["address"] = _store_worker.start(listen, tls_here(job.ca, job.private_key))
        except BaseException as error:
            notice["error"] = f"rank {place.rank}: {error}"
            raise
        finally:
            if place.rank != 0:
                store.set(f"{prefix}/{place.rank}", json.dumps(notice))
        if place.rank != 0:
            return None
        job.worker_addrs = [str(notice["address"]), *_other_workers(store, prefix, place)]
        job.apply()
        return job

    def state(self, cached_path: StrPath | None = None) -> JobState:
        """Returns the hosts, in the order of their ranks, as a `JobState` with one `HostMesh`.

        Args:
            cached_path: Ignored. The workers end with the torchrun job, so it is never cached.

        Raises:
            JobError: The job has been killed.
            ConnectionError: A worker cannot be attached.
        """
        return super().state(None)

    def _create(self, client_script: str | None) -> None:
        refuse_client_script(self, client_script)
        self._require_alive()
        self._allocation = list(self.worker_addrs)

    def _simulated_state(self) -> JobState:
        self._require_alive()
        return JobState({self.name: local_host_mesh(len(self.worker_addrs))})

    def _require_alive(self) -> None:
        if self._is_killed:
            raise JobError("this StoreJob has been killed: every rank must call from_store() again")

    def kill(self) -> None:
        """Stops the procs on the hosts, and ends the workers. The ranks carry on."""
        was_active = self.active
        super().kill()
        self._is_killed = self._is_killed or was_active

    def _sizes(self) -> dict[str, int]:
        return {self.name: len(self.worker_addrs)}

    def _restore(self, allocation: Any) -> None:
        self._allocation = checked_words("its allocation", allocation)

    def _addresses(self) -> list[str]:
        return list(self.worker_addrs)

    def _damage(self) -> str | None:
        return "its workers belong to one run of torchrun"

    def _release(self) -> None:
        self._attach(self._addresses(), self.name).shutdown().get()


def host_mesh_from_store(store: Store, **options: Any) -> HostMesh | None:
    """Does what `StoreJob.from_store` does, and returns the job's hosts on rank 0, or else None.

    Args:
        store: A `torch.distributed.Store` that the ranks share.
        **options: The keywords of `StoreJob.from_store`.
    """
    job = StoreJob.from_store(store, **options)
    return None if job is None else getattr(job.state(), job.name)


@dataclasses.dataclass
class _Place:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int

    @classmethod
    def of(cls, *given: int | None) -> "_Place":
        names = [field.name for field in dataclasses.fields(cls)]
        place = cls(*map(_given_or_from_environment, names, given))
        first = place.rank - place.local_rank
        last = first + place.local_world_size - 1
        if not 0 <= first <= place.rank <= last < place.world_size:
            numbers = ", ".join(f"{name}={getattr(place, name)}" for name in names)
            raise ValueError(f"no rank of a torchrun job has {numbers}")
        return place

    @property
    def is_alone(self) -> bool:
        """Whether its machine is the only one."""
        return self.local_world_size == self.world_size


def _given_or_from_environment(name: str, given: int | None) -> int:
    if given is not None:
        return checked_number(name, given, least=0)
    if not (text := os.environ.get(name.upper(), "")).isdecimal():
        raise ValueError(f"{name.upper()} is not set to a number: use torchrun, or pass {name}=")
    return int(text)


def _checked_transport(transport: str | ChannelTransport, place: _Place) -> str:
    name = transport.value if isinstance(transport, ChannelTransport) else transport
    if not isinstance(name, str) or name not in _TRANSPORTS:
        raise ValueError(f'transport must be "tcp" or "ipc", not {transport!r}. For TLS, pass ca=')
    if name == "ipc" and not place.is_alone:
        raise ValueError('this torchrun job has several machines, so pass transport="tcp"')
    return _TRANSPORTS[name]


_calls: Counter[str] = Counter()
_simulated_calls: WeakKeyDictionary[Proc, Counter[str]] = WeakKeyDictionary()


def _fresh_prefix(name: str) -> str:
    """Each call has keys of its own. Simulated ranks share this module, so they count apart."""
    running = context.running() if _backend_choice.simulating() else None
    counts = _calls if running is None else _simulated_calls.setdefault(running.proc, Counter())
    counts[name] += 1
    return f"monarch/workers/{name}/{counts[name]}"


def _master(store: Store) -> str:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or "localhost"


def _other_workers(store: Store, prefix: str, first: _Place) -> list[str]:
    """Machines may differ in their numbers of ranks, so each says where the next one's begin."""
    addresses, rank = [], first.local_world_size
    while rank < first.world_size:
        key = f"{prefix}/{rank}"
        try:
            notice = json.loads(store.get(key))
        except (RuntimeError, TimeoutError) as error:
            raise JobError(
                f"rank {rank} has announced no worker. Every rank must call from_store(), with the"
                f" same name: {error}"
            ) from error
        with contextlib.suppress(AttributeError, RuntimeError):  # a store can outlive a restart
            store.delete_key(key)  # type: ignore[attr-defined]
        if notice["error"]:
            raise JobError(notice["error"])
        addresses.append(notice["address"])
        rank += notice["ranks"]
    return addresses

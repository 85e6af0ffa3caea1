"""What every job does: apply once, reuse what an earlier run cached, and stand in a simulation."""

import copy
import dataclasses
import hashlib
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sized
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Self

from monarch._public import public
from monarch.actor import HostMesh, _backend_choice, local_host_mesh
from monarch.job import _record, _telemetry
from monarch.job._cache import DEFAULT_JOB_PATH, Cache, StrPath, write_private
from monarch.job._errors import JobError, say
from monarch.runtime.util import without_loop
from monarch.telemetry import MeshAdminConfig, TelemetryConfig

_NOT_OFFERED: Final = {
    "remote_mount": "the hosts' sync_workspace(), or a shared filesystem",
    "gather_mount": "a shared filesystem, or return the files from an endpoint",
    "profile": "the command `monarch profile`",
    "telemetry_query_client": "state().query_engine_client",
}


@public("monarch.job")
class JobState:
    """The hosts of a running job, as `JobTrait.state()` returns them. Each mesh is an attribute, so
    `state.trainers` is the `HostMesh` named "trainers".

    It also has `query_engine_client`, `metrics_url`, `dashboard_url` and `admin_url`, each of which
    is None without telemetry.

    Args:
        hosts: The meshes, by name.
    """

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    def __getattr__(self, name: str) -> Any:
        hosts: dict[str, HostMesh] = vars(self).get("_hosts", {})
        if name not in hosts and name in _telemetry.NOTHING:
            return vars(self).get("_telemetry", _telemetry.NOTHING)[name]
        if name not in hosts:
            raise AttributeError(f"{name!r} is not a mesh of this job; it has: {', '.join(hosts)}")
        return hosts[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._hosts, *_telemetry.NOTHING]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_telemetry"}

    def __repr__(self) -> str:
        return f"JobState({self._hosts})"

    def _apart(self) -> Self:
        """With meshes that stop only what is spawned through them."""
        state = copy.copy(self)
        state._hosts = {
            name: hosts._apart() if isinstance(hosts, HostMesh) else hosts
            for name, hosts in self._hosts.items()
        }
        return state

    def _let_go(self, reason: str) -> None:
        """Stops this script's procs on the hosts, and its use of them. Workers stay."""
        stops = [hosts._deed.stop(reason) for hosts in self._hosts.values() if hosts._deed]
        with without_loop():
            for stop in stops:
                stop.get()


@dataclasses.dataclass
class _Run:
    id: str
    holder: "JobTrait"  # the job that was applied, or the cached one that serves in its place
    cache: Cache | None = None


@public("monarch.job")
class JobTrait(ABC):
    """The base class of jobs. A job asks a scheduler for named meshes of hosts, which can outlive
    the script and serve its next run.

    Call `state()` to get the hosts, and `kill()` to give them back. In a simulation, a job gives
    simulated hosts and runs no command.

    For a scheduler of your own, define `_create`, `_state`, `can_run` and `_kill` in a subclass, as
    docs/jobs.md shows.
    """

    __run: _Run | None = None
    __telemetry: TelemetryConfig | None = None
    __admin: MeshAdminConfig | None = None
    __simulated: tuple[str, JobState] | None = None  # with the simulation that it belongs to

    @abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Asks for the hosts, and keeps in attributes what is needed to find them again."""

    @abstractmethod
    def _state(self) -> JobState:
        """Waits for the hosts, and attaches to them."""

    @abstractmethod
    def can_run(self, spec: "JobTrait") -> bool:
        """Returns whether this job is still running and has what another job asks for.

        `state()` asks this of the cached job, to decide whether to reuse it.

        Args:
            spec: The job that is wanted.
        """

    @abstractmethod
    def _kill(self) -> None:
        """Gives the hosts back. It may be called for a job that has already ended."""

    @property
    def active(self) -> bool:
        """Whether this job has been applied and not killed. The scheduler is not asked."""
        if _backend_choice.simulating():
            return self.__simulated is not None and self.__simulated[0] == _simulation()
        return self.__run is not None

    @property
    def apply_id(self) -> str | None:
        """A name for this allocation of hosts, the same in every run that reuses it; or None if the
        job is not active."""
        if not self.active:
            return None
        if _backend_choice.simulating():
            assert self.__simulated is not None
            hosts = [mesh._node_ids() for mesh in self.__simulated[1]._hosts.values()]
            return hashlib.sha256(repr(hosts).encode()).hexdigest()[:16]
        assert self.__run is not None
        return self.__run.id

    def apply(self, client_script: str | None = None) -> None:
        """Asks the scheduler for the hosts, unless this job is active. It does not use the cache.

        Args:
            client_script: The path of a script to run on the first host, as the job's controller.
                Of the built-in jobs, only `SlurmJob` takes one.

        Raises:
            JobError: The job cannot be started, or takes no `client_script`.
        """
        if self.active:
            return
        if not _backend_choice.simulating():
            self._create(client_script)
            self.__run = _Run(secrets.token_hex(8), self)
        elif client_script is None:
            self.__simulated = (_simulation(), self._simulated_state())
        else:
            raise JobError(f"a simulated job runs no client_script: simulate {client_script}")

    def state(self, cached_path: StrPath | None = DEFAULT_JOB_PATH) -> JobState:
        """Waits for this job's hosts and returns them, as a `JobState` of named `HostMesh`es.

        A job that is not active reuses the cached one if that can run it. Otherwise it kills the
        cached one, asks for new hosts, and takes its place in the cache.

        Each call gives new meshes of the same hosts, whose `stop()` ends only the procs that were
        spawned through them.

        Args:
            cached_path: The file in which the job is remembered between runs. With None, no cache
                is read or written.

        Raises:
            JobError: The job cannot be started or has ended, or the cache cannot be used.
            ConnectionError: A worker cannot be attached.
        """
        state = self.__hosts(cached_path)
        if isinstance(state, JobState):
            # Only now, since attaching decides where the controller listens.
            allocation = self.__run.id if self.__run else None
            vars(state)["_telemetry"] = _telemetry.turn_on(
                self.__telemetry, self.__admin, allocation
            )
        return state

    def __hosts(self, cached_path: StrPath | None) -> JobState:
        if _backend_choice.simulating():
            self.apply()
            assert self.__simulated is not None
            return self.__simulated[1]._apart()
        if cached_path is not None and not self.active:
            self.__reuse_or_apply(Cache(cached_path))
        self.apply()
        assert self.__run is not None
        run = self.__run
        with without_loop():  # it is meant to block, so async code gets no warning
            state = run.holder._state()
        if run.cache is not None:
            with run.cache.locked():
                if _is_cached(run):
                    self.__save(run.cache)  # waiting may have taught it where its hosts are
        return state._apart() if isinstance(state, JobState) else state

    def kill(self) -> None:
        """Stops this script's procs on the hosts, gives the hosts back, and uncaches the job.

        It does nothing to a job that is not active.
        """
        if not self.active:
            return
        if _backend_choice.simulating():
            assert self.__simulated is not None
            (_, state), self.__simulated = self.__simulated, None
            state._let_go("its job was killed")
            return
        assert self.__run is not None
        run = self.__run
        with without_loop():
            run.holder._kill()
        self.__run = None
        if run.cache is not None and run.cache.path.exists():
            with run.cache.locked():
                if _is_cached(run):
                    run.cache.path.unlink()

    def dumps(self) -> bytes:
        """Returns this job as JSON that `job_loads` can read. The workers' token is not included.

        Raises:
            JobError: This is a subclass of your own, and it cannot be pickled.
        """
        run = self.__run
        return _record.encode(_record.Record(run.holder if run else self, run.id if run else None))

    def dump(self, file: StrPath | None = None, *, filename: StrPath | None = None) -> None:
        """Writes this job to a file that `job_load` can read.

        Args:
            file: The path. Only this user will be able to read it.
            filename: Another name for `file`.
        """
        if (file is None) == (filename is None):
            raise TypeError("dump() takes one path, as file or as filename")
        write_private(file or filename or "", self.dumps())

    def enable_telemetry(self, *args: object, **kwargs: object) -> Self:
        """Makes `state()` turn on history, metrics and perhaps the dashboard, and returns this job.

        Args:
            *args: A `TelemetryConfig`, or nothing for the defaults.
            **kwargs: That as `config`, any of its fields, or a `mesh_admin_config`.

        Raises:
            ValueError: A field's value is bad.
        """
        if (admin := kwargs.pop("mesh_admin_config", None)) is not None:
            self.enable_admin(admin)
        self.__telemetry = _telemetry.config_from(TelemetryConfig, args, kwargs)
        return self

    def enable_admin(self, *args: object, **kwargs: object) -> Self:
        """Makes `state()` serve the live tree of hosts, procs and actors, and returns this job.

        Args:
            *args: A `MeshAdminConfig`, or nothing for the defaults.
            **kwargs: That as `config`, or any of its fields.

        Raises:
            ValueError: A field's value is bad.
        """
        self.__admin = _telemetry.config_from(MeshAdminConfig, args, kwargs)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_JobTrait_")}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if instead := _NOT_OFFERED.get(name):
                raise AttributeError(f"this Monarch does not offer a job's {name}. Use {instead}")
            return object.__getattribute__(self, name)  # for the error that it raised

    def _each_host(self) -> dict[str, list[Callable[[], HostMesh]]]:
        """By mesh, a way to get each host alone, for a command that needs only some."""
        meshes = {name: hosts.flatten("hosts") for name, hosts in self.state()._hosts.items()}
        return {
            name: [partial(hosts.slice, hosts=rank) for rank in range(hosts.size())]
            for name, hosts in meshes.items()
        }

    def _describe(self) -> str:
        return type(self).__name__

    def _why_not(self, spec: "JobTrait") -> str | None:
        """Why `can_run` was false, if the user should hear of it."""
        return "it cannot run the job that is asked for"

    def _take_over(self, cached: "JobTrait") -> "JobTrait":
        """Which of the two holds the allocation from now on."""
        return cached

    def _simulated_state(self) -> JobState:
        meshes = getattr(self, "meshes", None) or getattr(self, "_meshes", None)
        if not isinstance(meshes, Mapping):
            raise JobError(
                f"to be simulated, a {type(self).__name__} needs an attribute `meshes`"
                " that maps each mesh's name to its number of hosts"
            )
        sizes = {name: len(its) if isinstance(its, Sized) else its for name, its in meshes.items()}
        return JobState({name: local_host_mesh(size) for name, size in sizes.items()})

    @staticmethod
    def _load(data: bytes | str, source: str, cache: Cache | None = None) -> "JobTrait":
        job, run = _record.decode(data, source)
        if not isinstance(job, JobTrait):
            raise JobError(f"{source} holds a {type(job).__name__}, which is not a JobTrait")
        job.__run, job.__simulated = _Run(run, job, cache) if run else None, None
        return job

    def _reuse(self, cache: Cache) -> None:
        """Becomes active if the cached job can run this one. It starts and kills nothing."""
        if (cached := cached_job(cache)) is not None:
            self.__reuses(cached, cache)

    def __reuses(self, cached: "JobTrait", cache: Cache) -> bool:
        assert cached.__run is not None
        if fits := cached.can_run(self):
            self.__run = _Run(cached.__run.id, self._take_over(cached), cache)
        return fits

    def __reuse_or_apply(self, cache: Cache) -> None:
        with cache.locked():
            if (cached := cached_job(cache)) is not None:
                if self.__reuses(cached, cache):
                    return
                if reason := cached._why_not(self):
                    say(f"replacing the cached {cached._describe()}: {reason}")
                cached._kill()
                cache.path.unlink()
            self.apply()
            assert self.__run is not None
            self.__run.cache = cache
            self.__save(cache)

    def __save(self, cache: Cache) -> None:
        try:
            self.dump(cache.path)
        except (JobError, OSError) as error:  # no reason to lose hosts that have been granted
            say(f"this job is not saved in {cache.path}, so only this run can kill it: {error}")


def job_loads(data: bytes | str) -> JobTrait:
    """Returns the job that `JobTrait.dumps` saved. Load only what you trust, since a job names
    commands to run.

    Args:
        data: The JSON.

    Raises:
        JobError: It is not a job that this release can load.
    """
    return JobTrait._load(data, "this data")


def job_load(file: StrPath = DEFAULT_JOB_PATH, *, filename: StrPath | None = None) -> JobTrait:
    """Returns the job that `JobTrait.dump` or `state` saved in a file. Load only what you trust,
    since a job names commands to run.

    Args:
        file: The path; by default, that of the cached job.
        filename: Another name for `file`.

    Raises:
        OSError: The file cannot be read.
        JobError: It is not a job that this release can load.
    """
    if filename is not None:
        if file != DEFAULT_JOB_PATH:
            raise TypeError("job_load() takes one path, as file or as filename")
        file = filename
    cache = Cache(file)
    is_cache = os.fspath(file) == DEFAULT_JOB_PATH  # a kill removes no file of the user's own
    try:
        data = cache.path.read_bytes()
    except IsADirectoryError as error:
        raise JobError(f"cannot read {cache.path}: {error.strerror}") from None
    return JobTrait._load(data, str(cache.path), cache if is_cache else None)


def cached_job(cache: Cache) -> JobTrait | None:
    if (data := cache.read()) is None:
        return None
    try:
        job = JobTrait._load(data, str(cache.path), cache)
    except JobError as error:
        raise JobError(f"{error}. To start afresh, end that job by hand and delete the file") from (
            error.__cause__
        )
    return job if job.active else None


def _is_cached(run: _Run) -> bool:
    """Another script may have put its own job there since."""
    assert run.cache is not None
    try:
        return _record.run_of(run.cache.read() or b"") == run.id
    except JobError:
        return False


def _simulation() -> str:
    return _backend_choice.for_meshes().proc.job

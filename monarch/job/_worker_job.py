"""Jobs that start a worker on each host and attach to them."""

import dataclasses
import os
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any, ClassVar

from monarch.actor import HostMesh, _backend_choice, attach_to_workers, default_bootstrap_cmd
from monarch.job._errors import JobError
from monarch.job._job import JobState, JobTrait
from monarch.runtime.proc import Instance


class WorkerJob(JobTrait):
    """A subclass is a dataclass of its arguments, with `meshes` among them.

    It declares `ca` and `private_key` too, passes them through `checked_tls`, and starts its
    workers with them.
    """

    _NOT_COMPARED: ClassVar[tuple[str, ...]] = ()  # arguments that leave the hosts as they are

    ca: str | None = None
    private_key: str | None = None
    _allocation: Any = None  # JSON
    _attached: tuple[Instance, JobState] | None = None

    @abstractmethod
    def _sizes(self) -> dict[str, int]: ...

    @abstractmethod
    def _restore(self, allocation: Any) -> None:
        """Takes an allocation from a file. Raises KeyError, TypeError or ValueError."""

    @abstractmethod
    def _addresses(self) -> list[str]:
        """Of all the workers, in the order of the meshes, once they listen."""

    @abstractmethod
    def _damage(self) -> str | None:
        """What is known to have ended. Raises JobError if there is no telling."""

    @abstractmethod
    def _release(self) -> None: ...

    def _gateway(self) -> str | None:
        """Where this script reaches one of the workers, if they cannot connect to it.

        It is asked after `_addresses`, before each attach. A subclass that opens a tunnel for it
        keeps that listening at the same address until `_release`.
        """
        return None

    def _worker_finder(self, name: str) -> Callable[[int], str] | None:
        """That mesh's `find_worker`, as `attach_to_workers` takes it, if lost workers come back."""
        return None

    def can_run(self, spec: JobTrait) -> bool:
        return self._allocation is not None and self._why_not(spec) is None

    def _why_not(self, spec: JobTrait) -> str | None:
        if not isinstance(spec, WorkerJob) or type(spec) is not type(self):
            return f"a {type(spec).__name__} is asked for"
        ours, theirs = self._arguments(), spec._arguments()
        if changed := [name for name in ours if ours[name] != theirs[name]]:
            return f"{' and '.join(changed)} changed"
        return self._damage()

    def _take_over(self, cached: JobTrait) -> JobTrait:
        if not isinstance(cached, WorkerJob) or type(cached) is not type(self):
            return cached
        kept = {name: getattr(self, name) for name in self._NOT_COMPARED}
        vars(self).update(cached.__getstate__(), **kept)
        return self

    def _state(self) -> JobState:
        if state := self._attached_state():
            return state
        workers = self._workers()
        state = JobState(
            {name: self._attach(workers[name], name, self._worker_finder(name)) for name in workers}
        )
        try:
            for hosts in state._hosts.values():
                hosts.initialized.get()
        except ConnectionError:
            state._let_go("another host of its job could not be attached")
            raise
        self._attached = (_backend_choice.for_meshes(), state)
        return state

    def _each_host(self) -> dict[str, list[Callable[[], HostMesh]]]:
        return {
            name: [partial(self._attach, [worker], name) for worker in workers]
            for name, workers in self._workers().items()
        }

    def _attach(
        self, workers: list[str], name: str, find_worker: Callable[[int], str] | None = None
    ) -> HostMesh:
        options: dict[str, Any] = tls_here(self.ca, self.private_key)
        if (gateway := self._gateway()) is not None:
            options["attach_to"] = gateway
        return attach_to_workers(workers=workers, name=name, find_worker=find_worker, **options)

    def _workers(self) -> dict[str, list[str]]:
        addresses = iter(self._addresses())
        return {name: list(islice(addresses, size)) for name, size in self._sizes().items()}

    def _kill(self) -> None:
        # First, so that the end of the workers is no failure of the meshes on them.
        if state := self._attached_state():
            state._let_go("its job was killed")
        self._attached = None
        self._release()
        self._allocation = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_attached": None}

    def _attached_state(self) -> JobState | None:
        if self._attached is None or self._attached[0].ending is not None:
            return None
        return self._attached[1]

    def _has_losses(self) -> bool:
        state = self._attached_state()
        meshes = state._hosts.values() if state else ()
        kept = [hosts for hosts in meshes if hosts._deed and hosts._deed.owned.stopping is None]
        return any(hosts._home.owned.has_losses(host) for hosts in kept for host in hosts._hosts)

    def _arguments(self) -> dict[str, Any]:
        names = [field.name for field in dataclasses.fields(self)]  # type: ignore[arg-type]
        return {name: getattr(self, name) for name in names if name not in self._NOT_COMPARED}


def refuse_client_script(job: JobTrait, client_script: str | None) -> None:
    if client_script is not None:
        raise JobError(f"a {type(job).__name__} runs no client_script: run {client_script} itself")


def checked_names(names: Iterable[str]) -> list[str]:
    names = list(names)
    if not names:
        raise ValueError("a job needs at least one mesh")
    for name in names:
        if not isinstance(name, str) or not name or name.startswith("_"):
            raise ValueError(f"{name!r} cannot name a mesh: use text that does not begin with '_'")
    return names


def checked_sizes(meshes: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(meshes, Mapping):
        raise TypeError(f"meshes maps names to numbers of hosts, as in {{'gpu': 2}}: {meshes!r}")
    return {
        name: checked_number(f"the size of mesh {name!r}", meshes[name], least=1)
        for name in checked_names(meshes)
    }


def checked_number(what: str, number: int, least: int, most: int = 2**31) -> int:
    if not isinstance(number, int) or isinstance(number, bool):
        raise TypeError(f"{what} must be a whole number, not {number!r}")
    if not least <= number <= most:
        limit = f"at least {least}" if number < least else f"at most {most}"
        raise ValueError(f"{what} must be {limit}, not {number}")
    return number


def checked_words(what: str, words: Iterable[str]) -> list[str]:
    if isinstance(words, str | bytes) or not isinstance(words, Iterable):
        raise TypeError(f"{what} must be a list of strings, not {words!r}")
    return [checked_text(f"each of {what}", word) for word in words]


def checked_text(what: str, text: Any) -> str:
    text = text.__fspath__() if hasattr(text, "__fspath__") else text
    if not isinstance(text, str):
        raise TypeError(f"{what} must be a string, not {text!r}")
    if "\0" in text:
        raise ValueError(f"{what} must hold no NUL character: {text!r}")
    text.encode(errors="surrogateescape")  # a ValueError, if no command could be given it
    return text


def checked_tls(ca: Any, private_key: Any) -> tuple[str | None, str | None]:
    """The two paths, made absolute unless they begin with "~/". The files need not exist yet."""
    if ca in (None, _backend_choice.NO_TLS) or private_key is None:
        _backend_choice.tls_files(ca, private_key)  # raises if only one is given
        return None, None
    paths = checked_text("ca", ca), checked_text("private_key", private_key)
    ca, private_key = (path if path.startswith("~/") else os.path.abspath(path) for path in paths)
    return ca, private_key


def tls_here(ca: str | None, private_key: str | None) -> dict[str, str]:
    """The keywords for this machine's files, if any. ValueError if those will not do."""
    if ca is None or private_key is None:
        return {}
    files = {"ca": os.path.expanduser(ca), "private_key": os.path.expanduser(private_key)}
    _backend_choice.tls_files(**files)
    return files


def checked_env(env: Mapping[str, str] | None) -> dict[str, str]:
    if env and not isinstance(env, Mapping):
        raise TypeError(f"env maps the names of variables to their values: {env!r}")
    checked = dict(default_bootstrap_cmd().with_env(env or {}).env)
    if "MONARCH_TOKEN" in checked:
        raise ValueError("env is saved with the job, so set MONARCH_TOKEN in your own environment")
    return checked

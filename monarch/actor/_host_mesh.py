"""A mesh of hosts, on which procs are spawned."""

import dataclasses
import os
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from monarch._public import public
from monarch.actor import _backend_choice, _patching, _preloading
from monarch.actor._mesh import Deed, Mesh
from monarch.actor._proc_mesh import Options, ProcMesh
from monarch.runtime.observe import record_if_asked
from monarch.runtime.proc import Future, Proc, all_done, context, resolved
from monarch.runtime.proc.owning import OwnedHosts, OwnedProcs, procs_on, remote_launch
from monarch.runtime.roster import ProcRoster
from monarch.runtime.seam import LaunchSpec, ProcOptions
from monarch.runtime.util import proc_bind
from monarch.shape import Point, Region, Shape


@dataclasses.dataclass(frozen=True)
class BootstrapCommand:
    """A description of how to start a proc, for the `bootstrap_command` of `spawn_procs`.

    Get one from `default_bootstrap_cmd()`.

    Attributes:
        program: The path of the Python that runs the proc.
        env: The variables that are added to its environment.
    """

    program: str
    env: Mapping[str, str]

    def with_env(self, env: Mapping[str, str]) -> "BootstrapCommand":
        """Returns a copy of this command that sets more environment variables.

        Args:
            env: The variables, which override any of the same name.

        Raises:
            ValueError: A name or value is not a string that an environment can hold.
        """
        for name, value in env.items():
            valid = isinstance(name, str) and isinstance(value, str) and name and "=" not in name
            if not valid or "\0" in name + value:
                raise ValueError(f"{name!r}={value!r} cannot be an environment variable")
        return dataclasses.replace(self, env={**self.env, **env})


def default_bootstrap_cmd() -> BootstrapCommand:
    """Returns the command with which a proc starts by default: this Python, and no extra variables.

    To add some, pass `default_bootstrap_cmd().with_env({...})` to `spawn_procs` as its
    `bootstrap_command`.
    """
    return BootstrapCommand(sys.executable, {})


@public("monarch.actor")
class HostMesh(Mesh[OwnedHosts]):
    """A mesh of hosts (machines), on which `spawn_procs` starts processes.

    Get one from `this_host`, `local_host_mesh`, `attach_to_workers` or a job's `state()`.
    `async with hosts:` shuts them down at the end of the block.
    """

    _spawned: weakref.WeakSet[OwnedProcs] | None = None  # if set, `stop` ends only these
    _python: str | None = None  # from `with_python_executable`

    def __init__(
        self,
        home: Proc,
        hosts: tuple[str, ...],
        shape: Shape,
        deed: Deed[OwnedHosts] | None = None,
    ) -> None:
        super().__init__(home, shape, deed)
        self._all_hosts = hosts

    @property
    def _hosts(self) -> tuple[str, ...]:
        """By position. A host that has come back stands in place of the one that was lost."""
        hosts, latest = self._all_hosts, self._home.owned.latest
        return tuple(latest(hosts[rank]) for rank in self._shape.ndslice)

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None = None,
        *,
        interleave: bool | None = None,
        escalate: bool = True,
    ) -> ProcMesh:
        """Starts procs (processes) on each of these hosts, with the caller as their owner.

        Args:
            per_host: The dimensions of the procs on one host, such as `{"gpus": 8}`. By default
                each host gets one proc.
            bootstrap: A function of no arguments, sync or async, that runs in each proc before any
                actor. If it raises, the mesh's `initialized` raises `ActorError`.
            name: The mesh's name in logs, status and fault plans; by default, "procs".
            proc_bind: For each proc of a host, the CPUs or memory to bind it to, such as
                `{"cpus": "0-3"}`. The other keys are "physcpubind", "cpunodebind" and "membind".
            bootstrap_command: How to start the procs, from `default_bootstrap_cmd()`; or a function
                from a proc's `Point` to such a command.
            interleave: Whether an actor's async endpoints take turns at each `await`. If false,
                each call finishes before the next starts. None means false, unless the
                `actor_queue_dispatch` setting is off.
            escalate: Whether a failure that no `__supervise__` handles fails the owner, which is
                the actor or controller that spawned the mesh. If false, only callers and
                `monitor()` meet it.

        Returns:
            A `ProcMesh` with this mesh's dimensions and then those of `per_host`, without waiting
            for it to start.

        Raises:
            ValueError: `per_host` has a bad size or repeats one of this mesh's dimensions, or
                `proc_bind` has the wrong length.
            RuntimeError: The hosts have been shut down.
        """
        sizes = dict(self._shape.extent)
        for label, size in (per_host or {}).items():
            if label in sizes:
                raise ValueError(f"per_host repeats the host mesh's dimension {label!r}")
            sizes[label] = size
        shape = Shape.from_sizes(sizes)
        count = len(shape) // len(self._hosts)
        if bootstrap is not None and not callable(bootstrap):
            raise TypeError(f"bootstrap must be a function of no arguments, not {bootstrap!r}")
        options = _options_per_rank(shape, count, proc_bind, bootstrap_command)
        bootstrap = _patching.passing_on(bootstrap)

        owner = context.speaker(self._home)
        proc = owner.proc
        proc.serializer.scripts.is_launcher = True
        payload = b"" if bootstrap is None else proc.serializer.dumps(bootstrap)
        launch = proc.backend.unique_name()
        roster = ProcRoster(proc.job, name or "procs", shape, launch, self._hosts, count)
        preload, is_unsure = ([], False) if payload else _preloading.at_launch(proc)
        spec = _spec_from_here(roster, proc, preload)
        if self._python is not None:
            spec["path"] = remote_launch.own_code(spec["path"])
            for its in options:
                its["program"], its["own_packages"] = self._python, True
        with proc.mailbox.lock:
            self._require_running()
            owned = OwnedProcs(owner, roster, spec, options, payload, escalate, is_unsure)
            if self._spawned is not None:
                self._spawned.add(owned)
        return ProcMesh(proc, roster, shape, Options(interleave, escalate), Deed(owned))

    def sync_workspace(
        self,
        *folders: Any,
        workspace: Any = None,
        exclude: Sequence[str] = (),
        max_bytes: int = 2**30,
        conda: bool = False,
        auto_reload: bool = False,
    ) -> Future[int]:
        """Copies folders of your code to these hosts, so that their procs can import from them.

        It applies to the caller itself, and to the procs that it spawns here afterwards. Only hosts
        on other machines get a copy, and only files that differ are sent. Hidden files,
        `__pycache__` and virtual environments are left out.

        Args:
            *folders: The folders; by default, the script's own.
            workspace: A `Workspace`, whose `dirs` are more folders.
            exclude: Glob patterns of more names or relative paths to leave out.
            max_bytes: The most that one folder may hold.
            conda: It must be false, since an environment is never copied.
            auto_reload: It must be false, since a loaded module is never reloaded.

        Returns:
            A Future of the number of files that were sent.

        Raises:
            NotADirectoryError: A path is not a folder.
            ValueError: A folder holds more than `max_bytes`.
        """
        from monarch.actor import _workspace

        self._require_running()
        given = _workspace.folders_given(folders, workspace, conda, auto_reload)
        return _workspace.sync(self, given, exclude, max_bytes)

    def with_python_executable(self, python_executable: str | os.PathLike[str]) -> Self:
        """Returns the same hosts, as a mesh whose `spawn_procs` runs another Python.

        Its procs import from that Python's own packages first, and then from their host's.

        Args:
            python_executable: Its path on the hosts. It must be of this Python's minor version.
        """
        view = self._new_with_shape(self._shape)
        view._python = os.fspath(python_executable)
        if not view._python or "\0" in view._python:
            raise ValueError(f"{python_executable!r} cannot be the path of a Python")
        return view

    @property
    def region(self) -> Region:
        """The labels of this mesh, and which ranks of the whole host mesh it holds."""
        return Region(self._shape.labels, self._shape.ndslice)

    @property
    def is_fake_in_process(self) -> bool:
        """Whether these hosts are threads of a process, like those of a real `local_proc_mesh`."""
        return all(map(_backend_choice.is_in_process, self._hosts))

    def stop(self) -> Future[None]:
        """Stops the caller's proc meshes that run on these hosts. The hosts can then spawn more.

        A mesh from a job's `state()` stops only those that were spawned through it or its slices.

        Returns:
            A Future that resolves when those procs have ended.

        Raises:
            RuntimeError: The hosts have been shut down.
        """
        caller = context.speaker(self._home)
        with caller.proc.mailbox.lock:
            self._require_running()
            stops = [
                procs.stop("its hosts were told to stop", caller.proc.settings.stop_timeout)
                for procs in procs_on(caller, self._hosts)
                if procs.owner is caller and (self._spawned is None or procs in self._spawned)
            ]
            return all_done(caller.proc.backend, f"{self!r} to stop", stops)

    def shutdown(self) -> Future[None]:
        """Ends the procs on these hosts, and then the hosts themselves.

        For attached hosts this ends their workers, and so any other client's procs on them.

        Returns:
            A Future that resolves when the hosts have ended.

        Raises:
            RuntimeError: This is a slice, a reference or `this_host()`, or is already shut down.
        """
        deed = self._require_deed("shut down", RuntimeError)
        self._require_running()
        return _shut_down(deed)

    async def __aenter__(self) -> Self:
        self._require_deed("enter", RuntimeError)
        self._require_running()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._deed is not None
        await _shut_down(self._deed)

    def __repr__(self) -> str:
        return f"<HostMesh {self._shape.extent}>"

    def __reduce__(self) -> tuple[Any, ...]:
        hosts = tuple(map(self._home.owned.latest, self._all_hosts))
        python = self._python and {"_python": self._python}
        return _receive, (self._home.job, hosts, self._shape), python

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HostMesh):
            return NotImplemented
        return self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self._home.job, self._shape.extent))  # a host may be succeeded by another

    def _identity(self) -> tuple[object, ...]:
        return self._home.job, self._hosts, self._shape.extent, self._python

    def _node_ids(self) -> list[str]:
        return list(self._hosts)

    def _as_spares(self) -> tuple[str, ...]:
        self._require_running()
        return self._hosts

    def _require_running(self) -> None:
        if self._deed is not None and self._deed.owned.stopping is not None:
            raise RuntimeError("HostMesh has already been shut down")

    def _apart(self) -> Self:
        """The same hosts, as a mesh whose `stop` ends only what it has spawned itself."""
        view = object.__new__(type(self))
        vars(view).update(vars(self), _spawned=weakref.WeakSet())
        return view

    def _new_with_shape(self, shape: Shape) -> Self:
        view = super()._new_with_shape(shape)
        view._spawned, view._python = self._spawned, self._python
        return view

    def _with_shape(self, shape: Shape) -> Self:
        return type(self)(self._home, self._all_hosts, shape, self._deed)

    def _ask_if_ready(self) -> Future[bool]:
        self._require_running()
        if self._deed is None:
            return resolved(self._home.backend, True)
        with self._home.mailbox.lock:
            return self._deed.owned.readiness(self._hosts)


def _shut_down(deed: Deed[OwnedHosts]) -> Future[None]:
    deed.owned.shutting_down = True
    return deed.stop("its hosts were shut down")


def _spec_from_here(roster: ProcRoster, proc: Proc, preload: list[str]) -> LaunchSpec:
    record_if_asked(proc)
    return LaunchSpec(
        name=roster.name,
        labels=roster.shape.labels,
        sizes=roster.shape.ndslice.sizes,
        per_host=roster.per_host,
        controller=proc.controller,
        launcher=proc.id,
        env=dict(os.environ),
        cwd=os.getcwd(),
        path=[entry for entry in sys.path if isinstance(entry, str)],
        settings=proc.settings.for_new_procs() | proc.passed_on,
        preload=preload,
    )


def _options_per_rank(
    shape: Shape,
    per_host: int,
    binds: Sequence[Mapping[str, str]] | None,
    command: BootstrapCommand | Callable[[Point], BootstrapCommand] | None,
) -> list[ProcOptions]:
    if binds is not None and len(binds) != per_host:
        raise ValueError(f"proc_bind has {len(binds)} entries for {per_host} procs per host")
    options = [ProcOptions() for _ in range(len(shape))]
    for rank, its in enumerate(options):
        if binds is not None:
            its["bind"] = proc_bind.checked(binds[rank % per_host])
        if command is not None:
            chosen = command(Point(rank, shape)) if callable(command) else command
            if not isinstance(chosen, BootstrapCommand):
                raise TypeError(
                    f"bootstrap_command must come from default_bootstrap_cmd(): {chosen!r}"
                )
            its["program"], its["env"] = chosen.program, dict(chosen.env)
    return options


def _receive(job: str, hosts: tuple[str, ...], shape: Shape) -> HostMesh:
    return HostMesh(context.receiving_proc(job, "this host mesh", hosts), hosts, shape)

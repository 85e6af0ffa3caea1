"""Where meshes come from."""

from collections.abc import Callable, Mapping
from functools import partial

from monarch.actor import _backend_choice
from monarch.actor._context import MonarchContext
from monarch.actor._host_mesh import HostMesh, default_bootstrap_cmd
from monarch.actor._mesh import Deed
from monarch.actor._proc_mesh import Options, ProcMesh, own_mesh
from monarch.runtime.proc import Instance
from monarch.runtime.proc.owning import OwnedHosts
from monarch.shape import Shape

Setup = Callable[[MonarchContext], object]


def this_host() -> HostMesh:
    """Returns the machine that the caller runs on, as a `HostMesh` of no dimensions.

    Most programs begin with `this_host().spawn_procs({"gpus": n})`.
    """
    caller = _backend_choice.for_meshes()
    assert caller.proc.backend.machine is not None
    return HostMesh(caller.proc, (caller.proc.backend.machine,), Shape.unity())


def this_proc(*, interleave: bool | None = None, escalate: bool = True) -> ProcMesh:
    """Returns the process that the caller runs in, as a `ProcMesh` of no dimensions.

    An actor that is spawned on it runs on a thread of this process. With no arguments it is
    always the same object.

    Args:
        interleave: Whether an actor's async endpoints take turns at each `await`. If false, each
            call finishes before the next starts. None means false, unless the
            `actor_queue_dispatch` setting is off.
        escalate: Whether a failure that no `__supervise__` handles fails the owner, which is the
            actor or controller that spawned the mesh. If false, only callers and `monitor()` meet
            it.
    """
    proc = _backend_choice.for_meshes().proc
    if (options := Options(interleave, escalate)) == Options():
        return proc.feature(own_mesh)
    return ProcMesh(proc, proc.roster, proc.roster.shape, options)


def local_host_mesh(hosts: int = 1) -> HostMesh:
    """Starts hosts that all run on this machine, to try a program for several hosts or to serve as
    spares for `replace_failed`.

    Each has its own agent process, so each can be lost without the others.

    Args:
        hosts: The number of hosts to start.

    Returns:
        A `HostMesh` with the one dimension "hosts".
    """
    return _start_hosts(_backend_choice.for_meshes(), hosts, in_process=False, transient=False)


def hosts_from_config(name: str) -> HostMesh:
    """Starts two hosts on this machine, as Meta's tutorials expect. For hosts on a cluster, use a
    job from `monarch.job`.

    Args:
        name: A label for the reader. No configuration is looked up under it.
    """
    if not isinstance(name, str):
        raise TypeError(f"hosts_from_config takes a name, not {name!r}; see local_host_mesh")
    return local_host_mesh(2)


def proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    env: Mapping[str, str] | None = None,
    setup: Setup | None = None,
    interleave: bool = True,
    escalate: bool = False,
) -> ProcMesh:
    """Starts `hosts` new hosts on this machine, with `gpus` procs (processes) on each.

    Args:
        gpus: The number of procs on each host. The default is one for each visible GPU, and at
            least one.
        hosts: The number of hosts to start.
        env: Variables to add to the procs' environment.
        setup: A function that runs in each proc before any actor, and is given a `MonarchContext`.
        interleave: Whether an actor's async endpoints take turns at each `await`. If false, each
            call finishes before the next starts.
        escalate: Whether a failure that no `__supervise__` handles fails the owner, which is the
            actor or controller that spawned the mesh. If false, only callers and `monitor()` meet
            it.

    Returns:
        A `ProcMesh` with the dimensions "hosts" and "gpus", without waiting for it to start.

    Raises:
        ValueError: A size is not an int of at least 1, or `env` holds an invalid variable.
    """
    return _start(
        _backend_choice.for_meshes(), False, gpus, hosts, env, setup, Options(interleave, escalate)
    )


def local_proc_mesh(
    *, gpus: int | None = None, hosts: int = 1, interleave: bool = True, escalate: bool = False
) -> ProcMesh:
    """Starts `hosts` x `gpus` procs that are threads of the calling process, and not processes.

    They share this process's globals and `os.environ`.

    Args:
        gpus: The number of procs on each host. The default is one for each visible GPU, and at
            least one.
        hosts: The number of hosts to start.
        interleave: Whether an actor's async endpoints take turns at each `await`. If false, each
            call finishes before the next starts.
        escalate: Whether a failure that no `__supervise__` handles fails the owner, which is the
            actor or controller that spawned the mesh. If false, only callers and `monitor()` meet
            it.

    Returns:
        A `ProcMesh` with the dimensions "hosts" and "gpus", without waiting for it to start.

    Raises:
        ValueError: A size is not an int of at least 1.
    """
    return _start(
        _backend_choice.for_meshes(), True, gpus, hosts, None, None, Options(interleave, escalate)
    )


def sim_proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    env: Mapping[str, str] | None = None,
    setup: Setup | None = None,
    interleave: bool = True,
    escalate: bool = False,
) -> ProcMesh:
    """Starts `hosts` x `gpus` simulated procs, whether or not a `Simulation` has been entered.

    They belong to `monarch.sim.current()`. Outside any `with Simulation()` that is the ambient
    simulation, which runs whenever the caller waits on one of its Futures.

    Args:
        gpus: The number of procs on each host; by default, one.
        hosts: The number of hosts to start.
        env: Variables to add to the procs' environment.
        setup: A function that runs in each proc before any actor, and is given a `MonarchContext`.
        interleave: Whether an actor's async endpoints take turns at each `await`. If false, each
            call finishes before the next starts.
        escalate: Whether a failure that no `__supervise__` handles fails the owner, which is the
            actor or controller that spawned the mesh. If false, only callers and `monitor()` meet
            it.

    Returns:
        A `ProcMesh` with the dimensions "hosts" and "gpus", without waiting for it to start.

    Raises:
        ValueError: A size is not an int of at least 1, or `env` holds an invalid variable.
    """
    return _start(
        _backend_choice.simulated(), False, gpus, hosts, env, setup, Options(interleave, escalate)
    )


def _start_hosts(owner: Instance, count: int, in_process: bool, transient: bool) -> HostMesh:
    shape = Shape.from_sizes({"hosts": count})
    with owner.proc.mailbox.lock:
        owned = OwnedHosts(owner, transient)
    deed = Deed(owned)
    try:
        for _ in range(count):
            owned.start(in_process)
    except BaseException:
        deed.stop("a host could not be started")
        raise
    return HostMesh(owner.proc, owned.hosts, shape, deed)


def _start(
    owner: Instance,
    in_process: bool,
    gpus: int | None,
    hosts: int,
    env: Mapping[str, str] | None,
    setup: Setup | None,
    options: Options,
) -> ProcMesh:
    if gpus is None:
        gpus = max(1, owner.proc.backend.gpu_count())
    Shape.from_sizes({"hosts": hosts, "gpus": gpus})  # refuses bad sizes before anything starts
    if setup is not None and not callable(setup):
        raise TypeError(f"setup must be a function of one argument, not {setup!r}")
    command = default_bootstrap_cmd().with_env(env) if env else None
    bootstrap = None if setup is None else partial(_run_setup, setup)
    host_mesh = _start_hosts(owner, hosts, in_process, transient=True)
    try:
        return host_mesh.spawn_procs(
            {"gpus": gpus},
            bootstrap,
            bootstrap_command=command,
            interleave=options.interleave,
            escalate=options.escalate,
        )
    except BaseException:
        host_mesh.shutdown()
        raise


def _run_setup(setup: Setup) -> object:
    return setup(MonarchContext.get())

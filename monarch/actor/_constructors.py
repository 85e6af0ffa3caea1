"""Where meshes come from."""

from collections.abc import Callable, Mapping
from functools import partial

from monarch.actor import _backend_choice
from monarch.actor._context import MonarchContext
from monarch.actor._host_mesh import HostMesh, default_bootstrap_cmd
from monarch.actor._mesh import Deed
from monarch.actor._proc_mesh import Options, ProcMesh
from monarch.runtime.proc import Instance
from monarch.runtime.proc.owning import OwnedHosts
from monarch.shape import Shape

Setup = Callable[[MonarchContext], object]


def this_host() -> HostMesh:
    """The caller's machine, as a mesh of no dimensions."""
    caller = _backend_choice.for_meshes()
    assert caller.proc.backend.machine is not None
    return HostMesh(caller.proc, (caller.proc.backend.machine,), Shape.unity())


def this_proc(*, interleave: bool | None = None, escalate: bool = True) -> ProcMesh:
    """The caller's process, as a mesh of no dimensions."""
    proc = _backend_choice.for_meshes().proc
    return ProcMesh(proc, proc.roster, proc.roster.shape, Options(interleave, escalate))


def local_host_mesh(hosts: int = 1) -> HostMesh:
    """Hosts that all run on this machine, each with its own agent: for trials, and for spares."""
    return _start_hosts(_backend_choice.for_meshes(), hosts, in_process=False, transient=False)


def proc_mesh(
    *,
    gpus: int | None = None,
    hosts: int = 1,
    env: Mapping[str, str] | None = None,
    setup: Setup | None = None,
    interleave: bool = True,
    escalate: bool = False,
) -> ProcMesh:
    """`hosts` x `gpus` processes on this machine; by default, one for each visible GPU.

    `env` extends their environment, and `setup(ctx)` runs in each before any actor.
    """
    return _start(
        _backend_choice.for_meshes(), False, gpus, hosts, env, setup, Options(interleave, escalate)
    )


def local_proc_mesh(
    *, gpus: int | None = None, hosts: int = 1, interleave: bool = True, escalate: bool = False
) -> ProcMesh:
    """Like `proc_mesh`, but the procs are threads of the calling process."""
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
    """Like `proc_mesh`, in the active Simulation or else in `monarch.sim.current()`."""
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

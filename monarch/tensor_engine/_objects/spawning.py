"""Starting an engine on a proc mesh, or finding the one that it has."""

from functools import partial

from monarch.actor import _preloading
from monarch.actor._proc_mesh import ProcMesh
from monarch.runtime.proc import Instance, Proc, context
from monarch.runtime.roster import ProcRoster
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._rank.actor import RankActor
from monarch.tensor_engine._sending.client import RankClient
from monarch.tensor_engine._sending.engine import Engine


class Engines:
    """Those that this proc drives: one for each proc mesh, until it exits or ranks are replaced."""

    def __init__(self, proc: Proc) -> None:
        self._engines: dict[object, Engine] = {}

    def on(self, owner: Instance, procs: ProcRoster) -> Engine:
        key = (procs.launch, *sorted(procs.replaced.items()))
        self._engines = {
            its_key: engine
            for its_key, engine in self._engines.items()
            # A lost one stays, to say why, until its own mesh is asked for no more.
            if not engine.exited
            and (its_key == key or engine.client.loss is None)
            and not engine.client.is_over
        }
        if key not in self._engines:
            self._engines[key] = Engine(partial(RankClient, owner, procs, RankActor))
        return self._engines[key]


def spawn_tensor_engine(proc_mesh: ProcMesh) -> DeviceMesh:
    """Starts a tensor engine on a proc mesh, or finds the one that it has. All views of a proc mesh
    share one engine.

    Args:
        proc_mesh: The procs that will hold the tensors.

    Returns:
        A `DeviceMesh` with the same ranks and dimensions. It is not active yet.

    Raises:
        TypeError: `proc_mesh` is not a `ProcMesh`.
    """
    if not isinstance(proc_mesh, ProcMesh):
        raise TypeError(f"expected a ProcMesh or a DeviceMesh, not {proc_mesh!r}")
    owner = context.speaker(proc_mesh._home)
    _preloading.before_spawn(owner.proc, proc_mesh._roster, RankActor)
    with owner.proc.mailbox.lock:
        proc_mesh._require_running()
        engine = owner.proc.feature(Engines).on(owner, proc_mesh._roster)
    return DeviceMesh(engine, proc_mesh._shape)

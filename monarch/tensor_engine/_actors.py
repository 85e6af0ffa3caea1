"""Where the engine meets proc meshes and actors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from monarch.actor._proc_mesh import ProcMesh
from monarch.runtime import context
from monarch.runtime.backend import Payload
from monarch.runtime.errors import SupervisionError
from monarch.runtime.instance import Instance
from monarch.runtime.proc import Proc
from monarch.runtime.roster import ProcRoster, Target
from monarch.tensor_engine import _propagation
from monarch.tensor_engine._cargo import Cargo
from monarch.tensor_engine._commands import GATE
from monarch.tensor_engine._dispatch import issue
from monarch.tensor_engine._engine import Engine
from monarch.tensor_engine._link import Link
from monarch.tensor_engine._mesh import DeviceMesh
from monarch.tensor_engine._propagation import Prediction
from monarch.tensor_engine._recording import refuse_fetch
from monarch.tensor_engine._state import state
from monarch.tensor_engine._tensor import Tensor


class _Engines:
    """Those that this proc drives: one for each proc mesh, until it exits or ranks are replaced."""

    def __init__(self, proc: Proc) -> None:
        self._engines: dict[str, Engine] = {}

    def on(self, owner: Instance, procs: ProcRoster) -> Engine:
        for launch in [key for key, it in self._engines.items() if it.exited or it.link.is_over]:
            del self._engines[launch]
        engine = self._engines.get(procs.launch)
        if engine is None or engine.link.procs.replaced != procs.replaced:
            engine = self._engines[procs.launch] = Engine(partial(Link, owner, procs))
        return engine


def spawn_tensor_engine(proc_mesh: ProcMesh) -> DeviceMesh:
    """A mesh for tensors, with the same ranks and dimensions."""
    if not isinstance(proc_mesh, ProcMesh):
        raise TypeError(f"expected a ProcMesh or a DeviceMesh, not {proc_mesh!r}")
    owner = context.speaker(proc_mesh._home)
    with owner.proc.mailbox.lock:
        proc_mesh._require_running()
        engine = owner.proc.feature(_Engines).on(owner, proc_mesh._roster)
    return DeviceMesh(engine, proc_mesh._shape)


def hand_over(
    sender: Instance,
    target: Target,
    name: str,
    pickle: Callable[[], Payload],
    send: Callable[[Payload, str], None],
    propagate: Any = None,
    rref: bool = False,
) -> Any:
    """Sends an actor's call as usual. The stream opens its gate when the Tensors are ready."""
    refuse_fetch("an actor's call with Tensors")
    _propagation.check_mode(propagate)
    if rref and not callable(propagate) and propagate != "inspect":
        raise NotImplementedError(f'rref on {name} needs propagate=a_function or "inspect"')
    cargo, roster = Cargo(name, pickle), target.roster
    if cargo.handles:
        mesh = cargo.handles[0].storage.lane.mesh
    else:
        mesh = DeviceMesh(sender.proc.feature(_Engines).on(sender, roster.procs), target.shape)
    engine = mesh._engine
    ranks = DeviceMesh(engine, target.shape)
    if (
        engine.is_mock
        or engine.link.procs.launch != roster.procs.launch
        or not mesh._includes(ranks)
    ):
        raise ValueError(f"{name} was given Tensors on {mesh}, which is not where its actors are")
    if rref and len(ranks) != len(mesh):
        raise ValueError(f"rref on {name} needs an actor on every rank of its Tensors' {mesh}")
    lane = mesh._lane(state.stream)
    cargo.check(lane, ranks)
    prediction = Prediction()
    if callable(propagate):
        tensors = [value for value in cargo.values if isinstance(value, Tensor)]
        prediction = _propagation.by_propagator(propagate, lane, cargo, tensors, {})
        cargo.check(lane, ranks, prediction.mutated)
    elif propagate != "inspect":
        cargo.may_be_written()
    if not rref:
        prediction = Prediction(None, prediction.mutated)
    outputs, result = prediction.realize(lane, cargo)
    gate = f"{engine.link.key}/{next(engine.numbers)}"
    engine.link.require_workers()
    try:
        send(cargo.payload, gate)
    except SupervisionError:
        _open(ranks, cargo, prediction, outputs, rref, gate, target)  # the living ones wait for it
        raise
    _open(ranks, cargo, prediction, outputs, rref, gate, target)
    return result


def _open(
    ranks: DeviceMesh,
    cargo: Cargo,
    prediction: Prediction,
    outputs: Any,
    rref: bool,
    gate: str,
    target: Target,
) -> None:
    task = cargo.task(prediction.outputs, prediction.mutated)
    details = (task, rref, gate, target.roster.key, target.roster.rekeyed)
    issue(
        ranks._lane(state.stream), GATE, cargo.handles, outputs, prediction.written(cargo), *details
    )
    ranks._engine.flush()

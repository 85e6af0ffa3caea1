"""Where the engine meets proc meshes and actors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from monarch.actor._proc_mesh import ProcMesh
from monarch.runtime.errors import SupervisionError
from monarch.runtime.proc import Instance, Proc, context
from monarch.runtime.proc.serving import gate_id
from monarch.runtime.roster import ProcRoster, Target
from monarch.runtime.util import Payload
from monarch.tensor_engine import _fetch, _propagation
from monarch.tensor_engine._arguments import Arguments
from monarch.tensor_engine._client import RankClient
from monarch.tensor_engine._commands import GATE
from monarch.tensor_engine._dispatch import issue
from monarch.tensor_engine._engine import Engine
from monarch.tensor_engine._mesh import DeviceMesh
from monarch.tensor_engine._propagation import Prediction
from monarch.tensor_engine._recording import refuse_fetch
from monarch.tensor_engine._state import state
from monarch.tensor_engine._tensor import Tensor


class _Engines:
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
            self._engines[key] = Engine(partial(RankClient, owner, procs))
        return self._engines[key]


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
    is_answered: bool = False,
) -> Any:
    """Sends an actor's call as usual. The stream opens its gate when the Tensors are ready.

    Returns an rref's result; or for a call that is answered, a wrapper for its Futures.
    """
    refuse_fetch("an actor's call with Tensors")
    _propagation.check_mode(propagate)
    if rref and not callable(propagate) and propagate != "inspect":
        raise NotImplementedError(f'rref on {name} needs propagate=a_function or "inspect"')
    arguments, roster = Arguments(name, pickle), target.roster
    if arguments.handles:
        mesh = arguments.handles[0].storage.site.mesh
    else:
        mesh = DeviceMesh(sender.proc.feature(_Engines).on(sender, roster.procs), target.shape)
    engine = mesh._engine
    ranks = DeviceMesh(engine, target.shape)
    if (
        engine.is_mock
        or engine.client.procs.launch != roster.procs.launch
        or not mesh._includes(ranks)
    ):
        raise ValueError(f"{name} was given Tensors on {mesh}, which is not where its actors are")
    if rref and len(ranks) != len(mesh):
        raise ValueError(f"rref on {name} needs an actor on every rank of its Tensors' {mesh}")
    site = mesh._site(state.stream)
    arguments.check(site, ranks)
    prediction = Prediction()
    if callable(propagate):
        tensors = [value for value in arguments.values if isinstance(value, Tensor)]
        prediction = _propagation.by_propagator(propagate, site, arguments, tensors, {})
        arguments.check(site, ranks, prediction.mutated)
    elif propagate != "inspect":
        arguments.may_be_written()
    if not rref:
        prediction = Prediction(None, prediction.mutated)
    outputs, result = prediction.realize(site, arguments)
    gate = gate_id(engine.client.key, next(engine.numbers))
    details = (
        arguments.task(prediction.outputs, prediction.mutated),
        rref,
        gate,
        roster.key,
        roster.rekeyed,
    )
    engine.require_running()
    guard = None if rref or not is_answered else _fetch.input_guard(site, arguments)
    bounced = None
    try:
        send(arguments.payload, gate)
    except SupervisionError as error:
        bounced = error  # the living ones have it, and wait at the gate
    issue(
        ranks._site(site.stream),
        GATE,
        arguments.handles,
        outputs,
        prediction.written(arguments),
        *details,
    )
    engine.flush()
    if bounced is not None:
        raise bounced
    return result if rref else guard

"""Where the engine meets proc meshes and actors."""

from collections.abc import Callable
from typing import Any

from monarch.runtime.errors import SupervisionError
from monarch.runtime.proc import Instance
from monarch.runtime.proc.serving import gate_id
from monarch.runtime.roster import Target
from monarch.runtime.util import Payload
from monarch.tensor_engine._calls import fetch, gradients, propagation
from monarch.tensor_engine._calls.arguments import Arguments
from monarch.tensor_engine._calls.propagation import Prediction
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.spawning import Engines, spawn_tensor_engine
from monarch.tensor_engine._objects.tensor import Tensor
from monarch.tensor_engine._values.issuing import issue, refuse_fetch
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire.commands import AbandonGate, OpenGate

__all__ = ["hand_over", "spawn_tensor_engine"]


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
    propagation.check_mode(propagate)
    if rref and not callable(propagate) and propagate != "inspect":
        raise NotImplementedError(f'rref on {name} needs propagate=a_function or "inspect"')
    arguments, roster = Arguments(name, pickle), target.roster
    if arguments.handles:
        mesh = arguments.handles[0].storage.site.mesh
    else:
        mesh = DeviceMesh(sender.proc.feature(Engines).on(sender, roster.procs), target.shape)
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
        prediction = propagation.by_propagator(propagate, site, arguments, tensors, {})
        arguments.check(site, ranks, prediction.mutated)
    elif propagate != "inspect":
        arguments.may_be_written()
    if not rref:
        prediction = Prediction(None, prediction.mutated)
    gradients.warn_if_cut(arguments, prediction, "For gradients, use OpaqueModule.")
    outputs, result = prediction.realize(site, arguments)
    gate = gate_id(engine.client.key, next(engine.numbers))
    task = arguments.task(prediction.outputs, prediction.mutated)
    engine.require_running()
    guard = None if rref or not is_answered else fetch.input_guard(site, arguments)
    written, details = prediction.written(arguments), (task, rref, gate, roster.key, roster.rekeyed)
    opener, bounced = ranks._site(site.stream), None
    try:
        try:
            send(arguments.payload, gate)
        except SupervisionError as error:
            bounced = error  # the living ones have it, and wait at the gate
        issue(opener, OpenGate, arguments.handles, outputs, written, *details)
        engine.flush()
    except BaseException:
        # After Ctrl-C, any of the actors may have the call, and would wait at the gate for ever.
        if not engine.exited:
            engine.submit(opener, AbandonGate(gate, roster.key, roster.rekeyed))
        raise
    if bounced is not None:
        raise bounced
    return result if rref else guard

"""Objects that users are handed, reached by public calls alone so that their modules may move."""

import contextlib
import tempfile
import time

import pytest
import torch

import monarch
from monarch import actor, sim
from monarch.job import LocalJob


class Sleeper(actor.Actor):
    @actor.endpoint
    def sleep(self, seconds):
        time.sleep(seconds)


def objects():
    """Each is under a label that says how to get it. Records use the labels, so none may change.

    Some are of public classes, whose attributes only an instance shows.
    """
    return _of_actors() | _of_failures() | _of_tensors() | _of_searches() | _of_estimates()


def _raised(kind, function, *args, **kwargs):
    with pytest.raises(kind) as caught:
        function(*args, **kwargs)
    return caught.value


def _of_actors():
    with sim.Simulation() as simulation:
        procs = actor.proc_mesh(gpus=1)
        sleepers = procs.spawn("sleepers", Sleeper)
        found = {
            "this_host()": actor.this_host(),
            "proc_mesh()": procs,
            "ProcMesh.spawn()": sleepers,
            "ProcMesh.monitor()": procs.monitor().get(),
            "ProcEvent.Crashed()": actor.ProcEvent.Crashed(0, "a reason"),
            "ProcEvent.Stopped()": actor.ProcEvent.Stopped(0, "a reason"),
            "Endpoint.call()": sleepers.sleep.call(0).get(),
            "ActorError": _raised(actor.ActorError, sleepers.sleep.call("no number").get),
            "Endpoint.stream()": sleepers.sleep.stream(60),
            "context()": actor.context(),
            "context().actor_instance": actor.context().actor_instance,
            "MonarchContext.mailbox": actor.MonarchContext.get().mailbox,
            "default_bootstrap_cmd()": actor.default_bootstrap_cmd(),
            "JobTrait.state()": LocalJob().state(cached_path=None),
        }
        simulation.sleep(1)
        status = sleepers.status(stacks=True).get()
        simulation.inject(sim.Crash({"gpus": 0}))
        simulation.sleep(1)
    return found | {
        "MeshStatus.hosts[]": status.hosts[0],
        "MeshStatus.procs[]": status.procs[0],
        "MeshStatus.actors[]": status.actors[0],
        "MeshStatus.actors[].calls[]": status.actors[0].calls[0],
        "MeshStatus.stacks[]": status.stacks[0],
        "MeshStatus.stacks[].frames[]": status.stacks[0].frames[0],
        "Simulation()": simulation,
        "Simulation.fired[]": simulation.fired[0],
        "Simulation.trace": simulation.trace,
        "Simulation.trace.events[]": simulation.trace.events[0],
    }


def _of_failures():
    def lose_a_proc():
        procs = actor.proc_mesh(gpus=1, escalate=True).get()
        sim.current().kill(procs)
        time.sleep(60)

    error = _raised(sim.UnhandledFailure, sim.Simulation().run, lose_a_proc)
    return {"UnhandledFailure.failure": error.failure}


def _fail(tensor):
    raise ValueError("on purpose")


def _of_tensors():
    with sim.Simulation() as simulation:
        procs = actor.proc_mesh(gpus=1)
        mesh = monarch.spawn_tensor_engine(procs)
        activation = mesh.activate()
        with activation:
            tensor = torch.ones(1)
            stream = monarch.Stream("other")
            _, borrow = stream.borrow(tensor)
            borrow.drop()
            failed = monarch.remote(_fail, propagate=lambda tensor: tensor + 1)(tensor)
            found = {
                "spawn_tensor_engine()": mesh,
                "DeviceMesh.activate()": activation,
                "Stream()": stream,
                "Stream.borrow()[1]": borrow,
                "Tensor.slice_mesh()": tensor.slice_mesh(gpus=0),
                "RemoteException": _raised(monarch.RemoteException, monarch.inspect, failed),
            }
            simulation.kill(procs)
            found["DeviceException"] = _raised(monarch.DeviceException, monarch.inspect, tensor)
    return found


def _call_once():
    actor.proc_mesh(gpus=1).spawn("sleepers", Sleeper).sleep.call(1).get()


def _of_searches():
    machine = sim.SimulationMachine()
    machine.teardown()
    return {
        "SimulationMachine()": machine,
        "explore()": sim.explore(_call_once, runs=1, max_faults=0),
        "Counterexample": _raised(sim.Counterexample, sim.explore, _call_once, kinds=[sim.Crash]),
    }


def _of_estimates():
    # A step writes its reports in the working directory.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        simulator = monarch.Simulator(hosts=1, gpus=1)
        try:
            return {"Simulator()": simulator, "Simulator.step()": simulator.step()}
        finally:
            simulator.mesh.exit()

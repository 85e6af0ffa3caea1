"""What the stored fault plan and the stored job hold.

A stored job names this module and `KeepsakeJob`, so neither may be renamed. The files were written
at the release by `plan().save(path)` and `KeepsakeJob(keepsakes()).dump(path)`, after `apply()`.
"""

import monarch
from monarch import actor, job, rdma, sim


def errors():
    """One of each public exception that a plan can save."""
    return [
        actor.SupervisionError("the actor has failed"),
        actor.QueueFullError("the queue is full"),
        job.JobError("the job has ended"),
        sim.Deadlock("nothing can happen"),
        sim.Nondeterminism("the runs differ"),
        rdma.RDMAReadTransferWarning("a read is staged"),
        rdma.RDMAWriteTransferWarning("a write is staged"),
        rdma.RDMATcpFallbackWarning("access is barred"),
        # JSON cannot hold the exception that these wrap, so text stands for it.
        actor.ActorError("bad batch", "A call has failed.", "a traceback"),
        monarch.RemoteException(7, "bad batch", [], [], "worker", 1),
        monarch.DeviceException("no memory", [], "worker", "A worker has crashed."),
    ]


def plan():
    faults = [sim.Raise({"gpus": 0}, at=n, error=error) for n, error in enumerate(errors())]
    return sim.FaultPlan(faults, seed=7)


def keepsakes():
    shape = monarch.Shape.from_sizes({"hosts": 2, "gpus": 4})
    return {
        "functions": [actor.enable_transport, actor.get_or_spawn_controller, actor.this_host],
        "classes": [actor.ChannelTransport, actor.Future, actor.Port, actor.SupervisionError],
        "singletons": [actor.endpoint, actor.concurrent_endpoint, actor.config],
        "transport": actor.ChannelTransport.TcpWithHostname,
        "shape": shape.select("gpus", slice(1, 3)),
        "extent": shape.extent,
        "point": actor.Point(5, shape.extent),
        "event": actor.ProcEvent.Crashed(1, "it was killed"),
        "network": sim.Network(latency=0.5),
        "plan": sim.FaultPlan([sim.Hang({"gpus": 1}, sim.InCall("step", 3), duration=2)], seed=7),
    }


class KeepsakeJob(job.JobTrait):
    """A user's own kind of job, whose attributes refer to Monarch's public names."""

    def __init__(self, keepsakes):
        self.meshes = {"trainers": 2}
        self.keepsakes = keepsakes
        self.allocation = None

    def _create(self, client_script):
        self.allocation = "granted"

    def _state(self):
        return job.JobState({})

    def can_run(self, spec):
        return isinstance(spec, KeepsakeJob)

    def _kill(self):
        self.allocation = None

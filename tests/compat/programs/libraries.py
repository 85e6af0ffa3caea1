"""What libraries such as torchforge and torchstore use, beyond the tutorials."""

import logging
import os

import numpy as np
from cases import case, main, outcome
from monarch._src.actor import actor_mesh
from monarch._src.actor.mock import patch_actor

from monarch import config
from monarch.actor import Actor, context, default_bootstrap_cmd, endpoint, this_host, this_proc
from monarch.rdma import RDMAAction, RDMABuffer
from monarch.spmd import setup_torch_elastic_env


class Probe(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)

    @endpoint
    def kind(self):
        return type(self).__name__

    @endpoint
    def kind_of_child(self):
        return this_proc().spawn("child", Probe).kind.call_one().get()

    @endpoint
    def offer(self, size):
        self.data = np.arange(size, dtype=np.uint8)
        self.buffer = RDMABuffer(memoryview(self.data))
        return self.buffer


class StandIn(Probe):
    pass


command = default_bootstrap_cmd().with_env({"GIVEN": "yes"})
procs = this_host().spawn_procs({"gpus": 2}, bootstrap_command=command)
probes = procs.spawn("probes", Probe)
first = probes.slice(gpus=0)


@case
def names_of_actors():
    def name():
        return context().actor_instance.actor_id.actor_name

    return name(), first.run.call_one(name).get(), actor_mesh._context.get() is not None


@case
def one_proc_and_equal_hosts():
    return this_proc() is this_proc(), this_host() == this_host(), this_host().is_fake_in_process


@case
def private_attributes():
    def received(mesh):
        return mesh._class.__name__, mesh._proc_mesh.sizes

    here = [first._class is Probe, probes._proc_mesh is procs, procs._labels]
    return here, first.run.call_one(received, probes).get()


@case
def the_prefix_of_the_roots_logs():
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.root.addHandler(handler)
    logging.warning("hello")
    logging.root.removeHandler(handler)
    return messages


@case
def patching():
    with patch_actor(Probe, StandIn):
        patched = procs.slice(gpus=1).spawn("patched", Probe)
        new = this_host().spawn_procs().spawn("new", Probe)
        kinds = [patched.kind, patched.kind_of_child, new.kind_of_child]
        return [it.call_one().get() for it in kinds]


@case
def environment():
    setup_torch_elastic_env(proc_mesh=procs, master_addr="127.0.0.1", master_port=29500)
    names = ["GIVEN", "RANK", "LOCAL_RANK", "WORLD_SIZE", "GROUP_RANK", "MASTER_PORT"]
    return list(probes.run.call(lambda: [os.environ[name] for name in names]).get().values())


@case
def settings():
    with config.configured(cleanup_timeout="5s") as inside:
        return inside["cleanup_timeout"], config.get_global_config()["message_delivery_timeout"]


@case
def an_unknown_setting():
    config.configure(nonesuch=1)
    return "stored"


def read(buffer, size):
    data = np.zeros(size, dtype=np.uint8)
    buffer.read_into(memoryview(data)).get()
    return data.tolist()


@case
def rdma():
    def use(buffer):
        before = read(buffer, 4)
        RDMAAction().write_remote(buffer, memoryview(np.full(2, 9, np.uint8))).submit().get()
        too_much = memoryview(np.zeros(5, np.uint8))
        return buffer.size(), before, read(buffer, 4), outcome(buffer.write_from, too_much)

    return probes.slice(gpus=1).run.call_one(use, first.offer.call_one(4).get()).get()


@case
def rdma_into_a_short_destination():
    buffer = first.offer.call_one(4).get()
    return probes.slice(gpus=1).run.call_one(outcome, read, buffer, 2).get()


@case
def an_empty_rdma_buffer():
    return first.run.call_one(outcome, lambda: RDMABuffer(memoryview(bytearray())).size()).get()


main()

"""Supervision, stopping and cleanup."""

import asyncio
import os
import queue

from cases import case, main, outcome

import monarch.actor
from monarch.actor import Actor, Channel, context, endpoint, this_host, this_proc

failures = queue.Queue()
monarch.actor.unhandled_fault_hook = failures.put


class Worker(Actor):
    def __init__(self, port=None):
        self.port = port

    @endpoint
    def run(self, function, *args):
        return function(*args)

    def __cleanup__(self, error):
        if self.port:
            self.port.send(error is not None)


class Owner(Actor):
    def __init__(self, port):
        self.port = port

    @endpoint
    async def break_a_child(self):
        self.child = this_proc().spawn("child", Worker)
        self.child.run.broadcast(int, "no number")
        await asyncio.sleep(0)

    def __supervise__(self, failure):
        self.port.send(["child" in failure.mesh_name, "no number" in failure.report()])
        return True


def new_proc():
    return this_host().spawn_procs({"gpus": 1})


def next_failure(name):
    while name not in (failure := failures.get(timeout=60)).mesh_name:
        pass
    return failure


@case
def stopping():
    port, receiver = Channel.open()
    procs = new_proc()
    worker = procs.spawn("stopped", Worker, port)
    worker.run.call_one(abs, 1).get()
    worker.stop().get()
    cleaned_up_after_error = receiver.recv().get(timeout=60)
    procs.stop().get()
    return cleaned_up_after_error, outcome(procs.spawn, "late", Worker)


@case
def a_broadcast_that_raises_fails_the_actor():
    port, receiver = Channel.open()
    worker = new_proc().spawn("broken", Worker, port)
    worker.run.broadcast(int, "no number")
    report = next_failure("broken").report()
    return [
        ["no number" in report, "and all its descendants have failed" in report],
        receiver.recv().get(timeout=60),
        outcome(lambda: worker.run.call_one(abs, 1).get()),
    ]


@case
def an_owner_supervises():
    port, receiver = Channel.open()
    new_proc().spawn("owner", Owner, port).break_a_child.call_one().get()
    return receiver.recv().get(timeout=60)


@case
def aborting():
    worker = new_proc().spawn("aborted", Worker)
    worker.run.broadcast(lambda: context().actor_instance.abort("enough"))
    return "enough" in next_failure("aborted").report()


@case
def the_mesh_of_a_failure():
    worker = new_proc().spawn("named", Worker)
    worker.run.broadcast(int, "no number")
    return next_failure("named").mesh is worker


@case
def a_process_dies():
    worker = new_proc().spawn("dead", Worker)
    return [outcome(worker.run.call_one(lambda: os._exit(3)).get)]


main()

"""`call` on more and more procs."""

import functools
from collections import Counter
from unittest import mock

import measure
from simulator import Echo

import monarch
from monarch.actor import proc_mesh, this_host
from monarch.runtime.transport.mailbox import Mailbox
from monarch.sim import Simulation

HOSTS = 2048


def _call_s(count: int) -> float:
    procs = this_host().spawn_procs({"gpus": count})
    echo = procs.spawn("echo", Echo).echo
    measure.expect(echo.call(1).get().values(), [1] * count)
    seconds = measure.median_s(lambda: echo.call(1).get())
    procs.stop().get()
    return seconds


def call_4() -> float:
    return _call_s(4)


def call_16() -> float:
    return _call_s(16)


def call_64() -> float:
    return _call_s(64)


@functools.cache
def _wide_call() -> tuple[float, int]:
    """Virtual seconds, and the most messages that one process sent or received."""
    messages: Counter[tuple[str, str]] = Counter()
    send = Mailbox.send

    def counting(mailbox: Mailbox, peer: str, *rest: object) -> bool:
        messages.update([("from", mailbox.id), ("to", peer)])
        return send(mailbox, peer, *rest)

    with Simulation() as sim:
        echo = proc_mesh(hosts=HOSTS, gpus=1).spawn("echo", Echo).echo
        echo.call(1).get()
        sim.sleep(1)
        with mock.patch.object(Mailbox, "send", counting):
            start_s = sim.now
            measure.expect(echo.call(1).get().values(), [1] * HOSTS)
            seconds = sim.now - start_s
            sim.sleep(10)
    return seconds, max(messages.values())


def call_2048_hosts() -> float:
    return _wide_call()[0]


def busiest_of_2048() -> float:
    return _wide_call()[1]


if __name__ == "__main__":
    measure.main(monarch, [call_4, call_16, call_64, call_2048_hosts, busiest_of_2048])

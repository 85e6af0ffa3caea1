"""A leader that cannot reach the lock assumes that its lease was renewed. Meanwhile the lease runs
out and goes to another node.

With --fixed a leader that gets no answer steps down.
"""

import itertools
import sys
import time
from typing import NamedTuple

from monarch.actor import Actor, SupervisionError, current_rank, endpoint, proc_mesh, this_proc

FIRST_LEADER = 0
LEASE_S = 0.5
RENEW_EVERY_S = 0.15
SERVE_S = 2.5


class Reign(NamedTuple):
    """A stretch of time in which a node took itself for the leader."""

    node: int
    start: float
    end: float


class Lock(Actor):
    def __init__(self) -> None:
        self.holder = FIRST_LEADER
        self.expires = time.time() + LEASE_S

    @endpoint
    def acquire(self, node: int) -> bool:
        if node == self.holder or time.time() > self.expires:
            self.holder, self.expires = node, time.time() + LEASE_S
        return node == self.holder


class Node(Actor):
    def __init__(self, fixed: bool) -> None:
        self.fixed = fixed
        self.node = current_rank().rank

    @endpoint
    def serve(self, lock: Lock) -> list[Reign]:
        reigns, leading, until = [], self.node == FIRST_LEADER, time.time() + SERVE_S
        while (asked := time.time()) < until:
            try:
                leading = lock.acquire.call_one(self.node).get(timeout=RENEW_EVERY_S)
            except TimeoutError:
                if self.fixed:
                    leading = False
            if leading:
                # The lock counts the lease from a later moment, so this errs on the safe side.
                reigns.append(Reign(self.node, time.time(), asked + LEASE_S))
            time.sleep(RENEW_EVERY_S)
        return reigns


def main(fixed: bool) -> None:
    nodes = proc_mesh(hosts=2, gpus=1).spawn("nodes", Node, fixed)
    nodes.initialized.exception()  # the first lease should not run out while they start
    lock = this_proc().spawn("lock", Lock)
    reigns: list[Reign] = []
    for reply in nodes.serve.stream(lock):
        try:
            reigns += reply.get()
        except SupervisionError:
            print("a node died")
    for a, b in itertools.combinations(reigns, 2):
        overlap_s = min(a.end, b.end) - max(a.start, b.start)
        assert a.node == b.node or overlap_s <= 0, f"two leaders at once, for {overlap_s:.2f} s"
    print("ok")


if __name__ == "__main__":
    main(fixed="--fixed" in sys.argv)

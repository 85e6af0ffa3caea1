"""A short job with a crash in it: simulated for us, and on real processes for torchmonarch."""

import os
import time

import measure

import monarch
import monarch.actor
from monarch.actor import Actor, current_rank, endpoint, this_host

CALLS = 20


class Echo(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        if value == CALLS and current_rank().rank == 3:
            os._exit(1)
        return value


def crash_on_last_call() -> None:
    monarch.actor.unhandled_fault_hook = lambda failure: None
    procs = this_host().spawn_procs(per_host={"gpus": 8})
    echo = procs.spawn("echo", Echo).echo
    for value in range(1, CALLS):
        measure.expect(list(echo.call(value).get().values()), [value] * 8)
    measure.expect(type(echo.call(CALLS).exception()).__name__, "SupervisionError")
    procs.stop().get()


def sim_whole_run() -> float:
    start = time.perf_counter()
    crash_on_last_call()
    return time.perf_counter() - start


if __name__ == "__main__":
    measure.main(monarch, [sim_whole_run])

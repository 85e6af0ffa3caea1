"""The simulator's workloads. Tracing is always on."""

import functools
import gc
import os
import resource
import statistics

import measure

import monarch
import monarch.actor
from monarch.actor import Actor, current_rank, endpoint, proc_mesh, this_host
from monarch.sim import Simulation

BATCH = 1_000
CALLS = 20


class Echo(Actor):
    @endpoint
    def echo(self, value: int) -> int:
        if value == CALLS and current_rank().rank == 3:
            os._exit(1)
        return value


def _round_trips(carrier: str) -> float:
    with Simulation(carrier=carrier):
        echo = proc_mesh(gpus=1).spawn("echo", Echo).echo

        def batch() -> None:
            for _ in range(BATCH):
                echo.call_one(1).get()

        return BATCH / measure.median_s(batch)


def sim_greenlets() -> float:
    return _round_trips("greenlet")


def sim_threads() -> float:
    return _round_trips("thread")


def _crash_on_last_call() -> None:
    monarch.actor.unhandled_fault_hook = lambda failure: None
    procs = this_host().spawn_procs(per_host={"gpus": 8})
    echo = procs.spawn("echo", Echo).echo
    for value in range(1, CALLS):
        measure.expect(echo.call(value).get().values(), [value] * 8)
    measure.expect(type(echo.call(CALLS).exception()).__name__, "SupervisionError")
    procs.stop().get()


def sim_whole_run() -> float:
    return measure.median_s(lambda: Simulation().run(_crash_on_last_call))


def _spawn_and_call_s(procs: int) -> float:
    gc.collect()
    start = measure.now_s()
    with Simulation():
        replies = proc_mesh(hosts=procs // 8, gpus=8).spawn("echo", Echo).echo.call(1).get()
        measure.expect(replies.values(), [1] * procs)
        return measure.now_s() - start


@functools.cache
def _scaling() -> tuple[float, float, float]:
    """Seconds at 1,024 procs and at 16,384, and the peak of resident bytes."""
    small_s = statistics.median(_spawn_and_call_s(1024) for _ in range(3))
    large_s = _spawn_and_call_s(16384)
    return small_s, large_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def sim_16384() -> float:
    return _scaling()[1]


def sim_16384_growth() -> float:
    return _scaling()[1] / _scaling()[0]


def sim_16384_memory() -> float:
    return _scaling()[2]


def sim_idle_day() -> float:
    with Simulation() as sim:
        proc_mesh(hosts=2, gpus=4).spawn("echo", Echo).echo.call(1).get()
        sim.sleep(1)  # for the last acknowledgements
        before = sim._world.scheduler.events_run
        sim.sleep(24 * 3600)
        return sim._world.scheduler.events_run - before


if __name__ == "__main__":
    rates = [sim_greenlets, sim_threads, sim_whole_run]
    measure.main(monarch, [*rates, sim_idle_day, sim_16384, sim_16384_growth, sim_16384_memory])

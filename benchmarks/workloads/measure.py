"""Sizes, timing and the command line shared by the workload files.

This runs in every contender's environment, and loads numpy or torch only to build a payload.
"""

import argparse
import contextlib
import faulthandler
import functools
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

IN_FLIGHT = 1_000
ONE_WAY_BATCH = 3_000
PAYLOAD_BYTES = 64 * 2**20
PAGE_BYTES = 4096

WARM_UP_S = 0.2
MEASURE_S = 0.6
PAYLOAD_WARM_UP_S = 2.0  # until the pages in use have all been touched before
SAMPLES_MIN = 3
IDLE_S = 0.5
BUSY_S = 2.0
STATE_DICT_TENSORS = 256
PACED_CALLS_PER_S = 200

# Prints how many products it has made, each time that it gets SIGUSR1.
_BUSY_CODE = """
import signal, torch
torch.set_num_threads(1)
x, count = torch.rand(256, 256), 0
signal.signal(signal.SIGUSR1, lambda *_: print(count, flush=True))
print(flush=True)
while True:
    x @ x
    count += 1
"""


# Bound now, so that it tells the real time even inside a simulation.
now_s = functools.partial(time.perf_counter)


def median_s(operation: Callable[[], object], warm_up_s: float = WARM_UP_S) -> float:
    """The median time of `operation`, after a warm-up."""
    _repeat(operation, warm_up_s, 1)
    return statistics.median(_repeat(operation, MEASURE_S, SAMPLES_MIN))


def mean_s(operation: Callable[[], object]) -> float:
    """For a busy machine, where the median would hide the waits for a core."""
    _repeat(operation, WARM_UP_S, 1)
    return statistics.mean(_repeat(operation, BUSY_S, SAMPLES_MIN))


def p99_s(operation: Callable[[], object]) -> float:
    _repeat(operation, WARM_UP_S, 1)
    return statistics.quantiles(_repeat(operation, MEASURE_S, 500), n=100)[-1]


def _repeat(operation: Callable[[], object], duration_s: float, count_min: int) -> list[float]:
    # Bounded by time, so a slow contender does not lengthen the run.
    samples: list[float] = []
    deadline = now_s() + duration_s
    while (start := now_s()) < deadline or len(samples) < count_min:
        operation()
        samples.append(now_s() - start)
    return samples


def expect(got: object, wanted: object) -> None:
    """A fast wrong answer must not become a figure."""
    if got != wanted:
        raise AssertionError(f"expected {wanted!r:.200}, got {got!r:.200}")


def idle_resident_bytes(pid: int) -> float:
    time.sleep(IDLE_S)
    match = re.search(r"VmRSS:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match, f"process {pid} has ended"
    return int(match[1]) * 1024


def proportional_bytes(pids: Iterable[int]) -> float:
    """Of those processes together, each shared page counted by their share of it."""
    time.sleep(IDLE_S)
    texts = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids]
    return 1024 * sum(int(re.findall(r"^Pss:\s+(\d+)", text, re.M)[0]) for text in texts)


@contextlib.contextmanager
def cores_busy() -> Iterator[Callable[[], int]]:
    """Keeps every core multiplying matrices in torch. Gives a way to count the products so far."""
    command = [sys.executable, "-c", _BUSY_CODE]
    with contextlib.ExitStack() as stack:
        workers: list[Any] = []
        for _ in os.sched_getaffinity(0):
            workers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(workers[-1].kill)
        for worker in workers:
            worker.stdout.readline()

        def count() -> int:
            for worker in workers:
                worker.send_signal(signal.SIGUSR1)
            return sum(int(worker.stdout.readline()) for worker in workers)

        yield count


def work_kept(call: Callable[[], object]) -> float:
    """The share of the busy cores' work that they still do beside a steady stream of calls."""

    def products_per_s(step: Callable[[], object]) -> float:
        before, start = count(), now_s()
        for number in range(PACED_CALLS_PER_S // 4):
            step()
            time.sleep(max(0.0, start + (number + 1) / PACED_CALLS_PER_S - now_s()))
        return (count() - before) / (now_s() - start)

    with cores_busy() as count:
        return statistics.median(products_per_s(call) / products_per_s(int) for _ in range(9))


def state_dict() -> dict[str, Any]:
    import torch

    size = PAYLOAD_BYTES // STATE_DICT_TENSORS // 4
    return {f"layers.{n}.weight": torch.ones(size // 256, 256) for n in range(STATE_DICT_TENSORS)}


def touch_pages(state: dict[str, Any]) -> int:
    """Reads one element of each page, so that mapping memory lazily does not count as moving it."""
    import torch

    rows = PAGE_BYTES // (256 * 4)
    return int(torch.cat([it[::rows, 0] for it in state.values()]).sum())


def bytes_payload() -> bytes:
    return b"\1" * PAYLOAD_BYTES


def array_payload() -> Any:
    import numpy

    return numpy.ones(PAYLOAD_BYTES // 4, dtype=numpy.float32)


def tensor_payload() -> Any:
    import torch

    return torch.ones(PAYLOAD_BYTES // 4, dtype=torch.float32)


def bytes_per_s(
    payload: Any, sum_every: Callable[[Any, int], int], warm_up_s: float = PAYLOAD_WARM_UP_S
) -> float:
    """The rate at which `sum_every(payload, stride)` gets a payload to an actor.

    The actor reads one element of each page, so mapping memory lazily does not count as moving it.
    """
    pages = PAYLOAD_BYTES // PAGE_BYTES
    stride = len(payload) // pages
    sum_every(payload, stride)  # the actor may import a library, which is no part of the warm-up
    return PAYLOAD_BYTES / median_s(lambda: expect(sum_every(payload, stride), pages), warm_up_s)


def main(framework: ModuleType, workloads: Iterable[Callable[[], float]]) -> None:
    """Runs the workloads named on the command line; `contenders.py` is the caller."""
    by_name = {workload.__name__: workload for workload in workloads}
    parser = argparse.ArgumentParser()
    parser.add_argument("workloads", nargs="+", choices=by_name)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--home", type=Path, required=True)
    parser.add_argument("--timeout-s", type=float, required=True)
    args = parser.parse_args()

    origin = Path(framework.__file__ or "").resolve()
    if not origin.is_relative_to(args.home.resolve()):
        sys.exit(f"{framework.__name__} came from {origin}, not from {args.home}")

    for name in args.workloads:
        # A hang ends with every thread's stack. Left armed, so that it covers the exit too.
        faulthandler.dump_traceback_later(args.timeout_s, exit=True)
        value = by_name[name]()
        with args.results.open("a") as results:
            print(json.dumps([name, value]), file=results)

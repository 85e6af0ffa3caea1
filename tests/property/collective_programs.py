"""One rank of a program of collectives, in which another rank is late or dies.

The same function runs on real gloo and in the simulator. It imports no Monarch.
"""

import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

KINDS = (
    *("broadcast", "scatter", "gather", "reduce"),
    *("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"),
)
LATE, DIES_BEFORE, DIES_INSIDE = MISHAPS = ("is late for", "dies before", "dies inside")


class Program(NamedTuple):
    size: int
    collectives: list[tuple[str, int]]  # each a kind and a root
    odd_rank: int
    mishap: str
    at: int  # which collective


def start(kind, root, rank, size):
    """Returns the work, and the tensors that hold this rank's result."""
    one, many = torch.tensor([rank + 1.0]), torch.arange(size) + 10.0 * rank
    rows, out = list(many.clone().split(1)), torch.zeros(size)
    own_rows = rows if rank == root else None
    match kind:
        case "broadcast":
            return dist.broadcast(one, root, async_op=True), [one]
        case "scatter":
            return dist.scatter(one, own_rows, root, async_op=True), [one]
        case "gather":
            return dist.gather(one, own_rows, root, async_op=True), own_rows or []
        case "reduce":
            return dist.reduce(one, root, async_op=True), [one] * (rank == root)
        case "all_reduce":
            return dist.all_reduce(one, async_op=True), [one]
        case "all_gather":
            return dist.all_gather(rows, one, async_op=True), rows
        case "reduce_scatter":
            return dist.reduce_scatter(one, rows, async_op=True), [one]
        case "all_to_all":
            return dist.all_to_all_single(out, many, async_op=True), [out]
    return dist.barrier(async_op=True), []


def entries(folder):
    return [json.loads(line) for line in Path(folder, "log").read_text().splitlines()]


def run_rank(program, rank, folder, init_method):
    def log(*entry):
        with open(Path(folder, "log"), "a") as file:
            file.write(json.dumps(entry) + "\n")

    def all_are_waiting(number):
        return sum(entry[1:] == ["calls", number] for entry in entries(folder)) == program.size

    size, timeout = program.size, timedelta(seconds=120)
    dist.init_process_group("gloo", init_method, timeout, world_size=size, rank=rank)
    for number, (kind, root) in enumerate(program.collectives):
        log(rank, "calls", number)
        mishap = program.mishap if (rank, number) == (program.odd_rank, program.at) else None
        if mishap:
            while not all_are_waiting(number):
                time.sleep(0.01)
            time.sleep(0.2)
            log(rank, "mishap")
        if mishap == DIES_BEFORE:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            work, results = start(kind, root, rank, size)
            if mishap == DIES_INSIDE:
                time.sleep(1e-4 * program.odd_rank)
                os.kill(os.getpid(), signal.SIGKILL)
            work.wait()
        except RuntimeError:
            os._exit(1)
        log(rank, "gets", [tensor.tolist() for tensor in results])
    if program.mishap == LATE:
        dist.barrier()
    os._exit(0)


def outcome(program, folder):
    """What each rank got in all. With a late rank, also how much each had got before it came."""
    log = entries(folder)
    got = [[it[2] for it in log if it[:2] == [rank, "gets"]] for rank in range(program.size)]
    if program.mishap != LATE:
        return got, None
    before = log[: log.index([program.odd_rank, "mishap"])]
    return got, [sum(it[:2] == [rank, "gets"] for it in before) for rank in range(program.size)]

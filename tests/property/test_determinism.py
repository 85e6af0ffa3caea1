"""One seed gives one run: twice here, and in another interpreter with another hash seed.

MONARCH_TEST_SEEDS sets how many seeds are tried.
"""

import asyncio
import json
import os
import random
import subprocess
import sys
import time
import uuid
from pathlib import Path

from monarch.actor import Actor, SupervisionError, current_rank, endpoint, proc_mesh
from monarch.faults.kinds import KINDS
from monarch.sim import HostLoss, Raise, RandomFailures, Simulation

SEEDS = range(int(os.environ.get("MONARCH_TEST_SEEDS", "25")))


class Peer(Actor):
    @endpoint
    def work(self, ballast):
        time.sleep(random.random() + uuid.uuid4().int % 100 / 1000)
        return current_rank().rank

    @endpoint
    async def gossip(self, peers):
        calls = [asyncio.ensure_future(peers.work.choose({"a", "b", "c"})) for _ in range(3)]
        done, _ = await asyncio.wait(calls)
        for call in done:  # a set
            if call.exception() is None:
                await asyncio.sleep(call.result() / 100)
                await asyncio.to_thread(time.sleep, random.random())


def program():
    peers = proc_mesh(hosts=3, gpus=3).spawn("peers", Peer)
    for _ in range(2):
        futures = [peers.gossip.call(peers), peers.work.call(bytes(100_000))]
        if any(isinstance(future.exception(), SupervisionError) for future in futures):
            try:
                peers = peers.replace_failed().get()
            except RuntimeError:
                return


def run(seed, carrier="thread"):
    faults = [RandomFailures(mtbf=5, kinds=[k for k in KINDS if k not in (HostLoss, Raise)])]
    sim = Simulation(seed, faults=faults, carrier=carrier)
    sim.run(program)
    return sim


def test_each_seed_gives_one_run():
    code = (
        "from test_determinism import *; print(json.dumps([run(s).trace.digest() for s in SEEDS]))"
    )
    other_hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    with subprocess.Popen(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parent,
        env={**os.environ, "PYTHONHASHSEED": other_hash_seed},
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as elsewhere:
        digests, faults = [], 0
        for seed in SEEDS:
            sim = run(seed)
            digests.append(sim.trace.digest())
            faults += len(sim.fired)
        assert [run(seed, "greenlet").trace.digest() for seed in SEEDS] == digests
        assert json.load(elsewhere.stdout) == digests
    assert len(set(digests)) == len(SEEDS)
    assert faults > len(SEEDS) / 2

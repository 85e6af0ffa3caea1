"""torchforge and torchstore, unchanged, doing what they can on a CPU."""

import asyncio
import json
import os
import sys

import torch
import torchstore
from forge.controller import ForgeActor, shutdown
from forge.observability.metric_actors import get_or_create_metric_logger
from forge.observability.metrics import Reduce, record_metric

from monarch.actor import Actor, current_rank, endpoint, this_host


class Counter(ForgeActor):
    def __init__(self, start):
        super().__init__()
        self.count = start

    @endpoint
    async def add(self, amount):
        record_metric("added", amount, Reduce.SUM)
        self.count += amount
        return self.count

    @endpoint
    async def pid(self):
        return os.getpid()


class Trainer(Actor):
    def __init__(self):
        os.environ["LOCAL_RANK"] = str(current_rank().rank)

    @endpoint
    async def publish(self):
        await torchstore.put("large", torch.arange(2**20))
        await torchstore.put_state_dict({"layer": {"weight": torch.full((2, 2), 3.0)}}, "v1")


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


async def forge():
    metrics = await get_or_create_metric_logger()
    await metrics.init_backends.call_one({"console": {"logging_mode": "global_reduce"}})
    actor = await Counter.options(procs=1).as_actor(10)
    service = await Counter.options(num_replicas=2).as_service(100)
    outcome = {
        "actor": (await actor.add.call(1)).values(),
        "fanout": await service.add.fanout(1),
        "route": [await service.add.route(1) for _ in range(2)],
    }
    await metrics.flush.call_one(0)
    pids = [*(await actor.pid.call()).values(), *await service.pid.fanout()]
    before = sum(map(is_running, pids))
    await shutdown()
    return outcome | {"procs": [before, sum(map(is_running, pids))]}


async def store():
    os.environ["LOCAL_RANK"] = "0"
    await torchstore.initialize()
    await this_host().spawn_procs({"gpus": 1}).spawn("trainer", Trainer).publish.call()
    outcome = {
        "large": torch.equal(await torchstore.get("large"), torch.arange(2**20)),
        "weight": (await torchstore.get_state_dict("v1"))["layer"]["weight"].tolist(),
    }
    await torchstore.shutdown()
    return outcome


async def main():
    return {"torchforge": await forge(), "torchstore": await store()}


outcomes = asyncio.run(main())
with open(sys.argv[1], "w") as file:
    json.dump(outcomes, file)

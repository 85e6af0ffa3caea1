import pytest

from monarch.actor import SupervisionError, attach_to_workers
from monarch.sim import Simulation
from workers.support import Runner


def test_a_caller_that_procs_cannot_dial_is_told_through_the_agents():
    with Simulation(max_time=3600) as sim:
        hosts = attach_to_workers(workers=["tcp://node0.invalid:1"])
        sim._world.fabric.unlisten(sim._world.controller)  # as a firewall on its port would
        # So many that the call goes by relay, and the caller dials none of them.
        runners = hosts.spawn_procs({"gpus": 16}, escalate=False).spawn("runners", Runner)
        with pytest.raises(SupervisionError, match=r"could not reach us.*message_delivery_timeout"):
            runners.read.call().get(600)

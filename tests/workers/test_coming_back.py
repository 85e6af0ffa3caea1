"""With `find_worker`, a lost host's worker is attached again, and no spare is needed."""

import os
import signal
import sys
import time

import pytest

from monarch.actor import SupervisionError, attach_to_workers, local_host_mesh
from monarch.sim import Simulation
from workers.support import PATIENCE_S, Runner, on_each, read


class Scheduler:
    """It gives a rank whose worker it has ended another, at another address."""

    def __init__(self, start, size=2):
        self._start = start
        self.workers = [start() for _ in range(size)]
        self.asked = []
        self.hosts = attach_to_workers(
            workers=[worker.address for worker in self.workers], find_worker=self.find_worker
        )
        self.hosts.initialized.get(PATIENCE_S)

    def find_worker(self, rank):
        self.asked.append(rank)
        self.workers[rank] = self.workers[rank] or self._start()
        return self.workers[rank].address

    def end(self, rank, sim):
        worker, self.workers[rank] = self.workers[rank], None
        if sim:
            sim.kill(self.hosts.slice(hosts=rank))
        else:
            worker.close()


class SimulatedWorker:
    def __init__(self):
        time.sleep(5)
        self.address = f"tcp://node:{int(time.monotonic()) % 60000 + 1}"


def lose(runners, rank):
    with pytest.raises(SupervisionError):
        runners.slice(hosts=rank).run.call(time.sleep, PATIENCE_S).get()


def spawn(hosts):
    runners = hosts.spawn_procs({"gpus": 2}, escalate=False).spawn("runners", Runner)
    runners.add.call("before").get(PATIENCE_S)
    return runners


def test_a_lost_host_comes_back_with_its_workspace(
    isolated_backend, start_worker, tmp_path, monkeypatch
):
    sim = isolated_backend.sim
    homes = (str(tmp_path / f"home{number}") for number in range(9))
    scheduler = Scheduler(
        SimulatedWorker if sim else lambda: start_worker(env={"HOME": next(homes)})
    )
    hosts = scheduler.hosts
    (code := tmp_path / "code").mkdir()
    (code / "came_back.py").write_text("HERE = __file__")
    monkeypatch.setattr(sys, "path", list(sys.path))
    hosts.sync_workspace(code).get(PATIENCE_S)
    runners = spawn(hosts)
    scheduler.end(1, sim)
    lose(runners, 1)
    runners = runners.replace_failed().get(PATIENCE_S)
    assert runners.read.call().get().values() == [["before"], ["before"], [], []]
    assert scheduler.asked == [1]
    if not sim:
        found = runners.slice(hosts=1, gpus=0).run.call_one(read, "came_back", "HERE").get()
        assert found.startswith(str(tmp_path / "home2"))
    assert on_each(hosts, int, "7") == [7, 7]  # the host mesh is whole again too
    hosts.shutdown().get(PATIENCE_S)
    if not sim:
        assert [worker.process.wait(PATIENCE_S) for worker in scheduler.workers] == [0, 0]


@pytest.fixture
def sim():
    with Simulation(max_time=3600) as sim:
        yield sim


def test_meshes_share_a_search_and_a_host_comes_back_many_times(sim):
    scheduler = Scheduler(SimulatedWorker)
    procs = scheduler.hosts.spawn_procs(escalate=False)
    runners = spawn(scheduler.hosts)
    for times in (1, 2, 3):
        scheduler.end(0, sim)
        lose(runners, 0)
        futures = procs.replace_failed(), runners.replace_failed()
        procs, runners = (future.get() for future in futures)
        assert scheduler.asked == [0] * times
        assert procs.spawn("more", Runner).add.call(1).get().values() == [1, 1]
        assert runners.add.call(1).get().values() == [1] * 4


def test_a_host_that_is_lost_during_the_wait_is_found_too(sim):
    scheduler = Scheduler(SimulatedWorker)
    runners = spawn(scheduler.hosts)
    scheduler.end(0, sim)
    lose(runners, 0)
    replaced = runners.replace_failed()
    time.sleep(1)
    scheduler.end(1, sim)
    lose(runners, 1)
    assert replaced.get().read.call().get().values() == [[]] * 4


def test_a_spare_is_taken_in_place_of_a_wait(sim):
    scheduler = Scheduler(SimulatedWorker)
    runners = spawn(scheduler.hosts)
    scheduler.end(1, sim)
    lose(runners, 1)
    runners = runners.replace_failed(local_host_mesh(1)).get()
    assert (runners.add.call(1).get().values(), scheduler.asked) == ([1] * 4, [])


@pytest.mark.parametrize("is_leaving", [False, True])
def test_a_dead_proc_stays_on_its_host_unless_that_is_leaving(sim, is_leaving):
    scheduler = Scheduler(SimulatedWorker)
    runners = spawn(scheduler.hosts)
    victim = runners.slice(hosts=1, gpus=0)
    with pytest.raises(SupervisionError):
        victim.run.call_one(lambda: os.kill(os.getpid(), signal.SIGKILL)).get()
    if is_leaving:
        scheduler.workers[1] = None
    replaced = runners.replace_failed()
    if is_leaving:
        time.sleep(20)  # its next worker is known by now, and the old one has not ended yet
        sim.kill(scheduler.hosts.slice(hosts=1))
    kept = [] if is_leaving else ["before"]
    assert replaced.get().read.call().get().values() == [["before"], ["before"], [], kept]


def test_a_search_that_fails_can_be_tried_again(sim):
    answers = [LookupError("the pool has closed"), 7, "tcp://node:2"]

    def find_worker(rank):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    hosts = attach_to_workers(workers=["tcp://node:1"], find_worker=find_worker)
    runners = spawn(hosts)
    sim.kill(hosts)
    lose(runners, 0)
    with pytest.raises(LookupError, match="the pool has closed"):
        runners.replace_failed().get()
    with pytest.raises(TypeError, match="a worker is an address"):
        runners.replace_failed().get()
    assert runners.replace_failed().get().add.call(1).get().values() == [1, 1]
    with pytest.raises(TypeError, match="find_worker must be a function"):
        attach_to_workers(workers=["tcp://node:1"], find_worker="tcp://node:2")

"""Every fault and trigger, and the verbs that cause them by hand."""

import asyncio
import dataclasses
import time

import pytest
import torch
from sim_support import AsyncWorker, Worker, values, workers

import monarch.sim
from monarch.actor import (
    ActorError,
    Channel,
    SupervisionError,
    local_host_mesh,
    this_host,
    this_proc,
)
from monarch.sim import (
    AtMessage,
    Crash,
    Deadlock,
    Disconnect,
    FaultPlan,
    Hang,
    HostLoss,
    InCall,
    Partition,
    Raise,
    RandomFailures,
    Simulation,
    Slow,
)

pytestmark = pytest.mark.filterwarnings("error:.*never fired")


def about(seconds):
    return pytest.approx(seconds, abs=0.1)


def alive(mesh):
    def answers(one):
        try:
            return bool(one.nap.call_one(0).get())
        except SupervisionError:
            return False

    flat = mesh.flatten("rank")
    return [int(answers(flat.slice(rank=rank))) for rank in range(flat.size())]


@pytest.mark.parametrize(
    "fault",
    [
        Crash({"gpus": 1}, InCall("step", 3, after=2), mesh="trainers"),
        HostLoss({"hosts": 0}, AtMessage(4), duration=5),
        Hang({}, "2m"),
        Partition({"hosts": 1}, 0, 3, one_way=True),
        Disconnect({"gpus": 0}, mesh=0),
        Slow({"gpus": 0}, 1, 2.5),
        Raise({"gpus": 0}, 1, error=KeyError("lost")),
        RandomFailures(60, kinds=(Hang, Crash)),
    ],
    ids=lambda fault: type(fault).__name__,
)
def test_a_fault_is_a_frozen_value_whose_repr_can_be_pasted(fault):
    assert {eval(repr(fault), dict(vars(monarch.sim)))} == {fault}
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(fault, dataclasses.fields(fault)[0].name, None)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: Crash(1), "on"),
        (lambda: Crash({"gpus": -1}), "on"),
        (lambda: Crash({}, at=-1), "at"),
        (lambda: Crash({}, at=float("nan")), "at"),
        (lambda: Crash({}, mesh=1.5), "mesh"),
        (lambda: Hang({}, duration="soon"), "duration"),
        (lambda: Slow({}, 1), "factor"),
        (lambda: Raise({}, error="boom"), "error"),
        (lambda: InCall("step", 0), "n"),
        (lambda: AtMessage(0), "n"),
        (lambda: RandomFailures(0), "mtbf"),
        (lambda: RandomFailures(1, kinds=Crash), "kinds"),
    ],
)
def test_a_bad_field_is_named(make, field):
    with pytest.raises(ValueError, match=f": {field} must"):
        make()


@pytest.mark.parametrize(
    ("on", "survivors"),
    [
        ({"hosts": 1, "gpus": 0}, [1, 1, 0, 1]),
        ({"gpus": 1}, [1, 0, 1, 0]),
        ({"hosts": 0}, [0, 0, 1, 1]),
        ({}, [0, 0, 0, 0]),
    ],
)
def test_a_crash_is_noticed_at_once_and_omitted_dimensions_mean_all(on, survivors):
    with Simulation(faults=[Crash(on, at=5)]) as sim:
        mesh = workers(hosts=2, gpus=2)
        with pytest.raises(SupervisionError, match="SIGKILL"):
            values(mesh.nap, 100)
        assert sim.now == about(5)
        assert alive(mesh) == survivors
    assert sim.fired == [(5, Crash(on, at=5))]


@pytest.mark.parametrize(("mesh", "struck"), [(None, 1), ("old", 0), (0, 0), (1, 1)])
def test_a_fault_picks_the_newest_running_mesh_that_fits_unless_told(mesh, struck):
    with Simulation(faults=[Crash({"gpus": 1}, at=5, mesh=mesh)]) as sim:
        hosts, sizes = local_host_mesh(), {"old": 2, "new": 2, "small": 1, "stopped": 2}
        procs = [hosts.spawn_procs({"gpus": n}, name=k, escalate=False) for k, n in sizes.items()]
        meshes = [each.spawn("workers", Worker) for each in procs]
        procs[3].stop().get()
        sim.sleep(10)
        assert [index for index in range(3) if 0 in alive(meshes[index])] == [struck]


def test_a_lost_host_is_noticed_only_by_timeout():
    with Simulation(faults=[HostLoss({"hosts": 1, "gpus": 0}, at=5)]) as sim:
        mesh = workers(hosts=2, gpus=2)
        with pytest.raises(SupervisionError):
            values(mesh.nap, 100)
        assert 25 < sim.now < 45
        assert alive(mesh) == [1, 1, 0, 0]


def test_a_lost_host_that_comes_back_is_empty():
    with Simulation(faults=[HostLoss({"hosts": 1}, at=5, duration=3)]) as sim:
        mesh = workers(hosts=2)
        with pytest.raises(SupervisionError):
            values(mesh.nap, 100)
        assert 8 <= sim.now < 25
        assert alive(mesh) == [1, 0]


@pytest.mark.parametrize("kind", [Worker, AsyncWorker])
def test_a_hang_freezes_one_proc_for_its_duration(kind):
    with Simulation(faults=[Hang({"gpus": 1}, at=1, duration=10)]):
        assert values(workers(kind, gpus=2).nap, 2) == about([2, 11])


def test_overlapping_hangs_last_until_the_later_ends():
    with Simulation(faults=[Hang({}, at=1, duration=5), Hang({}, at=2, duration=10)]):
        assert values(workers().nap, 3) == about([12])


def test_an_endless_hang_is_a_deadlock_that_names_it():
    with pytest.raises(Deadlock, match="is frozen"), Simulation(faults=[Hang({}, at=1)]):
        values(workers().nap, 2)


@pytest.mark.parametrize(("one_way", "arrival"), [(False, 11), (True, 2)])
def test_a_partition_holds_traffic_and_loses_none(one_way, arrival):
    with Simulation(faults=[Partition({"hosts": 1}, 1, duration=10, one_way=one_way)]) as sim:
        mesh = workers(hosts=2)
        sim.sleep(2)
        bumps = [mesh.slice(hosts=1).bump.call_one() for _ in range(3)]
        assert values(mesh.nap, 0) == about([2, arrival])
        assert sim.now == about(11)
        assert [bump.get() for bump in bumps] == [1, 2, 3]


def test_a_long_partition_looks_like_a_lost_host():
    with Simulation(faults=[Partition({"hosts": 1}, at=1)]) as sim:
        with pytest.raises(SupervisionError):
            values(workers(hosts=2).nap, 5)
        assert 25 < sim.now < 45


@pytest.mark.parametrize("at", [AtMessage(3), InCall("bump", 4)])
def test_calls_survive_a_disconnect_once_each_and_in_order(at):
    def finished_at(faults):
        with Simulation(faults=faults) as sim:
            mesh = workers()
            bumps = [mesh.bump.call_one() for _ in range(20)]
            assert [bump.get() for bump in bumps] == list(range(1, 21))
        return sim.trace.digest(), len(sim.fired)

    (clean, _), (reset, fired) = finished_at([]), finished_at([Disconnect({}, at)])
    assert fired == 1
    assert clean != reset


@pytest.mark.parametrize("kind", [Worker, AsyncWorker])
def test_slow_scales_sleeps_and_call_time_while_it_lasts(kind):
    with Simulation(faults=[Slow({"gpus": 1}, 5, factor=10, duration=50)], call_time=1) as sim:
        mesh = workers(kind, gpus=2)
        sim.sleep(10 - sim.now)
        assert values(mesh.nap, 2) == about([13, 40])
        sim.sleep(60 - sim.now)
        assert values(mesh.nap, 2) == about([63, 63])


@pytest.mark.parametrize("kind", [Worker, AsyncWorker])
@pytest.mark.parametrize(
    ("error", "raised"), [(None, torch.OutOfMemoryError), (KeyError("lost"), KeyError)]
)
def test_raise_fails_only_the_next_call(kind, error, raised):
    with Simulation() as sim:
        mesh = workers(kind)
        sim.inject(Raise({}, error=error))
        with pytest.raises(ActorError) as caught:
            values(mesh.nap, 0)
        assert type(caught.value.exception) is raised
        assert alive(mesh) == [1]


def test_raise_takes_an_error_with_a_constructor_of_its_own():
    class DiskFull(Exception):
        def __init__(self, path, free):
            super().__init__(f"{path} has {free} bytes left")

    with Simulation(faults=[Raise({}, InCall("bump"), error=DiskFull("scratch", 0))]):
        mesh = workers()
        with pytest.raises(ActorError, match="scratch has 0 bytes left"):
            values(mesh.bump)


@pytest.mark.parametrize("gpus", [1, 8])
def test_mtbf_is_the_whole_jobs(gpus):
    with Simulation(faults=[RandomFailures(10, kinds=(Slow,))]) as sim:
        workers(gpus=gpus)
        sim.sleep(4000)
    assert 340 < len(sim.fired) < 460
    assert {fault.on["gpus"] for _, fault in sim.fired} == set(range(gpus))


def test_random_failures_crash_by_default_and_follow_the_seed():
    def fired(seed):
        with Simulation(seed, faults=[RandomFailures(10)]) as sim:
            mesh = workers(gpus=3)
            sim.sleep(1000)
            assert alive(mesh) == [0, 0, 0]
        return sim.fired

    assert fired(1) == fired(1) != fired(2)
    assert [type(fault) for _, fault in fired(1)] == [Crash] * 3


def test_in_call_counts_the_targets_calls_of_that_endpoint():
    with Simulation(faults=[Crash({"gpus": 1}, InCall("bump", 3))]):
        mesh = workers(gpus=2)
        assert [values(mesh.slice(gpus=0).bump) for _ in range(3)] == [[1], [2], [3]]
        assert [values(mesh.bump) for _ in range(2)] == [[4, 1], [5, 2]]
        with pytest.raises(SupervisionError):
            values(mesh.bump)
        assert alive(mesh) == [1, 0]


def three_naps():
    for _ in range(3):
        time.sleep(10)


async def three_async_naps():
    for _ in range(3):
        await asyncio.sleep(10)


@pytest.mark.parametrize(("kind", "body"), [(Worker, three_naps), (AsyncWorker, three_async_naps)])
@pytest.mark.parametrize(("after", "when"), [(0, 0), (1, 10), (2, 20), (9, 30)])
def test_in_call_strikes_at_a_pause_or_else_before_the_reply(kind, body, after, when):
    sim = Simulation(faults=[Crash({}, InCall("run", after=after))])
    with sim, pytest.raises(SupervisionError):
        values(workers(kind).run, body)
    assert sim.fired[0].time == about(when)


def test_a_call_that_never_pauses_has_its_effects_before_the_crash():
    with Simulation(faults=[Crash({}, InCall("run"))]):
        port, receiver = Channel.open()
        with pytest.raises(SupervisionError):
            values(workers().run, lambda port: port.send("done"), port)
        assert receiver.recv().get(timeout=1) == "done"


def test_at_message_counts_calls_that_reach_actors():
    with Simulation(faults=[Crash({"gpus": 0}, AtMessage(5))]):
        first = workers(gpus=2).slice(gpus=0)  # two messages
        assert [values(first.bump), values(first.bump)] == [[1], [2]]
        with pytest.raises(SupervisionError):
            values(first.bump)


def test_inject_strikes_now_or_at_its_time():
    with Simulation() as sim:
        mesh = workers(gpus=3)
        sim.sleep(10)
        sim.inject(Crash({"gpus": 2}, at=20))
        sim.inject(Crash({"gpus": 0}))
        assert alive(mesh) == [0, 1, 1]
        sim.sleep(20)
        assert alive(mesh) == [0, 1, 0]
    assert [when for when, _ in sim.fired] == about([10, 20])


def test_a_fault_with_no_time_in_a_plan_fires():
    with Simulation(faults=[Slow({"gpus": 1}, factor=10)]):
        assert values(workers(gpus=2).nap, 1) == about([1, 10])


def test_a_plans_seed_and_schedule_decide_the_run():
    def run(seed, plan):
        with Simulation(seed, faults=plan) as sim:
            values(workers().bump)
        return sim.trace.digest(), sim.now

    assert run(1, FaultPlan(seed=7)) == run(7, ())
    assert run(0, FaultPlan(schedule=[(n, 1.0) for n in range(1, 4)]))[1] > 1


def test_kill_pause_and_resume_take_slices():
    with Simulation() as sim:
        mesh = workers(gpus=3)
        sim.kill(mesh.slice(gpus=0))
        sim.pause(mesh.slice(gpus=1))
        call = mesh.slice(gpus=slice(1, 3)).nap.call(0)
        sim.sleep(10)
        sim.resume(mesh)
        assert call.get().values() == about([10, 0])
        assert alive(mesh) == [0, 1, 1]
    assert [(type(f), f.on["gpus"]) for _, f in sim.fired] == [(Crash, 0), (Hang, 1)]


def test_killing_a_host_takes_its_procs():
    with Simulation() as sim:
        hosts = local_host_mesh(2)
        mesh = hosts.spawn_procs({"gpus": 2}, escalate=False).spawn("workers", Worker)
        values(mesh.bump)
        sim.kill(hosts.slice(hosts=0))
        assert alive(mesh) == [0, 0, 1, 1]


@pytest.mark.parametrize("pairwise", [False, True])
def test_a_partition_by_hand_lasts_until_heal(pairwise):
    with Simulation() as sim:
        a, b = workers(), workers()
        sim.partition(a, b if pairwise else None)
        direct = a.nap.call_one(0)
        relayed = b.run.call_one(lambda peer: peer.nap.call_one(0).get(), a)
        sim.sleep(10)
        sim.heal()
        assert [direct.get(), relayed.get()] == about([0 if pairwise else 10, 10])


def test_verbs_refuse_what_they_cannot_do():
    earlier = Simulation().run(workers)
    with Simulation() as sim:
        pair = workers(gpus=2)
        for misuse, message in [
            (lambda: sim.kill("workers"), "expected a host, proc or actor mesh"),
            (lambda: sim.kill(earlier), "belongs to"),
            (lambda: sim.kill(this_proc()), "controller"),
            (lambda: sim.pause(this_host()), "controller"),
            (lambda: sim.partition(this_host()), "controller's host"),
            (lambda: sim.partition(pair.slice(gpus=0), pair.slice(gpus=1)), "share a host"),
            (lambda: sim.inject(Crash({"gpus": 2})), "coordinates"),
            (lambda: sim.inject(Crash), "not a fault"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                misuse()
        assert (sim.fired, alive(pair)) == ([], [1, 1])


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (Crash({}, at=100), "the run ended at 1"),
        (Crash({}, InCall("bump", 2)), r"had 1 call\(s\) of 'bump'"),
        (Crash({}, InCall("bmup")), r"had 0 call\(s\) of 'bmup'"),
        (Crash({}, AtMessage(9)), "delivered 1 message"),
        (HostLoss({}, at=0.5), "controller's host"),
        (Partition({}, at=0.5), "controller's host"),
    ],
)
def test_a_fault_that_never_fires_is_a_warning_that_says_why(fault, why):
    with pytest.warns(match=f"never fired.*{why}") as caught, Simulation(faults=[fault]) as sim:
        values(this_host().spawn_procs({"gpus": 1}).spawn("workers", Worker).bump)
        sim.sleep(1)
    assert sim.fired == []
    assert caught[0].filename == __file__


def test_the_warning_points_at_the_callers_line_under_run_too():
    with pytest.warns(match="never fired.*no proc mesh") as caught:
        Simulation(faults=[Crash({}, at=1)]).run(int)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "fault", [Crash({"gpus": 2}, 1), Crash({"gpu": 0}, InCall("nap")), Crash({}, 1, mesh="other")]
)
def test_coordinates_outside_every_mesh_are_an_error_that_shows_the_meshes(fault):
    with pytest.raises(ValueError, match=r"the meshes are .*gpus.*2"), Simulation(faults=[fault]):
        values(workers(gpus=2).nap, 2)

"""Host and proc meshes: their shapes, and what their processes start with."""

import asyncio
import gc
import os
import sys
import time

import pytest
from probes import PATIENCE_S, Probe, run_code

from monarch.actor import (
    ActorError,
    Channel,
    HostMesh,
    ProcMesh,
    context,
    current_rank,
    default_bootstrap_cmd,
    proc_mesh,
    this_host,
    this_proc,
)


def on_each(procs, function, *args):
    return procs.spawn("probe", Probe).run.call(function, *args).get().values()


def test_proc_mesh_is_hosts_by_gpus(backend):
    procs = backend.proc_mesh(hosts=2, gpus=2)
    assert isinstance(procs, ProcMesh)
    assert list(procs.sizes.items()) == [("hosts", 2), ("gpus", 2)]
    assert procs.initialized.get() is True
    assert procs.get() is procs

    async def wait():
        return await procs

    assert asyncio.run(wait()) is procs
    pids = set(on_each(procs, lambda: os.getpid()))
    if backend.name == "in-process":
        assert pids == {os.getpid()}
    else:
        assert len(pids - {os.getpid()}) == 4


def test_defaults_and_bad_sizes(backend):
    for sizes in ({"gpus": 0}, {"gpus": -1}, {"hosts": 0}):
        with pytest.raises(ValueError):
            backend.proc_mesh(**sizes)
    procs = backend.proc_mesh()
    assert procs.size("hosts") == 1
    assert on_each(procs, lambda: current_rank().rank) == list(range(procs.size("gpus")))


def test_meshes_hash_take_attributes_and_outlive_their_references(backend):
    procs = backend.proc_mesh(gpus=1)
    probes = procs.spawn("probe", Probe)
    meshes = [this_host(), procs, probes]
    for mesh in meshes:
        mesh.note = "mine"
    assert [mesh.note for mesh in set(meshes)] == ["mine"] * 3
    echo = probes.echo
    del procs, probes, meshes, mesh
    gc.collect()
    assert echo.call_one(1).get() == 1


def test_to_table(backend):
    procs = backend.proc_mesh(hosts=2, gpus=2)

    def cells(mesh):
        rows = [[w for w in row.split() if ".gpu[" in w] for row in mesh.to_table().splitlines()]
        return [row for row in rows if row]

    assert cells(procs) == [["0.gpu[0]", "0.gpu[1]"], ["1.gpu[0]", "1.gpu[1]"]]
    assert cells(procs.slice(hosts=1, gpus=0)) == [["1.gpu[0]"]]
    with pytest.raises(ValueError):
        procs.split(gpus=("a", "b", "c"), a=1, b=1).to_table()


def test_this_host_and_this_proc(isolated_backend):
    host = this_host()
    assert isinstance(host, HostMesh)
    assert (host.sizes, len(host), host.initialized.get()) == ({}, 1, True)
    assert (this_proc().sizes, this_proc().initialized.get()) == ({}, True)
    assert on_each(this_proc(), lambda: os.getpid()) == [os.getpid()]
    single = host.spawn_procs()
    assert single.sizes == {}
    assert on_each(single, lambda: os.getpid()) != [os.getpid()]


def test_spawn_procs_dimensions_and_refusals(isolated_backend):
    hosts = proc_mesh(hosts=2, gpus=1).host_mesh
    procs = hosts.spawn_procs({"tp": 2, "dp": 1}, name="trainers")
    assert list(procs.sizes.items()) == [("hosts", 2), ("tp", 2), ("dp", 1)]
    assert on_each(procs, lambda: tuple(current_rank().values())) == [
        (host, tp, 0) for host in range(2) for tp in range(2)
    ]
    assert hosts.slice(hosts=1).spawn_procs({"gpus": 1}).get().sizes == {"gpus": 1}
    with pytest.raises(ValueError, match="hosts"):
        hosts.spawn_procs({"hosts": 2})
    with pytest.raises(ValueError, match="proc_bind"):
        hosts.spawn_procs({"gpus": 2}, proc_bind=[{"cpus": "0"}])
    with pytest.raises(ValueError):
        hosts.spawn_procs({"gpus": 0})


def test_env_and_setup_precede_actors_and_spare_the_controller(isolated_backend, monkeypatch):
    monkeypatch.setenv("INHERITED", "kept")

    def setup(ctx):
        assert ctx.proc_id
        os.environ["FROM_SETUP"] = f"{os.environ['FROM_ENV']}{ctx.point['gpus']}"

    procs = proc_mesh(gpus=2, env={"FROM_ENV": "é"}, setup=setup)
    names = ("INHERITED", "FROM_SETUP", "LOCAL_RANK")
    assert on_each(procs, lambda: [os.environ[name] for name in names]) == [
        ["kept", "é0", "0"],
        ["kept", "é1", "1"],
    ]
    assert not {"FROM_ENV", "FROM_SETUP"} & os.environ.keys()


def test_each_spawn_carries_the_current_environment(isolated_backend, monkeypatch):
    monkeypatch.setenv("STAGE", "first")
    first = this_host().spawn_procs()
    monkeypatch.delenv("STAGE")
    second = this_host().spawn_procs()
    seen = [on_each(procs, lambda: os.environ.get("STAGE")) for procs in (first, second)]
    assert seen == [["first"], [None]]


def test_sync_and_async_bootstraps_precede_actors(isolated_backend):
    def plain():
        os.environ["BOOTED"] = f"sync {current_rank().rank}"

    async def asynchronous():
        await asyncio.sleep(0)
        os.environ["BOOTED"] = f"async {current_rank().rank}"

    for kind, bootstrap in (("sync", plain), ("async", asynchronous)):
        procs = this_host().spawn_procs({"gpus": 2}, bootstrap)
        assert on_each(procs, lambda: os.environ["BOOTED"]) == [f"{kind} 0", f"{kind} 1"]


def test_slow_bootstraps_overlap_and_messages_wait_for_them(isolated_backend):
    arrivals, arrived = Channel.open()

    def bootstrap():
        release, released = Channel.open()
        arrivals.send(release)
        os.environ["BOOTED"] = released.recv().get()

    procs = this_host().spawn_procs({"gpus": 2}, bootstrap)
    early = procs.spawn("probe", Probe).run.call(lambda: os.environ["BOOTED"])
    releases = [arrived.recv().get(PATIENCE_S) for _ in range(2)]
    with pytest.raises(TimeoutError):
        procs.initialized.get(timeout=0.01)
    for release in releases:
        release.send("at last")
    assert early.get().values() == ["at last"] * 2
    assert procs.initialized.get() is True


@pytest.mark.parametrize("backend", ["sim"], indirect=True)
def test_a_bootstrap_may_outlast_every_timeout(backend):
    procs = this_host().spawn_procs({"gpus": 4}, lambda: time.sleep(100))
    assert on_each(procs, lambda: 1) == [1] * 4
    assert 100 <= backend.sim.now < 200


def test_a_failed_bootstrap_gives_its_traceback(isolated_backend):
    def load_weights():
        if current_rank().rank == 1:
            raise KeyError("no weights")

    procs = this_host().spawn_procs({"gpus": 2}, load_weights, escalate=False)
    with pytest.raises(ActorError, match=r"(?s)in load_weights.*no weights") as caught:
        procs.initialized.get()
    assert isinstance(caught.value.exception, KeyError)
    with pytest.raises(Exception, match="no weights"):
        on_each(procs, lambda: 1)


def test_a_failed_bootstrap_can_be_caught_with_the_default_options(isolated_backend):
    procs = this_host().spawn_procs({"gpus": 2}, lambda: 1 / 0)
    try:
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            procs.initialized.get()
        assert on_each(this_host().spawn_procs(), lambda: 1) == [1]
    except KeyboardInterrupt:
        pytest.fail("the failure was caught, and still interrupted the controller")


def test_bootstrap_command_sets_variables_per_rank(isolated_backend):
    before = dict(os.environ)
    shared = default_bootstrap_cmd().with_env({"SHARED": "yes"})

    def command(point):
        return shared.with_env({"CUDA_VISIBLE_DEVICES": str(point["gpus"] + 4)})

    def read():
        return os.environ["SHARED"], os.environ.get("CUDA_VISIBLE_DEVICES")

    per_rank = this_host().spawn_procs({"gpus": 2}, bootstrap_command=command)
    uniform = this_host().spawn_procs(bootstrap_command=shared)
    assert on_each(per_rank, read) == [("yes", "4"), ("yes", "5")]
    assert on_each(uniform, read) == [("yes", before.get("CUDA_VISIBLE_DEVICES"))]
    assert dict(os.environ) == before


def test_interpreter_variables_take_effect(real_backend, tmp_path):
    (tmp_path / "only_on_pythonpath.py").write_text("VALUE = 7")
    env = {"PYTHONOPTIMIZE": "1", "PYTHONPATH": str(tmp_path)}
    procs = this_host().spawn_procs(bootstrap_command=default_bootstrap_cmd().with_env(env))
    assert on_each(procs, lambda: sys.flags.optimize) == [1]
    assert on_each(procs, lambda: __import__("only_on_pythonpath").VALUE) == [7]


def test_procs_start_in_the_current_directory(real_backend, tmp_path, monkeypatch):
    this_host().spawn_procs().get()
    monkeypatch.chdir(tmp_path)
    assert on_each(this_host().spawn_procs(), os.getcwd) == [os.getcwd()]


def test_thread_counts_are_set_before_torch_loads(real_backend, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    cores = len(os.sched_getaffinity(0))
    shares = on_each(this_host().spawn_procs({"gpus": 2}), lambda: os.environ["OMP_NUM_THREADS"])
    assert sum(map(int, shares)) <= max(cores, 2)

    def threads():
        assert not {"torch", "numpy"} & sys.modules.keys()
        import torch

        return torch.get_num_threads()

    command = default_bootstrap_cmd().with_env({"OMP_NUM_THREADS": "1"})
    assert on_each(this_host().spawn_procs(bootstrap_command=command), threads) == [1]
    assert "OMP_NUM_THREADS" not in os.environ


def test_proc_bind_pins_each_proc(real_backend):
    allowed = os.sched_getaffinity(0)
    cpus = [max(allowed), min(allowed)]
    procs = this_host().spawn_procs({"gpus": 2}, proc_bind=[{"cpus": str(n)} for n in cpus])
    assert on_each(procs, os.sched_getaffinity, 0) == [{n} for n in cpus]
    assert os.sched_getaffinity(0) == allowed


def test_two_meshes_have_distinct_procs(backend):
    meshes = [backend.proc_mesh(gpus=2) for _ in range(2)]
    ids = [on_each(procs, lambda: context().actor_instance.proc_id) for procs in meshes]
    assert len({*ids[0], *ids[1]}) == 4


def test_sim_proc_mesh_needs_no_set_up():
    output = run_code("""
        import time
        from monarch.actor import Actor, endpoint, sim_proc_mesh
        class Sleeper(Actor):
            @endpoint
            def nap(self):
                time.sleep(3600)
                return 1
        naps = sim_proc_mesh(hosts=2, gpus=3).spawn("sleepers", Sleeper).nap.call().get()
        print(naps.sizes, sum(naps.values()))
    """)
    assert output == "{'hosts': 2, 'gpus': 3} 6\n"

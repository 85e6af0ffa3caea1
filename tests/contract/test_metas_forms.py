"""What programs for Meta's Monarch rely on beyond our own manual. tests/compat compares with it."""

import asyncio
import importlib
import logging
import pickle
import queue
import subprocess
import sys
import threading

import pytest
from metas_actors import Gate, Probe, StandIn
from monarch._src.actor.mock import patch_actor
from monarch.tools.config import Workspace
from probes import run_code

import monarch.actor
from monarch import Shape, _aliases, config
from monarch.actor import (
    Channel,
    ValueMesh,
    context,
    hosts_from_config,
    shutdown_context,
    this_host,
    this_proc,
)
from monarch.sim import Deadlock, Simulation

HINT = r"open\(\) is queued behind wait\(\), which is waiting.*actor_queue_dispatch=False"


def test_every_path_of_the_alias_table_has_its_names():
    for path in sorted(_aliases.MIRRORS.keys() | _aliases.ALIASES.keys()):
        module = importlib.import_module(path)
        for name in _aliases.names_in(path):
            getattr(module, name)
        for home in map(importlib.import_module, _aliases.MIRRORS.get(path, ())):
            assert all(getattr(module, name) is getattr(home, name) for name in home.__all__)
    assert monarch.tools.config.workspace.Workspace is Workspace


@pytest.mark.parametrize(
    "name",
    [
        "monarch._rust_bindings.monarch_hyperactor.alloc:AllocConstraints",
        "monarch._src.actor.allocator:RemoteAllocator",
        "monarch.job.spmd:serve",
        "monarch.tools.commands:get_or_create",
        "monarch.tools.components.hyperactor:host_mesh",
    ],
)
def test_a_name_that_is_not_offered_says_what_to_use(name):
    path, name = name.split(":")
    with pytest.raises(NotImplementedError, match=f"{name}.*TorchX.*SlurmJob"):
        getattr(importlib.import_module(path), name)("anything", at="all")


def test_the_context_and_the_transport_of_a_new_process():
    output = run_code("""
        import logging, sys, warnings
        from monarch._rust_bindings.monarch_hyperactor.channel import ChannelTransport
        from monarch._rust_bindings.monarch_hyperactor.config import configure
        from monarch._src.actor.actor_mesh import _context, this_host
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        configure(default_transport=ChannelTransport.Unix)
        logging.warning(str(_context.get()))
        this_host().spawn_procs().get()
        logging.warning("%s", "ipc://" in _context.get().actor_instance.proc_id)
        configure(default_transport=ChannelTransport.Tcp)
        with warnings.catch_warnings(record=True) as caught:
            this_host()
        print("already uses 'ipc'" in str(caught[0].message))
    """)
    assert output == "None\n[actor=<root>] True\nTrue\n"
    with pytest.raises(ValueError, match="default_transport"):
        config.configure(default_transport="pigeon")


def test_who_and_where(backend, caplog):
    def names():
        instance = context().actor_instance
        return instance.actor_id, instance.creator.actor_id, this_proc() is instance.proc

    procs = backend.proc_mesh(gpus=1)
    own, creators, is_one_object = procs.spawn("probe", Probe).run.call_one(names).get()
    assert (own.actor_name, creators.actor_name, is_one_object) == ("probe", "client", True)
    assert isinstance(own, str)
    assert context().actor_instance.actor_id.actor_name == "client"
    assert this_proc() is this_proc() is not this_proc(interleave=True)
    assert {this_host(), this_host(), pickle.loads(pickle.dumps(this_host()))} == {this_host()}
    assert this_host() != procs.host_mesh
    assert procs.host_mesh.is_fake_in_process == (backend.name == "in-process")
    logging.getLogger("script").warning("%d%%", 5)
    assert caplog.messages == ["[actor=<root>] 5%"]


def test_a_mesh_knows_its_class_and_its_procs(backend):
    class Local(Probe):
        pass

    procs = backend.proc_mesh(gpus=2)
    mesh = procs.spawn("local", Local)
    first, second = mesh.slice(gpus=0), mesh.slice(gpus=1)
    assert (first._class, first._proc_mesh, procs._labels) == (Local, procs, ["hosts", "gpus"])
    received = first.run.call_one(lambda it: (it._class, it._proc_mesh.sizes), second).get()
    assert received == (Local, procs.sizes)
    child = first.run.call_one(lambda: this_proc().spawn("child", StandIn)).get()
    assert child._class is StandIn
    mesh._class = mesh._proc_mesh = None
    assert (mesh.flatten("all")._class, mesh.flatten("all")._proc_mesh) == (None, None)
    copy = pickle.loads(pickle.dumps(mesh))
    mesh.stop().get()
    with pytest.raises(RuntimeError, match="was stopped"):
        _ = copy._class


def test_a_failure_names_the_owners_mesh(isolated_backend, monkeypatch):
    failures = queue.Queue()
    monkeypatch.setattr(monarch.actor, "unhandled_fault_hook", failures.put)
    mesh = this_host().spawn_procs().spawn("probe", Probe)
    mesh.run.broadcast(int, "no number")
    failure = failures.get(timeout=60)
    assert failure.mesh is mesh
    assert pickle.loads(pickle.dumps(failure)).mesh is None


def test_patch_actor_holds_here_and_in_new_procs(isolated_backend):
    def spawn(procs):
        return procs.spawn("probe", Probe)

    old = this_host().spawn_procs()
    with patch_actor(Probe, StandIn) as stand_in:
        on_old, new = spawn(old), this_host().spawn_procs()
        assert (stand_in, on_old.kind.call_one().get()) == (StandIn, "StandIn")
        assert on_old.kind_of_child.call_one().get() == "Probe"
    on_new = spawn(new)
    assert on_new.kind.call_one().get() == "Probe"
    assert on_new.kind_of_child.call_one().get() == "StandIn"

    @patch_actor(Probe, StandIn)
    async def decorated():
        await asyncio.sleep(0)
        return await spawn(old).kind.call_one()

    assert asyncio.run(decorated()) == "StandIn"
    with pytest.raises(TypeError, match="subclasses of Actor"):
        patch_actor(Probe, object)


def test_a_call_that_is_queued_behind_a_waiting_endpoint_is_explained(isolated_backend):
    gate = this_host().spawn_procs().spawn("gate", Gate).get()
    gate.wait.broadcast()
    opening = gate.open.call_one()
    for _ in range(50):  # on a busy machine, the answer may come too late for one timeout
        with pytest.raises(TimeoutError) as caught:
            opening.get(timeout=0.2)
        if "queued" in str(caught.value):
            break
    caught.match(rf"in gate\[0\], {HINT}")
    assert str(gate.status().get()).count("open() is queued behind wait()") == 1
    if isolated_backend.sim:
        with pytest.raises(Deadlock, match=HINT):
            opening.get()


def test_a_timeout_blames_no_queue_that_is_not_there():
    with Simulation() as sim:
        gate = this_host().spawn_procs().spawn("gate", Gate)
        for waiting in (gate.wait_aside, gate.wait):
            start = sim.now
            with pytest.raises(TimeoutError) as caught:
                waiting.call_one().get(timeout=2)
            assert "queued" not in str(caught.value)
            assert sim.now - start == pytest.approx(2, abs=1e-6)


def test_metas_keywords():
    with Simulation():
        port, receiver = Channel.open()
        port.exception(e=KeyError("why"))
        assert isinstance(receiver.recv().exception(), KeyError)
    shape = Shape.from_sizes({"gpus": 2})
    values = ValueMesh.from_indexed(shape, [(1, "b"), (0, "a")])
    assert (values.get(rank=0), values.get(position=1)) == ("a", "b")
    with pytest.raises(TypeError, match="both position and rank"):
        values.get(0, rank=0)
    with pytest.raises(ValueError, match="position 0 has none"):
        ValueMesh.from_indexed(shape, [(1, "b")])
    with pytest.raises(ValueError, match="position 2 is out of range"):
        ValueMesh.from_indexed(shape, enumerate("abc"))


def test_a_slice_of_hosts_has_a_region():
    with Simulation():
        region = hosts_from_config("trainers").slice(hosts=slice(1, 2)).region
    assert (region.labels, list(region.slice())) == (["hosts"], [1])
    assert region.point_of_base_rank(1) == {"hosts": 0}


def test_running_procs_import_from_a_workspace(isolated_backend, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    name = f"late_{isolated_backend.name}"
    (tmp_path / f"{name}.py").write_text("VALUE = 7")
    procs = this_host().spawn_procs()
    probe, workspace = procs.spawn("probe", Probe), Workspace(dirs=[tmp_path])
    assert procs.sync_workspace(workspace, False, False).get() == 0
    assert probe.run.call_one(lambda: importlib.import_module(name).VALUE).get() == 7
    for mesh, option in ((procs, "conda"), (this_host(), "auto_reload")):
        with pytest.raises(NotImplementedError, match=r"conda environment|reloads no modules"):
            mesh.sync_workspace(workspace=workspace, **{option: True})


def test_procs_of_another_python_prefer_its_packages(real_backend, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (next(tmp_path.glob("lib/*/site-packages")) / "rich.py").write_text("WHOSE = 'its own'")
    hosts = this_host().with_python_executable(tmp_path / "bin/python")
    assert this_host() != hosts == pickle.loads(pickle.dumps(hosts.slice()))
    probe = hosts.spawn_procs().spawn("probe", Probe)
    found = probe.run.call_one(lambda: (sys.prefix, importlib.import_module("rich").WHOSE))
    assert found.get() == (str(tmp_path), "its own")


def test_shutdown_takes_a_timeout():
    with Simulation() as sim:
        probe = this_host().spawn_procs().spawn("probe", Probe)
        probe.run.broadcast(lambda: threading.Event().wait())
        probe.status().get()
        start = sim.now
        shutdown_context(host_timeout=1).get()
        assert 0.5 < sim.now - start < 2


class TestParametrizedConfig:
    @config.parametrize_config(stop_timeout={"2s", "1s"}, actor_queue_dispatch=[True, False])
    def test_every_combination(self, request):
        settings = config.get_runtime_config()
        assert request.node.callspec.id == "-".join(f"{k}={v}" for k, v in settings.items())

    @config.parametrize_config_pointwise(stop_timeout=["1s", "2s"], cleanup_timeout=["1s", "2s"])
    async def test_each_column(self):
        await asyncio.sleep(0)
        settings = config.get_runtime_config()
        assert settings["stop_timeout"] == settings["cleanup_timeout"]

    def test_bad_options(self):
        with pytest.raises(ValueError, match="same number"):
            config.parametrize_config_pointwise(stop_timeout=["1s"], cleanup_timeout=["1s", "2s"])
        with pytest.raises(TypeError, match="needs a list"):
            config.parametrize_config(stop_timeout="1s")
        with pytest.raises(ValueError, match="no values"):
            config.parametrize_config(stop_timeout=[])

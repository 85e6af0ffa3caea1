"""`monarch.spmd`. No torch is loaded, so real procs start quickly."""

import asyncio
import ipaddress
import json
import os
import socket
import sys

import pytest
from lifecycle.actors import Worker

from monarch.actor import ActorError, local_proc_mesh, proc_mesh, shutdown_context, this_host
from monarch.sim import Simulation
from monarch.spmd import SPMDActor, setup_torch_elastic_env, setup_torch_elastic_env_async

SCRIPT = """
import json, os, sys, time
import sibling

class Own: pass

time.sleep(0.01 * (2 - int(os.environ["RANK"])))
assert __name__ == "__main__" and sys.modules["__main__"].Own is Own
with open(os.path.join(sys.argv[1], os.environ["RANK"]), "w") as file:
    json.dump([sys.argv[2:], os.environ["MASTER_PORT"]], file)
sys.exit(int(sys.argv[2]))
"""


def environments(procs):
    readers = procs.spawn("readers", Worker)
    return readers.run.call(lambda: {**os.environ, "host": socket.gethostname()}).get().values()


def test_each_proc_gets_torchruns_variables(isolated_backend):
    procs = proc_mesh(hosts=2, gpus=3)
    setup_torch_elastic_env(procs, "master.invalid", 1234)
    for rank, variables in enumerate(environments(procs)):
        expected = {
            **dict.fromkeys(["RANK", "ROLE_RANK"], rank),
            **dict.fromkeys(["WORLD_SIZE", "ROLE_WORLD_SIZE"], 6),
            "LOCAL_RANK": rank % 3,
            "LOCAL_WORLD_SIZE": 3,
            "ROLE_NAME": "rank",
            "GROUP_RANK": rank // 3,
            "GROUP_WORLD_SIZE": 2,
            "MASTER_ADDR": "master.invalid",
            "MASTER_PORT": 1234,
        }
        assert {name: variables[name] for name in expected} == {
            name: str(value) for name, value in expected.items()
        }
    assert "MASTER_ADDR" not in os.environ


def test_the_default_master_is_the_first_rank_of_a_slice():
    with Simulation():
        procs = proc_mesh(hosts=3, gpus=2).slice(hosts=slice(1, 3))
        asyncio.run(setup_torch_elastic_env_async(procs))
        found = environments(procs)
        assert [variables["RANK"] for variables in found] == ["0", "1", "2", "3"]
        masters = {(variables["MASTER_ADDR"], variables["MASTER_PORT"]) for variables in found}
        assert masters == {(found[0]["host"], found[0]["MASTER_PORT"])}
        setup_torch_elastic_env(one := procs.slice(hosts=0, gpus=1), use_ipaddr=True)
        [variables] = environments(one)
        assert ipaddress.ip_address(variables["MASTER_ADDR"]) and variables["WORLD_SIZE"] == "1"


def local_places(procs):
    setup_torch_elastic_env(procs, "master.invalid", 1234)
    names = ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE")
    return ["".join(variables[name] for name in names) for variables in environments(procs)]


def test_local_ranks_count_the_procs_on_each_host_whatever_the_dimensions():
    with Simulation():
        one_host = this_host().spawn_procs({"dp": 2, "tp": 2})
        assert local_places(one_host) == ["0041", "0141", "0241", "0341"]
        assert local_places(one_host.slice(tp=1)) == ["0021", "0121"]
        two_hosts = proc_mesh(hosts=2, gpus=2)
        assert local_places(two_hosts.flatten("all")) == ["0022", "0122", "1022", "1122"]
        assert local_places(two_hosts.slice(gpus=1)) == ["0012", "1012"]


def test_the_early_name_is_awaited():
    from monarch.utils import setup_env_for_distributed

    with Simulation():
        asyncio.run(setup_env_for_distributed(procs := proc_mesh(gpus=2)))
        assert [variables["RANK"] for variables in environments(procs)] == ["0", "1"]


def test_mistakes_are_named():
    with Simulation():
        procs = proc_mesh(gpus=1)
        with pytest.raises(AssertionError, match="or neither"):
            setup_torch_elastic_env(procs, master_addr="host")
        with pytest.raises(ValueError, match="65535"):
            setup_torch_elastic_env(procs, "host", 70_000)
        with pytest.raises(TypeError, match="ProcMesh"):
            setup_torch_elastic_env(procs.spawn("readers", Worker))
        with pytest.raises(ActorError, match="takes a list"):
            procs.spawn("spmd", SPMDActor).main.call("host", 1, "train.py").get()


def test_procs_that_share_an_environment_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    try:
        with pytest.raises(ValueError, match=r"share one os\.environ"):
            setup_torch_elastic_env(local_proc_mesh(gpus=2), "localhost", 1234)
    finally:
        shutdown_context().get()


@pytest.mark.parametrize("as_module", [False, True])
def test_main_runs_a_script_on_every_rank(isolated_backend, tmp_path, monkeypatch, as_module):
    (tmp_path / "job.py").write_text(SCRIPT)
    (tmp_path / "sibling.py").touch()
    if as_module:
        monkeypatch.chdir(tmp_path)
    command = ["-m", "job"] if as_module else [tmp_path / "job.py"]
    before = list(sys.argv), list(sys.path), sys.modules["__main__"]
    ranks = proc_mesh(gpus=2).spawn("spmd", SPMDActor)

    done = ranks.main.call("localhost", 1234, [*command, tmp_path, "0"]).get()

    assert list(done.values()) == [True, True]
    assert [json.loads((tmp_path / rank).read_text()) for rank in "01"] == [[["0"], "1234"]] * 2
    with pytest.raises(ActorError, match="exited with 3"):
        ranks.main.call("localhost", 1234, [*command, tmp_path, "3"]).get()
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before
    sys.modules.pop("sibling", None)

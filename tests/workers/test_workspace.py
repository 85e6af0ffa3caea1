"""`sync_workspace`. tests/cluster has it on hosts that truly lack the folder."""

import os
import sys
from pathlib import Path

import pytest
from lifecycle.actors import Worker

from monarch.actor import ActorError, attach_to_workers, this_host
from workers.support import PATIENCE_S, on_each, read


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    files = {
        "my_model.py": "SIZE = 1",
        "my_package/__init__.py": "",
        "my_package/old.py": "",
        "notes": "a file, for now",
        "data/big.bin": "x" * 5000,
        ".git/config": "",
        "env/pyvenv.cfg": "",
    }
    for name, text in files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_text(text)
    (tmp_path / "project/my_package/circle").symlink_to(tmp_path / "project")
    yield tmp_path / "project"
    for module in ("my_model", "my_package"):
        sys.modules.pop(module, None)


def test_later_procs_import_from_the_workspace(isolated_backend, start_worker, project):
    address = "tcp://node0.invalid:1" if isolated_backend.sim else start_worker().address
    hosts = attach_to_workers(workers=[address])
    with pytest.raises(ActorError, match="my_package"):
        on_each(hosts, read, "my_package", "__name__")
    hosts.sync_workspace(project / "my_package").get(PATIENCE_S)
    assert on_each(hosts, read, "my_package", "__name__") == ["my_package"]
    assert this_host().sync_workspace(project).get(PATIENCE_S) == 0
    assert on_each(this_host(), read, "my_model", "SIZE") == [1]


def test_running_procs_import_from_their_hosts_copy(real_backend, start_worker, project, tmp_path):
    worker = start_worker(env={"HOME": str(tmp_path / "home")})
    procs = attach_to_workers(workers=[worker.address]).spawn_procs()
    actor = procs.spawn("worker", Worker).get()
    assert procs.sync_workspace(project / "my_package").get(PATIENCE_S) == 2
    path = actor.run.call_one(read, "my_package", "__file__").get(PATIENCE_S)
    assert Path(path).is_relative_to(tmp_path / "home")


def test_only_changes_travel_and_output_is_kept(real_backend, start_worker, project, tmp_path):
    homes = [tmp_path / "one", tmp_path / "two"]
    workers = [start_worker(env={"HOME": str(home)}) for home in homes]
    hosts = attach_to_workers(workers=[worker.address for worker in workers])

    def sync(mesh):
        return mesh.sync_workspace(project, exclude=["data/"]).get(PATIENCE_S)

    def files(copy):
        found = [path for path in copy.rglob("*") if path.is_file() and path.suffix != ".pyc"]
        return {str(path.relative_to(copy)): path.stat().st_ino for path in found}

    assert sync(hosts) == 4
    copies = [Path(path).parent for path in on_each(hosts, read, "my_model", "__file__")]
    assert all(map(Path.is_relative_to, copies, homes))
    before = files(copies[0])
    assert before.keys() == {"my_model.py", "my_package/__init__.py", "my_package/old.py", "notes"}

    (copies[0] / "checkpoint.pt").write_text("a week of training")
    (project / "my_model.py").write_text("SIZE = 2")
    (project / "my_package/old.py").unlink()
    (project / "notes").unlink()
    (project / "notes").mkdir()
    (project / "notes/run.sh").touch(0o755)
    assert sync(hosts.slice(hosts=0)) == 2
    assert on_each(hosts, read, "my_model", "SIZE") == [2, 1]
    after = files(copies[0])
    assert after.keys() - before.keys() == {"checkpoint.pt", "notes/run.sh"}
    assert before.keys() - after.keys() == {"my_package/old.py", "notes"}
    assert after["my_package/__init__.py"] == before["my_package/__init__.py"]
    assert os.access(copies[0] / "notes/run.sh", os.X_OK)
    assert sync(hosts.slice(hosts=0)) == 0


def test_what_cannot_be_synced_is_named(isolated_backend, project):
    with pytest.raises(NotADirectoryError, match=r"my_model\.py"):
        this_host().sync_workspace(project / "my_model.py")
    with pytest.raises(TypeError, match="paths of folders"):
        this_host().sync_workspace([project])
    with pytest.raises(TypeError, match="a list of patterns"):
        this_host().sync_workspace(project, exclude="data")
    with pytest.raises(ValueError, match=r"data/big\.bin has 5000.*exclude"):
        this_host().sync_workspace(project, max_bytes=1000)
    assert str(project) not in sys.path

"""What a lost host takes with it, under `durability="fsync"`."""

import os

import pytest
from sim_support import values, workers

from monarch.sim import Crash, HostLoss, Simulation


def sync(path):
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def left_after(action, fault=HostLoss, seeds=20, **options):
    """What "file" holds, by seed, once a proc has acted on it and been struck. It held "old"."""
    contents = set()
    for seed in range(seeds):
        with Simulation(seed, **{"durability": "fsync", **options}) as sim:
            (path := sim.tmp_path / "file").write_text("old")
            values(workers(escalate=False).run, action, path)
            sim.inject(fault({"gpus": 0}))
            contents.add(path.read_text() if path.exists() else None)
    return contents


def overwrite(path):
    path.write_text("new")


def append(path):
    with path.open("a") as file:
        file.write(" synced")
        file.flush()
        os.fdatasync(file)
        file.write(" lost")


def patch(path):
    descriptor = os.open(path, os.O_WRONLY)
    os.pwrite(descriptor, b"XYZZY", 1)
    os.close(descriptor)


def write_through(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_SYNC)
    os.write(descriptor, b"new")
    os.close(descriptor)


def rename(path, syncs_file=False, syncs_folder=False):
    (draft := path.with_name("draft")).write_text("new")
    if syncs_file:
        sync(draft)
    draft.replace(path)
    if syncs_folder:
        sync(path.parent)


def link(path):
    (draft := path.with_name("draft")).write_text("new")
    path.unlink()
    os.link(draft, path)
    draft.unlink()


@pytest.mark.parametrize(
    ("action", "contents"),
    [
        (overwrite, {""}),
        (append, {"old synced"}),
        (patch, {"old"}),
        (write_through, {"new"}),
        (lambda path: (overwrite(path), sync(path)), {"new"}),
        (os.remove, {"old", None}),
        (rename, {"old", ""}),
        (link, {"old", "", None}),
        (lambda path: rename(path, syncs_folder=True), {""}),
        (lambda path: rename(path, syncs_file=True), {"old", "new"}),
        (lambda path: rename(path, syncs_file=True, syncs_folder=True), {"new"}),
    ],
)
def test_a_lost_host_keeps_only_what_was_synced(action, contents):
    assert left_after(action) == contents


@pytest.mark.long
def test_it_is_the_same_with_a_process_for_each_proc():
    assert left_after(append, seeds=1, isolation="process") == {"old synced"}
    assert left_after(rename, seeds=1, isolation="process") == left_after(rename, seeds=1)


def test_a_crash_loses_nothing_and_nor_does_the_default():
    assert left_after(rename, Crash) == left_after(rename, durability="flush") == {"new"}


def test_another_hosts_writes_are_safe():
    with Simulation(durability="fsync") as sim:
        mesh, paths = workers(hosts=2, escalate=False), [sim.tmp_path / "0", sim.tmp_path / "1"]
        for host in (1, 0):
            values(mesh.slice(hosts=host).run, overwrite, paths[host])
        sim.inject(HostLoss({"hosts": 1}))
        assert [path.read_text() for path in paths] == ["new", ""]


def test_a_bad_durability_is_refused():
    with pytest.raises(ValueError, match='durability must be "flush" or "fsync"'):
        Simulation(durability="sync")

"""safetensors writes from Rust, and faults reach it all the same."""

import pytest
import torch

from monarch.actor import Actor, endpoint, proc_mesh
from monarch.sim import AtWrite, Crash, DiskError, Simulation

pytestmark = pytest.mark.long


def save(path):
    from safetensors.torch import save_file

    save_file({"weight": torch.ones(10_000)}, path)


class Saver(Actor):
    @endpoint
    def save(self, path):
        save(path)


def left_by(*faults):
    """The call's error, and the folder's files, where "model" held b"old"."""
    with Simulation(faults=faults) as sim:
        (sim.tmp_path / "model").write_bytes(b"old")
        saver = proc_mesh(escalate=False).spawn("saver", Saver)
        error = saver.save.call_one(sim.tmp_path / "model").exception()
    return error, {path.name: path.read_bytes() for path in sim.tmp_path.iterdir()}


def test_a_crash_tears_its_draft_and_leaves_the_old_file(tmp_path):
    save(tmp_path / "model")
    whole = (tmp_path / "model").read_bytes()
    assert left_by() == (None, {"model": whole})
    _, files = left_by(Crash({}, AtWrite("*", 2)))
    assert files.pop("model") == b"old"
    assert list(files.values()) == [whole[: len(whole) // 2]]


def test_a_full_disk_raises_its_own_error():
    error, files = left_by(DiskError({}))
    assert (type(error.exception).__name__, files) == ("SafetensorError", {"model": b"old"})

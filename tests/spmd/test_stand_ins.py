"""A stand-in whose target has gone from torch must not be left out in silence."""

import subprocess
import sys

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from monarch.sim import _torch
from monarch.sim._stand_ins import registry


@pytest.fixture
def register(monkeypatch):
    """Registers them again, in a list of its own, which it returns."""
    monkeypatch.setattr(registry, "STAND_INS", [])
    monkeypatch.setattr(registry, "displaced", {})
    monkeypatch.setattr(torch.jit._builtins, "_register_builtin", lambda *_: None)
    return lambda: _torch.register_stand_ins() or registry.STAND_INS


@pytest.mark.parametrize(
    ("owner", "name", "path"),
    [
        (torch.cuda, "synchronize", "torch.cuda"),
        (torch.accelerator, "synchronize", "torch.accelerator"),
        (torch.cuda, "Event", "torch.cuda"),
        (torch, "kaiser_window", "torch"),
        (torch.Tensor, "_reduce_ex_internal", "torch.Tensor"),
        (torch._utils, "_get_restore_location", "torch._utils"),
    ],
)
def test_a_missing_target_is_named_with_the_version(register, monkeypatch, owner, name, path):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError) as caught:
        register()
    assert f"for {path}.{name}, which torch {torch.__version__} does" in str(caught.value)


def test_one_error_names_all_that_are_missing(register, monkeypatch):
    monkeypatch.delattr(torch.cuda, "init")
    monkeypatch.setattr(DeviceMesh, "__init__", lambda self: None)
    with pytest.raises(RuntimeError, match=r"torch\.cuda\.init, .*DeviceMesh\._thread_id"):
        register()


def test_an_optional_target_may_be_missing(register, monkeypatch):
    for name in ("device_index", "memory_stats"):
        monkeypatch.delattr(torch.accelerator, name, raising=False)
    names = {it.name for it in register() if it.owner is torch.accelerator}
    assert "synchronize" in names
    assert names.isdisjoint({"device_index", "memory_stats"})


def test_a_simulation_does_not_open_without_a_target():
    code = """
import torch, monarch.sim
del torch.cuda.init
for attempt in range(2):
    try:
        monarch.sim.Simulation().run(print, "it ran")
    except RuntimeError as error:
        print("must stand in for torch.cuda.init" in str(error))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.stdout.split() == ["True", "True"]

import collections
import gc
import os
import weakref

import pytest
import torch
from lifecycle.support import until

import monarch
from monarch.actor import proc_mesh
from monarch.tensor_engine._sending.engine import WINDOW_OPS, WINDOWS_AHEAD_MAX

from .support import fail_on, failure_of, ranks, value

_watched = collections.defaultdict(list)  # by pid, as simulated workers share this module


def _watch(x):
    _watched[os.getpid()].append(weakref.ref(x.untyped_storage()))


def watch(x):
    monarch.remote(_watch, propagate="inspect")(x)
    return x


def _count_alive():
    return sum(storage() is not None for storage in _watched[os.getpid()])


def is_freed():
    """Whether the memory of every watched Tensor is, on every rank."""
    return not any(monarch.remote(_count_alive).call().get().values())


def test_memory_is_freed_with_its_last_alias_and_after_its_last_use(mesh):
    x = watch(torch.ones(20))
    view = x[1:]
    del x
    assert not is_freed()
    total = view.sum()
    del view
    assert is_freed()
    assert value(total) == 19


def test_drop_frees_memory_that_aliases_still_name(mesh):
    x = watch(torch.ones(20))
    view = x[1:]
    x.drop()
    assert is_freed()
    assert view.dropped


def test_backward_frees_saved_activations(mesh):
    loss = watch(torch.ones(20, requires_grad=True).exp()).sum()
    assert not is_freed()
    loss.backward()
    assert is_freed()


def _borrow(x):
    stream = monarch.Stream("side")
    lent, borrow = stream.borrow(x, mutable=True)
    with borrow, stream.activate():
        lent.add_(1)
    with stream.activate():
        monarch.inspect(None)


def _coalesce(x):
    with monarch.coalescing():
        watch(x + 1)


def _replay(x):
    function = monarch.compile(lambda x: watch(watch(x + 1) * 2))
    for _ in range(3):
        function(x)


USES = {
    "borrow": _borrow,
    "coalesce": _coalesce,
    "replay": _replay,
    "reduce": lambda x: watch(x.reduce("gpus")),
    "to_mesh": lambda x: watch(x.slice_mesh(gpus=0).to_mesh(x.mesh)),
    "fetch": monarch.inspect,
    "trial": lambda x: monarch.remote(lambda x: x[1:])(x),
    "reshape": lambda x: x.unsqueeze_(0),
    "failure": lambda x: failure_of(fail_on(x, 1)) and None,
}


@pytest.mark.parametrize("use", USES)
def test_no_use_keeps_memory_alive(mesh, use):
    USES[use](watch(torch.ones(20)))
    if use == "failure":
        gc.collect()  # the traceback is in a cycle
    assert until(is_freed)  # gloo's own thread lets go of a buffer just after its collective ends


def test_a_controller_is_held_back_by_slow_workers(simulation):
    with proc_mesh(gpus=1).activate():
        monarch.remote("time.sleep").broadcast(100)
        x = torch.ones(9)
        for _ in range(WINDOW_OPS * (WINDOWS_AHEAD_MAX + 2)):
            x.neg_()
        assert simulation.now > 100


def test_a_long_loop_runs_in_constant_memory(simulation, monkeypatch):
    monkeypatch.setattr("monarch.tensor_engine._sending.engine.WINDOW_OPS", 16)
    mesh = monarch.spawn_tensor_engine(proc_mesh(hosts=1, gpus=2))
    side, replayed = monarch.Stream("side"), monarch.compile(lambda x: x * 1)

    def objects_after(steps):
        for step in range(steps):
            x = replayed(ranks(mesh) * (step / 7)).reduce("gpus")
            lent, borrow = side.borrow(x.slice_mesh(gpus=0).to_mesh(mesh))
            with borrow, side.activate():
                failure_of(fail_on(lent * 0, 0))
        gc.collect()
        return len(gc.get_objects())

    with mesh.activate():
        before = objects_after(20)
        assert objects_after(80) - before < 160

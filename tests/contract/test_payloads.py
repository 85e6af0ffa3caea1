"""Values that will not travel, values that travel oddly, and state that belongs to a thread."""

import contextvars
import decimal
import threading

import numpy as np
import pytest
import torch
from probes import Log, Probe

from monarch import configured
from monarch.actor import Actor, ActorError, Channel, current_rank, endpoint


def test_exceptions_that_cannot_be_rebuilt_keep_their_name_text_and_traceback(backend):
    class NeedsTwo(Exception):
        def __init__(self, a, b):
            super().__init__(f"bad {a} and {b}")

    class Formats(Exception):
        def __init__(self, code):
            super().__init__(f"code {code}")

    class HoldsLock(Exception):
        def __init__(self):
            super().__init__("holding a lock")
            self.lock = threading.Lock()

    class FailsToLoad(Exception):
        def __reduce__(self):
            return int, ("not a number",)

    def throw(cls, *args):
        raise cls(*args)

    probe = backend.proc_mesh(gpus=1).spawn("probe", Probe)
    for cls, *args in [(NeedsTwo, 1, 2), (Formats, 7), (HoldsLock,), (FailsToLoad, "text")]:
        error = probe.run.call_one(throw, cls, *args).exception()
        text = str(cls(*args))
        assert isinstance(error, ActorError)
        assert (type(error.exception).__name__, str(error.exception)) == (cls.__name__, text)
        assert f"{cls.__name__}: {text}" in str(error) and "in throw" in str(error)
    assert type(probe.run.call_one(throw, NeedsTwo, 1, 2).exception().exception) is NeedsTwo


def test_bad_results_and_arguments_are_named_and_the_actor_lives(backend):
    def refuse_to_load():
        raise OSError("this value cannot be loaded")

    class Bomb:
        def __reduce__(self):
            return refuse_to_load, ()

    probe = backend.proc_mesh(gpus=1).spawn("probe", Probe)
    with pytest.raises(ActorError, match=r"_thread\.lock"):
        probe.run.call_one(lambda: {"held": threading.Lock()}).get()
    with pytest.raises(ActorError, match="generator"):
        probe.run.call_one(lambda: (n for n in ())).get()
    with pytest.raises(ActorError, match="cannot be loaded"):
        probe.echo.call_one(Bomb()).get()
    with pytest.raises(Exception, match="cannot be loaded"):
        probe.run.call(Bomb).get()
    sender, receiver = Channel.open()
    probe.run.broadcast(lambda: (sender.send(Bomb()), sender.send("next")))
    with pytest.raises(Exception, match="cannot be loaded"):
        receiver.recv().get()
    assert receiver.recv().get() == "next"
    assert probe.echo.call_one(1).get() == 1


def test_plain_values_keep_their_types_and_sharing(backend):
    echo = backend.proc_mesh(gpus=1).spawn("probe", Probe).echo.call_one
    big = bytes(range(256)) * 1000
    for value in (
        2**200,
        True,
        None,
        "\udc80é",
        "é" * 100_000,
        b"",
        big,
        bytearray(big),
        {(1,): {2}},
    ):
        copy = echo(value).get()
        assert (type(copy), copy) == (type(value), value)
    cycle = [[]]
    cycle += [cycle[0], cycle]
    copy = echo(cycle).get()
    assert copy[0] is copy[1] and copy[2] is copy


def test_numpy_arrays(backend):
    probes = backend.proc_mesh(gpus=2).spawn("probes", Probe)
    echo = probes.slice(gpus=0).echo.call_one
    grid = np.arange(120_000.0).reshape(300, 400)
    arrays = [
        *(grid, grid.T, grid[::-2, 1::3], grid[5:7], grid[:0], np.array(3), grid > 7),
        *(grid.astype(">i4"), grid.astype("datetime64[s]"), np.zeros(9000, "i1,f8")),
        np.array([{"a": 1}, None]),
    ]
    for array in arrays:
        copy = echo(array).get()
        assert (copy.shape, copy.tolist()) == (array.shape, array.tolist())
        assert copy.dtype == array.dtype and copy.flags.writeable
        assert not np.shares_memory(copy, array)

    def scribble(self, array):
        array += current_rank().rank + 1
        self.kept = array

    for size in (4, 5_000, 300_000):
        array = np.zeros(size)
        done = probes.on_self.call(scribble, array)
        array[:] = 100
        done.get()
        kept = probes.on_self.call(lambda self: set(self.kept.tolist())).get()
        assert kept.values() == [{1.0}, {2.0}]
        assert set(array.tolist()) == {100.0}


def test_read_only_arrays_arrive_writable(backend):
    probe = backend.proc_mesh(gpus=1).spawn("probe", Probe)
    arrays = [np.frombuffer(bytes(size), np.uint8) for size in (8, 300_000)]
    writable = probe.run.call_one(lambda: [array.flags.writeable for array in arrays])
    assert writable.get() == [True, True]


def test_a_result_is_the_value_as_of_the_return(backend):
    log = backend.proc_mesh(gpus=1).spawn("log", Log)
    before = log.read.call_one()
    log.add.call_one("later").get()
    assert before.get() == []


def test_torch_tensors_and_grad_modes(backend):
    procs = backend.proc_mesh(gpus=1)
    probe, sibling = procs.spawn("probe", Probe), procs.spawn("sibling", Probe)
    grid = torch.arange(400_000.0).reshape(500, 800)
    small = grid[:3, :4]
    tensors = [
        *(grid, grid.T, grid[7], grid[::2, 1::3], grid[:0], grid[1, 1], small[0].expand(5, 4)),
        *(small.bfloat16(), small > 2, (small / 4).to(torch.float8_e4m3fn), small.to(torch.uint16)),
        *((small * 1j).conj(), (small * 1j).conj().imag, small.clone().requires_grad_()),
    ]
    for tensor in tensors:
        copy = probe.echo.call_one(tensor).get()
        assert (copy.dtype, copy.shape) == (tensor.dtype, tensor.shape)
        assert (copy.tolist(), copy.requires_grad) == (tensor.tolist(), tensor.requires_grad)
        assert copy.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    model = torch.nn.Linear(4, 2)
    assert torch.equal(probe.run.call_one(model, small).get(), model(small))
    assert torch.equal(probe.echo.call_one(small.to_sparse()).get().to_dense(), small)
    assert probe.echo.call_one(small.to("meta")).get().is_meta

    for size in (4, 400_000):
        tensor = torch.zeros(size)
        sums = [a.run.call_one(lambda t: t.add_(1).sum().item(), tensor) for a in (probe, sibling)]
        tensor.fill_(2)
        assert [future.get() for future in sums] == [size, size]
        assert tensor.sum() == 2 * size

    probe.run.call_one(lambda: torch.set_grad_enabled(False) and None).get()
    modes = [a.run.call_one(lambda: torch.is_grad_enabled()).get() for a in (probe, sibling)]
    assert (modes, torch.is_grad_enabled()) == ([False, True], True)


@pytest.mark.parametrize("kind", ["parameter", "with attribute"])
@pytest.mark.parametrize("backend", ["sim", "in-process"], indirect=True)
def test_any_small_view_travels_at_its_own_size(backend, kind):
    view = torch.zeros(1_000_000)[:4]
    if kind == "parameter":
        view = torch.nn.Parameter(view)
    else:
        view.label = "mine"
    probe = backend.proc_mesh(gpus=1).spawn("probe", Probe)
    with configured(max_message_bytes="64KiB"):
        copy = probe.echo.call_one(view).get()
    assert (type(copy), vars(copy), copy.tolist()) == (type(view), vars(view), [0] * 4)


def test_actors_on_one_proc_keep_their_own_thread_state(backend):
    def share():
        import probes

        return vars(probes).setdefault(
            "thread_state", (threading.local(), contextvars.ContextVar("value"))
        )

    def store(self, value):
        local, variable = share()
        local.value = decimal.getcontext().prec = value
        variable.set(value)

    def load(self):
        local, variable = share()
        return local.value, variable.get(), decimal.getcontext().prec

    procs = backend.proc_mesh(gpus=1)
    actors = {value: procs.spawn("probe", Probe) for value in (5, 6)}
    for value, actor in actors.items():
        actor.on_self.call_one(store, value).get()
    assert [a.on_self.call_one(load).get() for a in actors.values()] == [(5, 5, 5), (6, 6, 6)]
    assert decimal.getcontext().prec == 28


def test_an_async_actor_keeps_the_thread_state_that_init_set(backend):
    class Precise(Actor):
        def __init__(self):
            decimal.setcontext(decimal.Context(prec=50))

        @endpoint
        async def precision(self):
            return decimal.getcontext().prec

    assert backend.proc_mesh(gpus=1).spawn("precise", Precise).precision.call_one().get() == 50

from unittest import mock

import pytest
import torch

import monarch
from monarch import Stream, coalescing
from monarch.actor import proc_mesh
from monarch.tensor_engine._sending.client import RankClient

from .support import ALL, fail_on, failure_of, like_first, ranks, refused, value, values

side = Stream("side")


def counting_batches():
    return mock.patch.object(RankClient, "_send", autospec=True, side_effect=RankClient._send)


def counted(function, **options):
    """The compiled function, and a list that grows each time its Python runs."""
    runs = []

    def body(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return monarch.compile(body, **options), runs


def test_one_batch_leaves_when_the_outermost_block_ends(simulation, mesh):
    x = ranks(mesh)
    monarch.inspect(x)
    with counting_batches() as send:
        with coalescing():
            with coalescing():
                for _ in range(100):
                    x = x + 1
            simulation.sleep(1)
            assert send.call_count <= 1  # which only frees what was made before the block
            send.reset_mock()
            x = x.reduce("gpus")
        assert send.call_count == 1
    assert values(x) == [201, 201, 205, 205]


def test_an_exception_discards_the_block(mesh):
    x, step, kept = torch.zeros(2, 9), torch.zeros(()), torch.ones(9)
    with pytest.raises(KeyError), coalescing():
        made = x.add_(1) + 1
        step.add_(1)
        raise KeyError
    assert (value(x[0, 0]), value(step), value(kept[0])) == (0, 0, 1)
    with refused(TypeError, "DROPPED"):
        made + 1


def test_nothing_is_fetched_inside(mesh):
    x, function = torch.ones(1), monarch.remote(abs)
    with coalescing():
        for fetch in (monarch.inspect, monarch.fetch_shard, function.call, function.stream):
            with refused(NotImplementedError):
                fetch(x)


def test_remote_functions_work_inside(mesh):
    with coalescing():
        x = monarch.remote(lambda x: x * 2)(ranks(mesh) + 1)
        y = monarch.remote(lambda x: x * 2, propagate=like_first)(x)
    assert values(y) == [4, 8, 12, 16]


def test_a_block_has_one_engine(simulation, mesh):
    other = monarch.spawn_tensor_engine(proc_mesh(gpus=1))
    with pytest.raises(ValueError, match="one proc mesh"), coalescing():
        torch.ones(1)
        with other.activate():
            torch.ones(1)


def test_borrows_begin_and_end_on_the_same_side(mesh):
    x = torch.ones(9)
    with pytest.raises(RuntimeError, match="borrow"), coalescing():
        _, inside = side.borrow(x, mutable=True)
    inside.drop()
    lent, outside = side.borrow(x, mutable=True)
    with pytest.raises(RuntimeError, match="borrow"), coalescing():
        outside.drop()
    with outside, side.activate(), coalescing():
        lent.add_(1)
    with coalescing():
        lent, borrow = side.borrow(x, mutable=True)
        with borrow, side.activate():
            lent.add_(1)
    assert value(x) == [3] * 9


@pytest.mark.parametrize(("verify", "expected"), [(True, 2), (False, 1)])
def test_a_replay_skips_the_python_and_gives_fresh_results(mesh, verify, expected):
    function, runs = counted(lambda x: {"sum": (x + 1).reduce(ALL), "n": 5}, verify=verify)
    results = [function(ranks(mesh) * n) for n in range(4)]
    assert [(value(it["sum"]), it["n"]) for it in results] == [(4, 5), (10, 5), (16, 5), (22, 5)]
    assert len(runs) == expected


def test_a_replay_is_one_message(simulation, mesh):
    @monarch.compile(verify=False)
    def many(x):
        for _ in range(100):
            x = x + 1
        return x

    x = many(torch.zeros(9))
    monarch.inspect(x)
    with counting_batches() as send:
        y = many(x)
    assert (send.call_count, value(y[0])) == (1, 200)


def test_each_new_form_is_recorded_once(mesh):
    x = torch.ones(2, 2)
    function, runs = counted(lambda a, b: a + b, verify=False)
    with mesh.slice(hosts=1).activate():
        elsewhere = torch.ones(2, 2)
    forms = [(x, 1), (x, 2), (x, 1.0), (x.t(), 1), (x.double(), 1), (x[0], 1), (elsewhere, 1)]
    forms += [(x, x + 1), (x, x)]
    for a, b in forms * 2:
        assert value(function(a, b)) == value(a + b)
        with side.activate():
            assert value(function(torch.ones(()), 1)) == 2
    assert len(runs) == len(forms) + 1


def test_captured_tensors_may_be_written_and_aliased(mesh):
    total = torch.zeros(9)
    function, runs = counted(lambda x: total.add_(1) + x, verify=False)
    assert [value(function(x)[0]) for x in (torch.zeros(9), total, torch.zeros(9))] == [1, 4, 3]
    assert len(runs) == 2


def test_results_alias_as_they_did_when_recorded(mesh):
    def body(x):
        fresh = x.add_(1) * 2
        return x[1], fresh, fresh[0]

    function = monarch.compile(body)
    for _ in range(3):
        x = torch.zeros(2, 9)
        row, fresh, first = function(x)
        row.add_(10)
        first.zero_()
        assert (value(x[:, 0]), value(fresh[:, 0])) == ([1, 11], [0, 2])


def test_a_training_step_replays(mesh):
    def losses(wrap):
        weight = torch.ones(9, requires_grad=True)
        update = torch.optim.SGD([weight], lr=0.01)

        def step(x):
            loss = (weight * x).sum().square()
            loss.backward()
            update.step()
            update.zero_grad()
            return loss.detach()

        step = wrap(step)
        return [value(step(torch.ones(9) * n)) for n in range(1, 5)]

    assert losses(monarch.compile) == losses(lambda step: step)


def test_permissions_are_checked_at_each_replay(mesh):
    captured, x = torch.zeros(9), torch.zeros(9)
    function = monarch.compile(lambda x: captured.add_(x), verify=False)
    function(x)
    with side.borrow(captured)[1], refused(TypeError, "MUTATING_BORROW"):
        function(x)
    with side.borrow(x, mutable=True)[1], refused(TypeError, "BORROWED"):
        function(x)
    captured.drop()
    with refused(TypeError, "DROPPED"):
        function(x)


def test_an_argument_cannot_be_dropped_or_reshaped(mesh):
    for body in (lambda x: x.drop(), lambda x: x.unsqueeze_(0)):
        x = torch.ones(9)
        with refused(RuntimeError, "compile cannot"):
            monarch.compile(body)(x)


def test_a_tensor_that_escapes_is_dropped(mesh):
    escaped, x = [], torch.ones(9)
    monarch.compile(lambda x: escaped.extend([x + 1, x[0]]))(x)
    assert [it.dropped for it in (*escaped, x)] == [True, True, False]


@pytest.mark.parametrize(
    "body",
    [
        lambda x, n: x + n,
        lambda x, n: x.sin() if n else x.cos(),
        lambda x, n: x + torch.tensor([n] * 9),
        lambda x, n: (x, n),
        lambda x, n: x.add_(1).add_(1) if n else x.add_(1),
    ],
)
def test_verify_notices_a_function_that_diverges(mesh, body):
    numbers, x = iter(range(9)), torch.ones(9)
    function = monarch.compile(lambda x: body(x, next(numbers)))
    function(x)
    with refused(RuntimeError, "diverges"):
        function(x)


def test_streams_transfers_and_functions_replay(mesh):
    group = mesh.process_group("gpus")
    size = monarch.remote(lambda x, group: x * group.size())

    @monarch.compile
    def function(x):
        lent, borrow = side.borrow(x, mutable=True)
        with borrow, side.activate():
            lent.add_(1)
        return size(x, group).slice_mesh(gpus=1).to_mesh(mesh, side)

    x = ranks(mesh)
    results = [function(x) for _ in range(3)]
    with side.activate():
        assert [values(it) for it in results] == [[n, n, n + 4, n + 4] for n in (4, 6, 8)]


def test_one_failure_fails_all_outputs_of_that_replay(mesh):
    function = monarch.compile(lambda x: (fail_on(x, 13), x + 1))  # the recorded op
    results = [function(ranks(mesh) + n) for n in (0, 0, 10, 0)]
    for output in results[2]:
        error = failure_of(output)
        assert (error.rank, error.controller_frames[-1].line[-17:]) == (3, "# the recorded op")
    assert values(results[3][0]) == [0, 1, 2, 3]


def test_nested_it_just_calls_the_function(mesh):
    inner, runs = counted(lambda x: x + 1)
    outer = monarch.compile(lambda x: inner(inner(x)), verify=False)
    x = outer(outer(torch.zeros(9)))
    with coalescing():
        x = inner(x)
    assert (value(x[0]), len(runs)) == (5, 3)

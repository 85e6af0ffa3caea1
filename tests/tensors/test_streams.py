import gc

import pytest
import torch

import monarch
from monarch import Stream

from .support import ALL, fail_on, failure_of, ranks, refused, value, values

side = Stream("side")


def busy(x):
    """Adds 1, a long way down the active stream's queue."""
    for _ in range(64):
        x.add_(1 / 64)


def test_activation_is_like_a_meshs(mesh):
    assert torch.ones(1).stream.name == "main"
    side.activate()
    try:
        with Stream("inner").activate():
            assert torch.ones(1).stream.name == "inner"
        with mesh.slice(gpus=0).activate():
            assert torch.ones(1).stream is side
    finally:
        side.deactivate()
    assert monarch.get_active_stream().name == "main"


@pytest.mark.parametrize("name", ["other", "main"])
def test_one_stream_may_block_until_another_runs(mesh, tmp_path, name):
    def wait(rank):
        import time

        while not (tmp_path / str(rank.item())).exists():
            time.sleep(0.002)

    def release(rank):
        (tmp_path / str(rank.item())).touch()

    waited = monarch.remote(wait).call(mesh.rank(ALL))
    with Stream(name).activate():
        monarch.remote(release).broadcast(mesh.rank(ALL))
    assert len(waited.result(timeout=60)) == 4


def test_a_borrower_waits_for_the_owner_and_the_owner_for_it(mesh):
    x = torch.zeros(9) + ranks(mesh)
    busy(x)
    lent, borrow = side.borrow(x, mutable=True)
    assert (lent.stream, lent.mesh) == (side, mesh)
    with borrow, side.activate():
        lent.mul_(10)
        busy(lent)
    assert values(x[0]) == [11, 21, 31, 41]


def test_a_later_write_waits_for_the_borrowers_reads(mesh):
    x = torch.ones(9)
    lent, borrow = side.borrow(x)
    with borrow, side.activate():
        busy(torch.zeros(9))
        seen = lent.clone()
    x.zero_()
    with side.activate():
        assert value(seen) == [1] * 9


def test_everyone_reads_and_nobody_writes_until_the_last_borrow_ends(mesh):
    x = torch.ones(2)
    (lent, first), (_, second) = side.borrow(x), Stream("third").borrow(x[0])
    assert value(x + 1) == [2, 2]
    with side.activate():
        assert value(lent + 1) == [2, 2]
        view = lent[0]
        with refused(TypeError, "MUTATING_BORROW"):
            view.zero_()
    first.drop()
    first.drop()
    with refused(TypeError, "MUTATING_BORROW"):
        x.zero_()
    second.drop()
    assert value(x.zero_()) == [0, 0]


def test_a_mutable_borrow_covers_all_views(mesh):
    x = torch.ones(2, 2)
    other_row = x[1]
    _, borrow = side.borrow(x[0], mutable=True)
    with borrow, refused(TypeError, "BORROWED"):
        other_row.sum()


@pytest.mark.parametrize(("first", "second"), [(False, True), (True, True), (True, False)])
def test_conflicting_borrows(mesh, first, second):
    x = torch.ones(2)
    view = x[0]
    with side.borrow(x, mutable=first)[1], refused(RuntimeError):
        Stream("third").borrow(view, mutable=second)


def test_the_end_drops_the_borrowed_tensor_and_its_views(mesh):
    x = torch.ones(2)
    lent, borrow = side.borrow(x)
    with side.activate():
        with borrow:
            view, derived = lent[0], lent + 1
        assert (lent.dropped, view.dropped, x.dropped) == (True, True, False)
        with refused(TypeError, "DROPPED"):
            view + 1
        assert value(derived) == [2, 2]


def test_a_borrow_of_a_borrow(mesh):
    x, third = torch.zeros(9), Stream("third")
    lent, outer = side.borrow(x, mutable=True)
    again, inner = third.borrow(lent, mutable=True)
    with outer, inner, third.activate():
        busy(again)
    assert value(x) == [1] * 9
    lent, outer = side.borrow(x)
    with outer, refused((TypeError, RuntimeError)):
        third.borrow(lent, mutable=True)


def test_a_borrow_keeps_its_memory_alive(mesh):
    lent, borrow = side.borrow(torch.ones(9) * 3)
    with borrow, side.activate():
        assert value(lent) == [3] * 9


def test_a_forgotten_borrow_warns_and_ends(mesh):
    x = torch.ones(9)
    lent, borrow = side.borrow(x, mutable=True)
    with side.activate():
        lent.add_(1)
    cycle = [borrow]
    cycle.append(cycle)
    with pytest.warns(UserWarning, match="never dropped"):
        side.borrow(torch.ones(1))
    del borrow
    with pytest.warns(UserWarning, match="never dropped"):
        del cycle
        gc.collect(1)
    assert value(x) == [2] * 9


def test_collectives_on_two_streams_do_not_mix(mesh):
    x = ranks(mesh)
    with side.activate():
        y = ranks(mesh) * 10
    for _ in range(3):
        x = x.reduce(ALL)
        with side.activate():
            y = y.reduce(ALL)
    assert values(x) == [96] * 4
    with side.activate():
        assert values(y) == [960] * 4


def test_a_failure_flows_into_a_borrow(mesh):
    lent, borrow = side.borrow(fail_on(ranks(mesh), 3))
    with borrow, side.activate():
        assert failure_of(lent + 1).rank == 3


@pytest.mark.parametrize("mutable", [False, True])
def test_a_failure_flows_back_only_from_a_mutable_borrow(mesh, mutable):
    x = ranks(mesh)
    lent, borrow = side.borrow(x, mutable)
    with borrow, side.activate():
        bad = fail_on(lent, 2)
        if mutable:
            lent.copy_(bad)
    if mutable:
        assert failure_of(x).rank == 2
    else:
        assert values(x) == [0, 1, 2, 3]
    with side.activate():
        failure_of(bad)


def test_a_failure_crosses_meshes_and_streams_at_once(mesh):
    with mesh.slice(hosts=0).activate():
        bad = fail_on(ranks(mesh), 1)
    moved = bad.to_mesh(mesh.slice(hosts=1), side)
    with side.activate():
        assert failure_of(moved).rank == 1

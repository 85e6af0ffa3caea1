import os
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import monarch
from monarch import DeviceException, RemoteException, remote
from monarch.actor import proc_mesh
from monarch.sim import Crash, Deadlock, HostLoss, Raise

from .support import ALL, fail_on, failure_of, like_first, points, ranks, value, values


def test_a_failure_on_one_rank_is_raised_from_all_and_every_time(mesh):
    x = ranks(mesh)
    bad = (fail_on(x, 2) + 1).view(1)
    for point in points(mesh) * 2:
        assert failure_of(bad, **point).rank == 2
    assert values(x + 1) == [1, 2, 3, 4]


def test_the_exception_tells_both_sides_of_the_story(mesh):
    bad = fail_on(ranks(mesh), 3, "out of cheese")  # the original op
    error = failure_of(bad * 2)
    assert (type(error.exception), error.exception.args) == (ArithmeticError, ("out of cheese",))
    assert isinstance(error.seq, int)
    assert error.source_actor_id
    assert error.controller_frames[-1].line.endswith("# the original op")
    assert [(it.name, it.line) for it in error.worker_frames] == [
        ("_fail_on", "raise ArithmeticError(message)")
    ]
    assert error.worker_error_string.endswith("ArithmeticError: out of cheese")
    parts = ["rank 3", "# the original op", "in _fail_on", "ArithmeticError: out of cheese"]
    positions = [str(error).index(part) for part in parts]
    assert positions == sorted(positions)
    assert "rank 3" in error.message


def test_a_function_sent_by_value_keeps_its_source(mesh):
    bad = remote(lambda x: {}["absent"], propagate=like_first)(torch.ones(1))
    assert '{}["absent"]' in failure_of(bad).worker_frames[-1].line


def test_an_ordinary_op_can_fail(mesh):
    bad = torch.ones(3, 9)[mesh.rank(ALL).view(1)]
    error = failure_of(bad)
    assert (error.rank, type(error.exception)) == (3, IndexError)


def test_awkward_exceptions_fail_only_their_call(mesh):
    def unpicklable(x):
        raise ValueError("held", threading.Lock())

    x = torch.ones(1)
    assert "held" in str(failure_of(remote(unpicklable, propagate=like_first)(x)))
    assert "SystemExit" in str(failure_of(remote(lambda x: sys.exit(), propagate=like_first)(x)))
    assert value(x) == [1]


def test_the_earliest_cause_wins(mesh):
    x = ranks(mesh)
    first, second = fail_on(x, 3, "first"), fail_on(x, 0, "second")
    assert failure_of(second + first).exception.args == ("first",)
    assert failure_of(second).exception.args == ("second",)


def test_a_failed_write_spoils_every_alias_and_nothing_earlier(mesh):
    x = torch.zeros(2, 9)
    other_row, earlier, fetched = x[1], x + 1, monarch.fetch_shard(x)
    x[0].add_(fail_on(ranks(mesh), 1))
    assert [failure_of(it).rank for it in (x, other_row, x[1, 1], x.zero_())] == [1] * 4
    assert (value(earlier[0, 0]), fetched.result().shape) == (1, (2, 9))


def test_a_function_that_raises_spoils_what_it_declared_to_write(mesh):
    x, read = torch.zeros(9), torch.zeros(9)
    remote(lambda x, y: 1 / 0, propagate=lambda x, y: x.add_(y))(x, read)
    assert isinstance(failure_of(x).exception, ZeroDivisionError)
    assert value(read) == [0] * 9


def test_a_rank_with_a_failed_input_still_joins_collectives(mesh):
    x = ranks(mesh)
    bad = fail_on(x, 1)
    results = [bad.reduce(ALL), bad.reduce("gpus", "stack"), bad.clone().reduce_("hosts")]
    results.append(bad.slice_mesh(gpus=1).to_mesh(mesh))
    results.append(bad.slice_mesh(hosts=0).to_mesh(mesh.slice(hosts=1)))
    assert [failure_of(it).rank for it in results] == [1] * 5
    assert values(x.reduce(ALL)) == [6] * 4


def test_a_failure_is_remembered_through_a_long_run(mesh):
    bad = fail_on(ranks(mesh), 1)
    with mesh.slice(hosts=0, gpus=0).activate():
        x = torch.ones(9)
        for _ in range(3):
            for _ in range(1024):
                x.neg_()
            assert value(x) == [1] * 9
    assert failure_of(bad + 1).rank == 1


def test_exit_raises_a_failure_that_nobody_fetched(mesh):
    fail_on(ranks(mesh), 2)
    assert value(torch.ones(())) == 1
    with pytest.raises(RemoteException, match="rank 2"):
        mesh.exit()
    mesh.exit()


def test_exit_raises_a_failed_fetch_that_nobody_read(mesh):
    monarch.fetch_shard(fail_on(ranks(mesh), 2))
    with pytest.raises(RemoteException, match="rank 2"):
        mesh.exit()


def test_call_raises_while_the_peers_of_a_failed_rank_wait_in_a_collective(simulation):
    def total(x, group):
        if x.item() == 1:
            raise ArithmeticError
        dist.all_reduce(x, group=group)

    mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=2))
    with mesh.activate(), pytest.raises(RemoteException, match="rank 1"):
        remote(total).call(mesh.rank("gpus"), mesh.process_group("gpus")).get()


def test_a_fetch_raises_while_the_peers_of_a_failed_rank_wait_in_a_collective(simulation):
    def total(x, group):
        if x.item() == 1:
            raise ArithmeticError
        dist.all_reduce(x, group=group)
        return x

    mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=2))
    with mesh.activate():
        result = remote(total, propagate=like_first)(mesh.rank("gpus"), mesh.process_group("gpus"))
        assert failure_of(result).rank == 1


def test_a_failed_input_does_not_strand_the_peers_in_a_functions_collective(simulation, mesh):
    def total(x, group):
        dist.all_reduce(x, group=group)
        return x

    bad = fail_on(ranks(mesh), 1)
    assert failure_of(remote(total, propagate=like_first)(bad, mesh.process_group(ALL))).rank == 1
    assert values(ranks(mesh).reduce(ALL)) == [6] * 4


def test_a_mismatched_collective_is_a_deadlock(simulation):
    def lonely(x, group):
        if x.item() == 0:
            dist.all_reduce(x, group=group)

    mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=2))
    with mesh.activate(), pytest.raises(Deadlock, match=r"all_?reduce") as caught:
        remote(lonely).call(mesh.rank("gpus"), mesh.process_group("gpus")).get()
    assert "lonely" in str(caught.value)


@pytest.mark.parametrize("op", [torch.neg, lambda x: x.reduce(ALL)], ids=["op", "reduce"])
def test_the_raise_fault_fails_the_next_op(simulation, mesh, op):
    x = ranks(mesh)
    monarch.inspect(x)
    simulation.inject(Raise(on={"hosts": 1, "gpus": 0}))
    error = failure_of(op(x))
    assert (error.rank, type(error.exception)) == (2, torch.OutOfMemoryError)
    assert len(simulation.fired) == 1
    assert len(values(op(x))) == 4


def die_while_peers_reduce(mesh, device="cpu"):
    x = mesh.rank("gpus").to(device)
    assert value(x.reduce("gpus")) == 1
    remote(lambda x: x.item() and os._exit(7), propagate="inspect")(x)
    pending = [monarch.fetch_shard(x.reduce("gpus")), monarch.fetch_shard(x)]
    for future in pending:
        with pytest.raises(DeviceException, match="code 7") as caught:
            future.result(timeout=60)
    assert not isinstance(caught.value, RemoteException)
    assert "[1]" in caught.value.source_actor_id
    for wait in (lambda: monarch.inspect(x + 1), lambda: remote(abs)(x), mesh.exit):
        with pytest.raises(DeviceException):
            wait()
    mesh.exit()


def test_a_dead_worker_ends_the_engine_and_a_new_one_can_start(isolated_backend, monkeypatch):
    faults = []
    monkeypatch.setattr("monarch.actor.unhandled_fault_hook", faults.append)
    procs = isolated_backend.proc_mesh(gpus=2)
    with procs.activate() as mesh:
        die_while_peers_reduce(mesh)
    with procs.replace_failed().get().activate() as mesh:
        assert values(mesh.rank("gpus").reduce("gpus")) == [1, 1]


@pytest.mark.parametrize("fault", [Crash, HostLoss])
def test_a_loop_that_never_fetches_learns_of_a_loss(simulation, fault):
    with proc_mesh(hosts=2, gpus=1).activate():
        x = torch.ones(9)
        monarch.inspect(x)
        simulation.inject(fault(on={"hosts": 1}))
        with pytest.raises(DeviceException):
            for _ in range(20_000):
                x.neg_()

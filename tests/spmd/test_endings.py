"""How a simulated collective ends: early, on only some ranks, or by NCCL's watchdog."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from monarch.actor import SupervisionError
from monarch.sim import Crash, InCall, Simulation

from .support import each, rank, start


def call_each(ranks, function, *args):
    """Each rank's result, the text of its error, or the signal that killed it."""
    calls = [ranks.slice(gpus=r).step.call_one(function, *args) for r in range(ranks.size())]
    return [getattr(call.exception(), "signal", None) or call.get() for call in calls]


def rooted(kind):
    """Rank 3 is late. Each destroys its tensors as soon as it may."""
    began = time.monotonic()
    time.sleep(10 * (rank() == 3))
    one, rows = torch.tensor([rank() + 1.0]), [torch.tensor([10.0 * r]) for r in range(4)]
    own_rows = rows if rank() == 0 else None
    arguments = {"broadcast": [0], "reduce": [0], "all_reduce": []}.get(kind, [own_rows, 0])
    getattr(dist, kind)(one, *arguments)
    result = torch.cat(rows).tolist() if kind == "gather" and own_rows else one.item()
    for tensor in (one, *rows):
        tensor.fill_(-1).resize_(0)
    return result, time.monotonic() - began < 5


@pytest.mark.parametrize(
    ("kind", "results", "may_leave"),
    [
        ("broadcast", [1, 1, 1, 1], {0, 1, 2}),
        ("scatter", [0, 10, 20, 30], {1, 2}),
        ("gather", [[1, 2, 3, 4], 2, 3, 4], {1, 2}),
        ("reduce", [10, 2, 3, 4], {1, 2}),
        ("all_reduce", [10, 10, 10, 10], set()),
    ],
)
def test_a_rank_leaves_early_only_as_the_data_allows(kind, results, may_leave):
    leavers = []
    with Simulation():
        ranks = start("gloo", gpus=4)
        for _ in range(40):
            values, early = zip(*each(ranks, rooted, kind), strict=True)
            assert list(values) == results
            leavers.append({r for r in range(4) if early[r]})
    assert set().union(*leavers) == may_leave
    assert set() in leavers and {0, 1, 2} not in leavers


def test_an_early_leaver_does_not_overtake_its_own_earlier_collective():
    def chain():
        time.sleep(10 * (rank() == 2))
        first = dist.all_reduce(total := torch.ones(1), async_op=True)
        copy = total if rank() == 0 else torch.zeros(1)
        dist.broadcast(copy, 0)
        first.wait()
        return copy.item()

    with Simulation():
        ranks = start("gloo", gpus=3)
        assert [each(ranks, chain) for _ in range(10)] == [[3, 3, 3]] * 10


def all_reduce(device="cpu", sleep_s=0):
    time.sleep(sleep_s * (rank() == dist.get_world_size() - 1))
    dist.all_reduce(total := torch.tensor([rank() + 1.0], device=device))
    return total.item()


def survivors(pause):
    """Which of them succeed, by seed, when rank 2 dies at that pause: its sleep, or its wait."""
    outcomes = set()
    for seed in range(16):
        with Simulation(seed, faults=[Crash({"gpus": 2}, InCall("step", after=pause))]):
            *results, _ = call_each(start("gloo", gpus=3), all_reduce, "cpu", 1)
        assert all(it == 6 or "Connection closed by peer" in it for it in results)
        outcomes.add(tuple(it == 6 for it in results))
    return outcomes


def test_survivors_disagree_only_if_the_dead_rank_had_taken_part():
    assert survivors(pause=0) == {(False, False)}
    assert survivors(pause=1) == {(False, False), (False, True), (True, False), (True, True)}


def test_a_survivor_that_waits_for_a_root_which_has_given_up_times_out():
    def two_collectives():
        time.sleep(rank() == 2)
        dist.gather(torch.ones(1), [torch.ones(1)] * 3 if rank() == 0 else None, 0)
        dist.broadcast(torch.ones(1), 0)

    endings = set()
    for seed in range(12):
        with Simulation(seed, faults=[Crash({"gpus": 2}, InCall("step"))]):
            endings.add(call_each(start("gloo", gpus=3), two_collectives)[1][:10])
    assert endings == {"Connection", "Timed out "}


def start_nccl(timeout_s=None, **variables):
    ranks = start(gpus=2)
    each(ranks, lambda: os.environ.update(variables) or torch.cuda.set_device(rank()))
    timeout = timeout_s and timedelta(seconds=timeout_s)
    each(ranks, lambda: dist.init_process_group("nccl", timeout=timeout))
    return ranks


def test_after_a_crash_nccl_raises_or_is_silent_until_its_watchdog_ends_the_process(capsys):
    endings = set()
    for seed in range(8):
        with Simulation(seed, faults=[Crash({"gpus": 1}, InCall("step"))]) as sim:
            survivor, _ = call_each(start_nccl(), all_reduce, "cuda", 1)
            endings.add((str(survivor)[:17], round(sim.now)))
    assert endings == {("Connection closed", 0), (str(int(signal.SIGABRT)), 600)}
    assert "NCCL's watchdog ends" in capsys.readouterr().err


def test_the_watchdog_also_ends_a_rank_whose_peer_is_merely_late():
    with Simulation() as sim, pytest.raises(SupervisionError, match="SIGABRT"):
        each(start_nccl(), all_reduce, "cuda", 2000)
    assert sim.now == pytest.approx(600, abs=1)


@pytest.mark.parametrize(
    "variables", [{"TORCH_NCCL_BLOCKING_WAIT": "1"}, {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}]
)
def test_without_the_watchdog_a_timeout_is_an_error(variables):
    with Simulation():
        early, _ = call_each(start_nccl(20, **variables), all_reduce, "cuda", 30)
    assert "Timed out after 20 s in all_reduce" in early

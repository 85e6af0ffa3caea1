"""Breakpoints on the tensor engine's streams. test_relay.py runs that wait on real processes."""

import torch

import monarch
from monarch.actor import debug_client, proc_mesh


def scale(tensor):
    factor = 1
    breakpoint()
    return tensor * factor


def check_that_each_rank_gets_the_terminal(type_in, capsys):
    type_in(*["factor = 3", "where", "c"] * 2)
    with proc_mesh(gpus=2).activate():
        scaled = monarch.remote(scale, propagate=lambda tensor: tensor + 0)(torch.ones(2))
        shards = [monarch.inspect(scaled, hosts=0, gpus=rank).tolist() for rank in (0, 1)]
    assert shards == [[3, 3], [3, 3]]
    output = capsys.readouterr().out
    assert output.count("-> return tensor * factor") == 4 and "stream.py" not in output
    assert output.count("rank 0 is parked") == output.count("rank 1 is parked") == 1


def test_a_wait_for_a_tensor_relays_the_terminal(sim, type_in, capsys):
    debug_client()
    check_that_each_rank_gets_the_terminal(type_in, capsys)


def test_a_simulation_offers_its_console_as_for_any_actor(sim, type_in, capsys):
    check_that_each_rank_gets_the_terminal(type_in, capsys)

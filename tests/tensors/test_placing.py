"""`mesh.replicate` and `mesh.shard`, which bring the script's own tensors to a mesh."""

import collections
import copy

import torch
from torch import nn

import monarch

from .support import assert_close, local, refused, values


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.recur, self.norm = nn.GRU(4, 4), nn.BatchNorm1d(4)
        self.gain = torch.arange(4.0)  # neither a parameter nor a buffer

    def forward(self, tokens):
        return self.head(self.norm(self.recur(self.embed(tokens))[0]) * self.gain)


def test_a_module_trains_as_it_would_have_at_home(idle_mesh):
    def step(model, optimizer, tokens):
        model(tokens).square().mean().backward()
        optimizer.step()
        return dict(model.state_dict())

    model, tokens = Tied(), torch.arange(6)
    twin = copy.deepcopy(model)
    for it in (model, twin):
        it.head(torch.ones(4)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)  # made before the move
    assert idle_mesh.replicate(model) is model
    assert model.head.weight is model.embed.weight
    assert all(isinstance(it, nn.Parameter) and it.mesh == idle_mesh for it in model.parameters())
    with idle_mesh.activate():
        trained = step(model, optimizer, idle_mesh.replicate(tokens))
    expected = step(twin, torch.optim.SGD(twin.parameters(), 0.1), tokens)
    assert_close(monarch.inspect(trained, hosts=1, gpus=1), expected)


def test_tensors_that_share_memory_still_do(mesh):
    with local():
        whole = torch.arange(12.0).view(3, 4)
        tree = {"whole": whole, "parts": [whole.t()[1:], whole.view(torch.int32)], "name": "x"}
    moved = mesh.replicate(tree)
    moved["whole"].add_(1)
    with local():
        whole.add_(1)
    assert moved.pop("name") == tree.pop("name")
    assert_close(monarch.inspect(moved), tree, check_stride=False)
    assert moved["parts"][0].stride() == (1, 4)


def test_each_rank_gets_its_share(idle_mesh):
    rows = torch.arange(8)
    batch = idle_mesh.shard(collections.UserDict(ids=rows, pair=(rows % 2 == 0, "text")))
    assert values(batch["ids"]) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert (values(batch["pair"][0]), batch["pair"][1]) == ([[True, False]] * 4, "text")
    for source in (rows.view(2, 4), idle_mesh.replicate(rows.view(2, 4))):
        columns = values(idle_mesh.shard(source, "gpus", axis=-1))
        assert columns == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]] * 2
        order = values(idle_mesh.shard(source[0], ("gpus", "hosts")))
        assert order == [[0], [2], [1], [3]]
    assert values(idle_mesh.slice(hosts=1).shard(rows[:2]).reduce("gpus")) == [[1], [1]]


def test_both_can_go_to_cuda(simulation, mesh):
    with local():
        layer, x = nn.Linear(2, 1), torch.rand(4, 2)
        expected = layer(x)[2:3].detach()
    y = mesh.replicate(layer, "cuda")(mesh.shard(x, device="cuda"))
    assert y.is_cuda
    assert_close(monarch.inspect(y, hosts=1, gpus=0), expected)
    share = mesh.shard(torch.arange(4), device="cuda")
    assert (share.is_cuda, values(share)) == (True, [[0], [1], [2], [3]])


def test_what_cannot_be_placed_is_refused_before_anything_moves(idle_mesh):
    with idle_mesh.activate():
        there = nn.Linear(2, 2)
    half_loaded = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))
    for error, text, call in [
        (TypeError, "on a mesh already", lambda: idle_mesh.replicate(there)),
        (ValueError, "to_empty", lambda: idle_mesh.replicate(half_loaded)),
        (ValueError, "lazy", lambda: idle_mesh.replicate(nn.LazyLinear(2))),
        (TypeError, "by itself", lambda: idle_mesh.replicate([half_loaded])),
        (ValueError, "not on 'mps'", lambda: idle_mesh.replicate(torch.ones(1), "mps")),
        (NotImplementedError, "sparse", lambda: idle_mesh.replicate(torch.eye(2).to_sparse())),
        (TypeError, "no tensor in the list", lambda: idle_mesh.shard([1, 2, 3, 4])),
        (ValueError, "among 4 ranks", lambda: idle_mesh.shard([torch.ones(4), torch.ones(6)])),
        (ValueError, r"shape \[\]", lambda: idle_mesh.shard(torch.ones(()))),
        (KeyError, "dp", lambda: idle_mesh.shard(torch.ones(4), "dp")),
        (TypeError, "WRONG_MESH", lambda: idle_mesh.slice(hosts=0).shard(there.bias)),
    ]:
        with refused(error, text):
            call()
    assert type(half_loaded[0].weight) is nn.Parameter
    assert idle_mesh.replicate(nn.ReLU()).training

import overlap
import pipeline
import pytest
import torch
from tensors.support import assert_close, local, shards
from torch import nn

import monarch

from .models import WIDTH, Layer
from .test_estimates import events


def test_the_pipelined_transformer_trains_as_it_does_in_one_process(procs):
    losses = pipeline.main(procs, steps=2)  # it compares every loss and weight
    assert losses[1] < losses[0]


def test_the_timeline_shows_reductions_beside_the_backward_pass_only_with_the_generator(tmp_path):
    layers = 4
    overlap.main(tmp_path, gpus=1, layers=layers)

    def read(name):
        ops = [it for it in events(tmp_path / name / "trace_1.json", "X") if it["pid"] == 1]
        backward = [it for it in ops if it["args"]["meta"] == ["backward"]]
        reductions = [it for it in backward if it["name"].startswith("reduce")]
        products = [it for it in backward if "mm" in it["name"].split(".")]
        assert (len(reductions), len(products)) == (layers, 2 * layers - 1)
        assert {it["tid"] for it in reductions}.isdisjoint(it["tid"] for it in products)
        last_product_us = max(it["ts"] + it["dur"] for it in products)
        hidden = sum(it["ts"] + it["dur"] < last_product_us for it in reductions)
        early = sum(it["ts"] < last_product_us - 1 for it in reductions)
        return hidden, early, max(it["ts"] + it["dur"] for it in ops), reductions[0]["dur"]

    *plain, plain_us, reduction_us = read("plain")
    *generator, generator_us, _ = read("generator")
    assert (plain, generator) == ([0, 0], [layers - 1] * 2)
    assert plain_us - generator_us == pytest.approx((layers - 1) * reduction_us, rel=0.01)


def check_averages(mesh, device):
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, device=device) for _ in range(2)))
    with local():
        whole = nn.Sequential(Layer(0).linear, Layer(1).linear)
        whole(torch.tensor([[1.0] * WIDTH, [2.0] * WIDTH])).square().mean().backward()
        weights = [it.tolist() for it in whole.parameters()]
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data.copy_(torch.tensor(weight))
    loss = model(torch.ones(1, WIDTH, device=device) + mesh.rank("gpus")).square().mean()
    overlap.average_gradients(loss, list(model.parameters()), monarch.grad_generator)
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        assert_close(shards(ours.grad), [theirs.grad] * 2)


def test_overlapped_reductions_give_the_whole_batchs_gradients(mesh):
    check_averages(mesh, "cpu")

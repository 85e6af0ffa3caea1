"""Trees of tensors."""

import collections

import pytest
import torch

from monarch.rdma import TensorBuffer
from rdma.support import MIB, route_of_tensors

Pair = collections.namedtuple("Pair", "left right")


def varied(seed):
    generator = torch.Generator().manual_seed(seed)

    def rand(*shape, **options):
        return torch.rand(shape, generator=generator, **options)

    return {
        "plain": rand(3, 4),
        "bfloat16": rand(5).bfloat16(),
        "bool": rand(64) > 0.5,
        "scalar": rand(),
        "empty": rand(0, 2),
        "parameter": torch.nn.Parameter(rand(2)),
        "transposed": rand(3, 4).T,
        "channels last": rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "gaps": rand(6, 8)[1::2, 2::3],
        "one with a stride": rand(4)[1::4],
        "large with gaps": rand(MIB)[::2],
        "conjugate": rand(3, dtype=torch.complex64).conj(),
        "negated": rand(3, dtype=torch.complex64).conj().imag,
    }


def plain(tree):
    return {
        key: value.detach().resolve_conj().resolve_neg().contiguous().clone()
        for key, value in tree.items()
    }


def assert_same(actual, expected):
    torch.testing.assert_close(plain(actual), plain(expected), rtol=0, atol=0)


@pytest.mark.parametrize("layout", [lambda tree: tree, plain], ids=["same strides", "contiguous"])
def test_any_dtype_and_strides_go_both_ways(owner, layout):
    buffer, local = owner.lend(lambda: varied(0), TensorBuffer), layout(varied(1))
    assert buffer.read_into(local).get() == buffer.size() == sum(t.nbytes for t in local.values())
    assert_same(local, varied(0))
    buffer.write_from(layout(varied(2))).get()
    assert_same(owner.run(lambda holder: holder.data), varied(2))
    assert_same(buffer.read().get(), varied(2))


def test_the_gaps_of_a_strided_tensor_are_left_alone(owner):
    buffer = owner.lend(lambda: torch.arange(6), lambda data: TensorBuffer(data[1::2]))
    local = torch.full((6,), -1)
    buffer.read_into(local[::2]).get()
    assert local.tolist() == [1, -1, 3, -1, 5, -1]
    buffer.write_from(local[1::2]).get()
    assert owner.run(lambda holder: holder.data.tolist()) == [0, -1, 2, -1, 4, -1]


def test_a_model_with_tied_weights_is_live(route, owner):
    def tied():
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        model[1].weight = model[0].weight
        return model

    buffer, ours = owner.lend(tied, lambda model: TensorBuffer(model.state_dict())), tied()
    assert buffer.backend == route_of_tensors(route)
    owner.run(lambda holder: holder.data[0].weight.detach().fill_(3))
    buffer.read_into(ours.state_dict()).get()
    assert ours[0].weight is ours[1].weight
    assert (ours[1].weight == 3).all()
    ours = tied()
    buffer.write_from(ours.state_dict()).get()
    assert_same(owner.run(lambda holder: holder.data.state_dict()), ours.state_dict())


def test_read_gives_an_independent_tree_with_its_other_leaves(owner):
    buffer = owner.lend(
        lambda: {"step": 7, "tags": {"a"}, 0: [None, Pair(torch.ones(2), "text")]}, TensorBuffer
    )
    first = buffer.read().get()
    first["tags"].add("b")
    first[0][1].left.zero_()
    second = buffer.read().get()
    assert (second["step"], second["tags"], second[0][0]) == (7, {"a"}, None)
    assert (second[0][1].left.tolist(), second[0][1].right) == ([1, 1], "text")


def test_a_mismatch_is_named_before_any_byte_moves(owner):
    buffer = owner.lend(lambda: {"a": torch.zeros(2), "b": [torch.zeros(2, 3)]}, TensorBuffer)
    good = torch.ones(2)
    for rest, message in [
        ({}, r"\['b'\]\[0\] is missing"),
        ({"b": [3]}, r"\['b'\]\[0\] .*no tensor"),
        ({"b": [torch.ones(2, 3)], "c": good}, r"\['c'\] is not in"),
        ({"b": [torch.ones(3, 2)]}, r"\['b'\]\[0\] has shape \(3, 2\), not \(2, 3\)"),
        ({"b": [torch.ones(2, 3).int()]}, r"\['b'\]\[0\] has dtype torch.int32, not torch.float32"),
        ({"b": [torch.ones(2, 3).to_sparse()]}, r"\['b'\]\[0\] must be a dense"),
    ]:
        for transfer in buffer.read_into, buffer.write_from:
            with pytest.raises(ValueError, match=message):
                transfer({"a": good, **rest})
    assert good.all()
    assert not buffer.read().get()["a"].any()


def test_an_expanded_tensor_can_only_be_a_source(owner):
    buffer = owner.lend(lambda: torch.arange(2).expand(3, 2), TensorBuffer)
    assert buffer.read().get().tolist() == [[0, 1]] * 3
    with pytest.raises(ValueError, match="expanded"):
        buffer.write_from(torch.zeros(3, 2).long())
    with pytest.raises(ValueError, match="expanded"):
        buffer.read_into(torch.arange(2).expand(3, 2))


def test_a_dropped_tree_refuses_transfers(owner):
    buffer, local = owner.lend(lambda: varied(0), TensorBuffer), varied(1)
    owner.run(lambda holder: holder.buffer.drop().get())
    for future in buffer.read(), buffer.read_into(local), buffer.write_from(local):
        with pytest.raises(RuntimeError, match="dropped"):
            future.get()
    assert_same(local, varied(1))
    assert_same(owner.run(lambda holder: holder.data), varied(0))


def test_a_module_is_refused_with_advice():
    with pytest.raises(ValueError, match="state_dict"):
        TensorBuffer(torch.nn.Linear(1, 1))

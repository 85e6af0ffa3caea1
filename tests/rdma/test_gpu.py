"""CUDA tensors at either end, staged through host memory."""

import warnings

import pytest
import torch
from gpus import ON_GPUS

from monarch.rdma import (
    RDMABuffer,
    RDMAReadTransferWarning,
    RDMAWriteTransferWarning,
    TensorBuffer,
)
from rdma.support import MIB, REAL_ROUTES

pytestmark = pytest.mark.parametrize(
    "route", ["sim", *(pytest.param(it, marks=ON_GPUS) for it in REAL_ROUTES)], indirect=True
)


@pytest.mark.parametrize("size", [8, MIB])
def test_an_owners_cuda_view_is_live(owner, size):
    buffer = owner.lend(
        lambda: torch.zeros(size + 2, device="cuda"), lambda data: RDMABuffer(data[1:-1])
    )
    assert (buffer.size(), buffer.backend) == (4 * size, "tcp")
    owner.run(lambda holder: holder.data.add_(1).numel())
    local = torch.zeros(size)
    buffer.read_into(local).get()
    assert (local == 1).all()
    buffer.write_from(torch.full((size - 1,), 2.0), offset=4).get()
    expected = torch.tensor([1.0, 1.0, *[2.0] * (size - 1), 1.0])
    assert torch.equal(owner.run(lambda holder: holder.data.cpu()), expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_local_cuda_view_is_staged_with_a_warning(owner, device):
    buffer = owner.lend(lambda: torch.arange(4.0, device=device))
    local = torch.full((7,), -1.0, device="cuda")
    with pytest.warns(RDMAReadTransferWarning):
        assert buffer.read_into(local[1:]).get() == 16
    assert local.tolist() == [-1, 0, 1, 2, 3, -1, -1]
    with pytest.warns(RDMAWriteTransferWarning):
        buffer.write_from(local[4:6], offset=4).get()
    assert owner.run(lambda holder: holder.data.tolist()) == [0, 3, -1, 3]
    assert local.tolist() == [-1, 0, 1, 2, 3, -1, -1]


def test_pinned_memory_stays_pinned_and_needs_no_warning(route, owner):
    buffer = owner.lend(lambda: torch.ones(4).pin_memory())
    local = torch.zeros(4).pin_memory()
    with warnings.catch_warnings():
        warnings.simplefilter("error", RDMAReadTransferWarning)
        buffer.read_into(local).get()
    assert local.all()
    assert owner.run(lambda holder: holder.data.is_pinned()) or route == "sim"  # which pins nothing


def test_a_tree_of_strided_cuda_tensors(owner):
    def tree(start):
        grid = torch.arange(start, start + 24, device="cuda").bfloat16().view(4, 6)
        return {"transposed": grid.clone().T, "gaps": grid[::2, 1::2], "host": grid.cpu()}

    buffer, local = owner.lend(lambda: tree(0), TensorBuffer), tree(30)
    with pytest.warns(RDMAReadTransferWarning):
        buffer.read_into(local).get()
    torch.testing.assert_close(local, tree(0), rtol=0, atol=0)
    with pytest.warns(RDMAWriteTransferWarning):
        buffer.write_from(tree(60)).get()
    on_host = {key: tensor.cpu() for key, tensor in tree(60).items()}
    torch.testing.assert_close(buffer.read().get(), on_host, rtol=0, atol=0)

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import monarch

from .support import assert_close, fail_on, local, ranks, value, values

READS = [
    lambda x: (x[3].item(), bool(x[0]), int(x[7]), float(x[1]), complex(x[1]), x.tolist()),
    lambda x: (str(x), f"{x[1]}", f"{x[1]:.3f}", repr(x.long()), str(x.requires_grad_() * 2)),
    lambda x: (torch.equal(x, x), torch.allclose(x, x + 1), 2 in x, [5, 6, 7][x[4].long()]),
    lambda x: (np.asarray(x.cpu()).tolist(), x.cpu().numpy().sum(), x[:0].tolist()),
    lambda x: (x.nonzero().tolist(), x[x > 2].tolist(), x.masked_select(x < 1).tolist()),
    lambda x: [it.tolist() for it in (*torch.where(x > 4), *x.long().unique(return_counts=True))],
    lambda x: (x.long().bincount().tolist(), x.repeat_interleave(x.long()).tolist()),
    lambda x: (
        F.one_hot(x.long()).tolist(),
        x[: x[6].long()].tolist(),
        torch.arange(x[8]).tolist(),
    ),
    lambda x: torch.nonzero(x.view(3, 4), out=x.new_empty(0, dtype=torch.long)).tolist(),
    lambda x: torch.autograd.grad(x.requires_grad_()[x > 2].square().sum(), x)[0].tolist(),
    lambda x: str((x / 0 * 0)[0].item()),
]


def test_reads_give_eagers_answers(mesh):
    for read in READS:
        with monarch.waiting_for_values():
            actual = read(torch.arange(12) / 2)
        with local():
            assert actual == read(torch.arange(12) / 2)


def test_cuda_tensors_are_read_too(simulation, mesh):
    with monarch.waiting_for_values():
        x = torch.arange(12, device="cuda")
        picked = x[x > 9]
        assert (picked.device.type, picked.tolist(), x[5].item()) == ("cuda", [10, 11], 5)
        assert str(picked) == "tensor([10, 11], device='cuda:0')"


def test_ranks_that_disagree_raise_and_are_named(mesh):
    last = ranks(mesh) == 3
    row = torch.arange(20.0) + last
    reads = [last.item, row.tolist, row.nonzero, lambda: bool(last), lambda: print(row)]
    reads += [lambda: row[row > 5], lambda: torch.equal(row, torch.arange(20.0))]
    with monarch.waiting_for_values():
        for read in reads:
            with pytest.raises(RuntimeError, match=r"disagree.*hosts=1, gpus=1.*monarch.inspect"):
                read()


def test_only_the_answer_or_the_shape_must_agree(mesh):
    x = torch.arange(4) + ranks(mesh)
    with monarch.waiting_for_values():
        assert x[1]
        assert values(x[x % 2 == 0]) == [[0, 2], [2, 4], [2, 4], [4, 6]]


def test_a_shape_that_came_from_data_is_not_reused(mesh):
    x = torch.arange(12)
    with monarch.waiting_for_values():
        assert [len(x[x < count]) for count in (3, 5)] == [3, 5]
    with pytest.raises(RuntimeError, match="waiting_for_values"):
        x[x < 3]


def test_the_mode_nests_and_needs_no_active_mesh(mesh):
    with mesh.slice(hosts=1).activate():
        x = torch.ones(12).sum()
    with local():
        mode = monarch.waiting_for_values()
        with monarch.waiting_for_values(False), pytest.raises(RuntimeError, match="inspect"):
            x.item()
        assert (x.item(), x.view(1).nonzero().mesh) == (12, x.mesh)
        mode.deactivate()
    assert repr(x).startswith("monarch.Tensor(")
    with pytest.raises(TypeError, match="True or False"):
        monarch.waiting_for_values(print)


def test_reading_raises_a_failure_of_any_rank(mesh):
    bad = fail_on(ranks(mesh), 2) * 0
    with monarch.waiting_for_values():
        for read in (bad.item, bad.nonzero, bad.expand(2).tolist):
            with pytest.raises(monarch.RemoteException, match="planted"):
                read()


def test_nothing_waits_where_ops_are_held(mesh):
    x = torch.ones(12)
    with monarch.waiting_for_values(), monarch.coalescing():
        assert "[12]" in repr(x)
        for read in (x.tolist, x.nonzero):
            with pytest.raises(NotImplementedError, match="coalescing"):
                read()


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # torch's own has no copy=
def test_a_write_through_numpy_is_refused(mesh):
    with monarch.waiting_for_values():
        for x in (torch.zeros(2), torch.zeros(12)):
            for array in (x.numpy(), np.asarray(x)):
                with pytest.raises(ValueError, match="read-only"):
                    array[0] = 1
            np.array(x)[0] = np.asarray(x, dtype=np.float64)[0] = 1  # copies, as in eager
            assert not any(value(x))


def test_stock_code_that_reads_data_runs(mesh):
    with monarch.waiting_for_values():
        norm = torch.nn.BatchNorm1d(12, momentum=None)
        norm(torch.arange(24.0).view(2, 12))
    with local():
        assert_close(monarch.inspect(norm.running_mean), torch.arange(12.0) + 6)


def test_a_mock_mesh_reads_zeros():
    from monarch._testing import mock_mesh

    with mock_mesh(1, 2).activate(), monarch.waiting_for_values():
        x = torch.rand(12)
        assert (x[0].item(), x.nonzero().shape, torch.equal(x, x)) == (0, (0, 1), True)
    assert torch._C._len_torch_function_stack() == 0

"""Seeds, saved generators and torch's settings, which reach the ranks from the script."""

import contextlib
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from monarch._testing import mock_mesh
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import monarch
from monarch.actor import local_proc_mesh
from monarch.builtins import random as seeds
from monarch.random import get_state, make_deterministic, set_state
from monarch.runtime.proc import context

from .support import ALL, like_first, local, value, values

BOTH_FORMS = pytest.mark.parametrize("reentrant", [False, True])


def block(x):
    return F.dropout(F.dropout(x).sin() + 1)


def gradients_and_next_draw(run, device="cpu"):
    torch.manual_seed(3)
    x = torch.ones(32, device=device, requires_grad=True)
    run(run(x)).sum().backward()
    return x.grad, torch.rand(4, device=device)


def distinct(tensor):
    return len(set(map(str, values(tensor))))


@pytest.fixture
def unseeded(mesh):
    """The procs may have served other tests."""
    seeds.seed_remote()
    return mesh


@BOTH_FORMS
def test_a_checkpoint_with_dropout_gives_eagers_gradients(unseeded, reentrant):
    plain = gradients_and_next_draw(block)
    saving = gradients_and_next_draw(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    assert [*map(values, saving)] == [*map(values, plain)]
    with local():
        assert value(saving[0]) == gradients_and_next_draw(block)[0].tolist()


@BOTH_FORMS
def test_a_checkpoint_of_cuda_tensors_does_too(simulation, mesh, reentrant):
    plain = gradients_and_next_draw(block, "cuda")
    saving = gradients_and_next_draw(
        lambda x: checkpoint(block, x, use_reentrant=reentrant), "cuda"
    )
    assert [*map(values, saving)] == [*map(values, plain)]
    assert distinct(saving[0]) == 4


@pytest.mark.parametrize("form", ["reentrant", "not", "selective"])
def test_a_checkpoint_of_cuda_tensors_needs_no_gpu_in_the_script(form):
    """A simulated script would have simulated GPUs, so this one is not."""
    selective = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    options = {"context_fn": selective} if form == "selective" else {}

    def attend(x):
        return block(F.scaled_dot_product_attention(x, x, x @ weight, dropout_p=0.5))

    with mock_mesh(1, 1).activate():
        x = torch.ones(1, 1, 4, 4, device="cuda", requires_grad=True)
        weight = torch.ones(4, 4, device="cuda", requires_grad=True)
        with torch.autocast("cuda", torch.bfloat16):
            y = checkpoint(attend, x, use_reentrant=form == "reentrant", **options)
        y.sum().backward()
    assert (y.dtype, x.grad.dtype, weight.grad.is_cuda) == (torch.bfloat16, torch.float32, True)


@BOTH_FORMS
def test_a_checkpoint_needs_no_active_mesh_and_nests(idle_mesh, reentrant):
    def outer(x):
        return F.dropout(checkpoint(F.dropout, x, use_reentrant=reentrant))

    with idle_mesh.slice(hosts=1).activate():
        x = torch.ones(64, requires_grad=True)
    y = checkpoint(outer, x, use_reentrant=reentrant)
    y.sum().backward()
    assert values(x.grad) == values(y)


def test_a_checkpoint_repeats_what_a_remote_function_drew(mesh):
    noise = monarch.remote(torch.rand_like, propagate=like_first)
    x = torch.ones(16, requires_grad=True)
    y = checkpoint(lambda x: x * noise(x.detach()), x, use_reentrant=False)
    y.sum().backward()
    assert values(x.grad) == values(y)


def test_a_compiled_checkpoint_draws_anew_at_each_replay(mesh):
    x = torch.ones(64, requires_grad=True)

    @monarch.compile
    def step():
        y = checkpoint(F.dropout, x, use_reentrant=False)
        return y.detach(), torch.autograd.grad(y.sum(), x)[0]

    def three_steps():
        return [[*map(values, step())] for _ in range(3)]

    with torch.random.fork_rng():
        first = three_steps()
    assert all(y == grad for y, grad in first)
    assert first[0] != first[1] != first[2]
    with torch.random.fork_rng():
        assert three_steps() == first
    assert three_steps() == first


def test_restoring_the_workers_by_hand_still_works(mesh):
    def same_randomness():
        at_forward = get_state()

        @contextlib.contextmanager
        def again():
            now = get_state()
            set_state(at_forward)
            try:
                yield
            finally:
                set_state(now)

        return contextlib.nullcontext(), again()

    x = torch.ones(64, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=False, context_fn=same_randomness)
    y.sum().backward()
    assert values(x.grad) == values(y)


def test_a_seed_repeats_draws_and_ranks_still_differ(unseeded):
    def draw(seed):
        torch.manual_seed(seed)
        return [tuple(it) for it in values(torch.rand(4))]

    first, other = draw(0), draw(1)
    assert draw(0) == first
    assert len({*first, *other}) == 8


def test_ranks_with_generators_of_their_own_do_not_warn(mesh):
    assert on_ranks(lambda: context.running().proc.backend.shares_process) == {False}


def test_a_seed_reaches_only_the_active_ranks(mesh):
    before = get_state()
    expected = values(torch.rand(4))
    set_state(before)
    with local():
        torch.manual_seed(0)
    with mesh.slice(hosts=1).activate():
        torch.manual_seed(0)
    assert [a == b for a, b in zip(values(torch.rand(4)), expected, strict=True)] == [1, 1, 0, 0]


def test_ranks_that_were_seeded_alike_stay_alike(mesh):
    torch.manual_seed(7)
    seeds.set_manual_seed_remote(7)
    expected = values(torch.rand(4))
    torch.manual_seed(7)
    assert values(torch.rand(4)) == expected
    seeds.set_manual_seed_remote(7, mesh.rank("hosts"))
    for seed in (1, 2):
        torch.manual_seed(seed)
        assert distinct(torch.rand(4)) == 2
    seeds.set_manual_seed_remote(7, mesh.rank(ALL))
    torch.manual_seed(1)
    assert distinct(torch.rand(4)) == 4


@pytest.mark.filterwarnings("ignore:.*repeatable")
def test_ranks_that_are_threads_warn_of_their_shared_generator():
    procs = local_proc_mesh(gpus=2)
    with procs.activate() as mesh, pytest.warns(UserWarning, match="share one random generator"):
        x = torch.ones(9, requires_grad=True)
        checkpoint(F.dropout, x, use_reentrant=False).sum().backward()
        mesh.exit()
    procs.stop().get()


def on_ranks(function):
    return set(monarch.remote(function).call().get().values())


def test_deterministic_algorithms_reach_the_ranks_in_order(mesh):
    x, index = torch.zeros(9), torch.zeros(9, dtype=torch.long)
    before = x.put(index, x)
    torch.use_deterministic_algorithms(True)
    try:
        during = x.put(index, x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert value(before) == value(x.put(index, x)) == [0] * 9
    with pytest.raises(monarch.RemoteException, match="deterministic implementation"):
        value(during)


def test_a_setting_from_before_the_activation_reaches_the_ranks(idle_mesh):
    for wanted in (True, False):
        torch.use_deterministic_algorithms(wanted, warn_only=wanted)
        with idle_mesh.slice(gpus=0).activate(), idle_mesh.activate():
            assert on_ranks(torch.is_deterministic_algorithms_warn_only_enabled) == {wanted}


def test_a_setting_that_the_script_leaves_alone_stays(mesh):
    make_deterministic()
    with mesh.activate(), torch.backends.cudnn.flags(enabled=True):
        assert on_ranks(torch.are_deterministic_algorithms_enabled) == {True}
    torch.use_deterministic_algorithms(False)
    assert on_ranks(torch.are_deterministic_algorithms_enabled) == {False}


def test_precision_reaches_the_ranks_by_each_way_of_setting_it(mesh):
    def read():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        reduces = matmul.allow_bf16_reduced_precision_reduction
        return torch.get_float32_matmul_precision(), reduces, cudnn.allow_tf32, cudnn.benchmark

    try:
        torch.set_float32_matmul_precision("medium")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        assert on_ranks(read) == {("medium", False, False, True)}
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_tf32 = True
        assert on_ranks(read) == {("high", False, False, True)}
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
        torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = False
    assert on_ranks(read) == {("highest", True, True, False)}


@pytest.mark.long
def test_we_know_torchs_defaults():
    """Or an activation would overwrite what a bootstrap had set."""
    code = (
        "from monarch.tensor_engine._wire.settings import SETTINGS, current\n"
        "assert current() == {name: it.default for name, it in SETTINGS.items()}, current()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)

import collections
import functools

import pytest
import torch
import torch.distributed as dist
from monarch.common.remote import remote_identity

import monarch
from monarch import remote
from monarch.actor import Channel, send

from .support import ALL, fail_on, failure_of, like_first, ranks, refused, value, values

Pair = collections.namedtuple("Pair", "left right")


@remote
def doubled(x):
    return x * 2


@remote(propagate=like_first)
def tripled(x):
    return x * 3


def logged(folder, rank, *_):
    """Leaves one byte in its rank's file for each run."""
    with (folder / str(rank.item())).open("a") as file:
        file.write(".")
    return rank + 1


def runs(folder):
    monarch.inspect(None)
    paths = [folder / str(rank) for rank in range(4)]
    return [len(path.read_text()) if path.exists() else 0 for path in paths]


def test_every_form_of_target(mesh):
    x, factor = ranks(mesh), 2
    for function in (
        doubled,
        doubled.rref,
        remote(doubled),
        remote(lambda t: t * factor),
        remote(f"{__name__}.doubled"),
        remote(functools.partial(torch.mul, other=2)),
    ):
        assert values(function(x)) == [0, 2, 4, 6]
    assert values(tripled(x)) == [0, 3, 6, 9]
    assert values(remote(torch.ops.aten.neg.default)(x)) == [0, -1, -2, -3]
    assert values(remote("torch.nn.functional.relu")(x - 2)) == [0, 0, 0, 1]
    assert values(remote_identity(x)) == [0, 1, 2, 3]


def test_a_dotted_name_is_imported_only_on_workers(mesh):
    missing = remote("no_such_module.f", propagate=like_first)(torch.ones(1))
    assert isinstance(failure_of(missing).exception, ImportError)


def test_a_function_needs_a_mesh_or_a_tensor(idle_mesh):
    with refused(TypeError):
        doubled(1)
    with idle_mesh.activate():
        x = torch.ones(())
    assert values(doubled(x)) == [2] * 4


def test_bad_definitions():
    with pytest.raises(TypeError):
        remote(5)
    with pytest.raises(ValueError, match="propagate"):
        remote(len, propagate="guess")


def test_arguments_and_results_are_trees(mesh):
    def function(tree, *, scale):
        return {"pair": Pair(tree["a"][0] * scale, "text"), "n": [tree["a"][1], torch.zeros(2)]}

    for propagate in (None, function):
        result = remote(function, propagate=propagate)({"a": (ranks(mesh), 7)}, scale=2)
        assert values(result["pair"].left) == [0, 2, 4, 6]
        assert (result["pair"].right, result["n"][0], value(result["n"][1])) == ("text", 7, [0, 0])


def test_arguments_are_taken_as_of_the_call(mesh):
    numbers = [1]
    result = remote(lambda x, ns: x * ns[0], propagate=like_first)(torch.ones(()), numbers)
    numbers[0] = 2
    assert value(result) == 1


def test_a_mesh_argument_tells_each_rank_its_place(mesh):
    def place(mesh):
        return [(it.rank, it.size, list(it.members)) for it in map(mesh.dims.get, ALL)]

    assert remote(place).call(mesh).get().item(hosts=1, gpus=0) == [(1, 2, [0, 2]), (0, 2, [2, 3])]


def test_a_propagators_plain_leaves_are_the_result(mesh):
    _, word = remote(lambda x: (x, "worker"), propagate=lambda x: (x + 1, "guess"))(torch.ones(1))
    assert word == "guess"


@pytest.mark.parametrize("propagate", [None, lambda x: (x, x[1])], ids=["cached", "callable"])
def test_results_may_alias_arguments(mesh, propagate):
    x = torch.zeros(2, 9)
    same, row = remote(lambda x: (x, x[1]), propagate=propagate)(x)
    row.add_(1)
    assert value(x[:, 0]) == value(same[:, 0]) == [0, 1]
    row.drop()
    assert x.dropped


def test_a_result_declared_fresh_is_fresh(mesh):
    x = torch.zeros(9)
    result = remote(lambda x: x, propagate=like_first)(x)
    result.add_(1)
    assert value(x) == [0] * 9


def test_a_result_gets_the_strides_predicted(mesh):
    x = torch.arange(12.0).view(3, 4)
    turned = remote(lambda x: (x + 0).t(), propagate=lambda x: x.new_empty(4, 3))(x)
    assert value(turned.view(-1)[:4]) == [0, 4, 8, 1]
    tail = remote(lambda x: (x + 0)[1:], propagate=lambda x: x.new_empty(2, 4))(x)
    assert value(tail.as_strided((2,), (1,), 0)) == [4, 5]


def test_a_wrong_prediction_fails_the_call_and_names_both(mesh):
    x = torch.ones(3)
    for function, named in [
        (lambda x: x[:2], r"float32[2]"),
        (lambda x: x.long(), "int64"),
        (lambda x: None, "no tensor"),
    ]:
        message = str(failure_of(remote(function, propagate=like_first)(x)).exception)
        assert "float32[3]" in message
        assert named in message


def test_a_propagator_that_raises_sends_nothing(mesh):
    x = torch.ones(3)
    with refused(RuntimeError):
        remote(lambda x: x, propagate=lambda x: x.add_(1).view(2))(x)
    assert value(x) == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:.*requires grad")
def test_cached_mode_runs_once_more_on_rank_0_for_each_new_form(mesh, tmp_path):
    function, rank = remote(logged), mesh.rank(ALL)
    x = torch.ones(2, 2)
    first, second = function(tmp_path, rank, x), function(tmp_path, rank, x + 1)
    assert runs(tmp_path) == [3, 2, 2, 2]
    first.zero_()
    assert values(second) == [1, 2, 3, 4]
    forms = [x.t(), x.double(), x[0], x.clone().requires_grad_(), [x], 1, 1.0, True]
    forms += [(x, x + 1), (x, x.view(2, 2))]
    for form in forms * 2:
        function(tmp_path, rank, form)
    assert runs(tmp_path) == [3 + 3 * len(forms), *[2 + 2 * len(forms)] * 3]


def test_the_trial_leaves_no_trace_on_its_arguments(mesh):
    x = torch.zeros(9)
    remote(lambda x: x.add_(1))(x)
    assert values(x) == [[1] * 9] * 4


def test_an_error_in_the_trial_raises_at_the_call(mesh):
    with pytest.raises(monarch.RemoteException, match="ZeroDivisionError"):
        remote(lambda x: 1 / 0)(torch.ones(1))


def test_inspect_returns_none_and_mocked_is_refused(mesh, tmp_path):
    rank = mesh.rank(ALL)
    assert remote(logged, propagate="inspect")(tmp_path, rank) is None
    mocked = remote(logged, propagate="mocked")
    with refused(NotImplementedError):
        mocked(tmp_path, rank)
    assert runs(tmp_path) == [1] * 4


def test_a_functions_torch_settings_do_not_reach_later_ops(mesh):
    def meddle():
        torch.set_grad_enabled(True)
        torch.autocast("cpu").__enter__()

    remote(meddle).broadcast()
    x = torch.full((9, 1), 1.001)
    assert value(x @ torch.ones(1, 1)) == value(x)


def test_call_gives_a_value_mesh_over_the_active_mesh(mesh):
    x, item = ranks(mesh), remote(torch.Tensor.item)
    assert item.call(x).get().values() == [0, 1, 2, 3]
    with mesh.slice(gpus=1).activate():
        half = item.call(x).get()
    assert (dict(half.sizes), half.item(hosts=1)) == ({"hosts": 2}, 3)
    assert sorted(future.get() for future in item.stream(x)) == [0, 1, 2, 3]


def test_call_one_and_choose_run_on_one_rank(mesh, tmp_path):
    function, rank = remote(logged), mesh.rank(ALL)
    with refused(ValueError):
        function.call_one(tmp_path, rank)
    with mesh.slice(hosts=1, gpus=0).activate():
        assert function.call_one(tmp_path, rank).get().item() == 3
    assert runs(tmp_path) == [0, 0, 1, 0]
    chosen = {function.choose(tmp_path, rank).get().item() for _ in range(20)}
    assert sum(runs(tmp_path)) == 21
    assert len(chosen) > 1


def test_broadcast_runs_on_the_active_slice(mesh, tmp_path):
    rank = mesh.rank(ALL)
    with mesh.slice(hosts=1).activate():
        assert remote(logged).broadcast(tmp_path, rank) is None
    assert runs(tmp_path) == [0, 0, 1, 1]


def test_adverbs_need_the_tensors_mesh_or_a_slice_of_it(mesh):
    with mesh.slice(hosts=0).activate():
        x = torch.ones(1)
    for active in (mesh, mesh.slice(hosts=1), monarch.no_mesh):
        for adverb in (doubled.call, doubled.choose, doubled.stream, doubled.broadcast):
            for _ in range(4):
                with active.activate(), refused(ValueError):
                    adverb(x)


def test_a_returned_exception_is_a_value(mesh):
    result = remote(lambda: KeyError("just a value")).call().get()
    assert [type(it) for it in result.values()] == [KeyError] * 4


def test_adverbs_raise_a_failure_of_any_rank(mesh):
    invert = remote(lambda x: 1 / (x.item() - 2))
    assert invert.call(ranks(mesh)).exception().rank == 2
    outcomes = [future.exception() for future in invert.stream(ranks(mesh))]
    assert [it.rank for it in outcomes if it] == [2]
    bad = fail_on(ranks(mesh), 3)
    assert [future.exception().rank for future in doubled.stream(bad)] == [3] * 4


def test_a_result_that_cannot_travel_fails_its_call_alone(mesh):
    with pytest.raises(monarch.RemoteException, match="pickle"):
        remote(lambda: (n for n in ())).call().get()
    assert value(torch.ones(())) == 1


def test_call_on_shard_and_fetch(mesh, tmp_path):
    rank, shard = mesh.rank(ALL), {"hosts": 1, "gpus": 1}
    assert monarch.call_on_shard_and_fetch(logged, tmp_path, rank, shard=shard).get().item() == 4
    assert remote(logged).call_on_shard_and_fetch(tmp_path, rank=rank).get().item() == 1
    assert runs(tmp_path) == [1, 0, 0, 1]


def test_a_process_group_has_the_ranks_along_its_dims(mesh):
    def gather(x, group):
        parts = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x, group=group)
        return torch.stack([*parts, x.new_full((), dist.get_rank(group))])

    group, x = mesh.process_group("hosts"), ranks(mesh)
    assert (group.dims, group.size(), group.dropped) == (("hosts",), 2, False)
    assert values(remote(gather)(x, group)) == [[0, 2, 0], [1, 3, 0], [0, 2, 1], [1, 3, 1]]
    everyone = mesh.process_group(("gpus", "hosts"))
    assert value(remote(gather)(x, everyone), hosts=0, gpus=1) == [0, 1, 2, 3, 1]
    with mesh.slice(gpus=1).activate():
        assert values(remote(gather)(ranks(mesh), group)) == [[1, 3, 0], [1, 3, 1]]
    group.drop()
    group.drop()
    assert group.dropped
    with refused(TypeError, "DROPPED"):
        remote(gather)(x, group)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # the older name works on every torch
def test_every_collective_is_inert_in_a_trial(mesh):
    def everything(x, group):
        peer = 1 - group.rank()
        dist.barrier(group)
        dist.all_reduce(x, group=group)
        dist.broadcast(x, src=dist.get_global_rank(group, 0), group=group)
        dist.all_to_all_single(torch.empty_like(x), x, group=group)
        dist.reduce_scatter_tensor(x.new_empty(1), x, group=group)
        received = torch.empty_like(x)
        sending = dist.isend(x + group.rank(), group=group, group_dst=peer)
        dist.recv(received, group=group, group_src=peer)
        sending.wait()
        return received

    result = remote(everything)(torch.ones(2), mesh.process_group("gpus"))
    assert values(result) == [[3, 3], [2, 2]] * 2


def test_ddp_runs_over_a_process_group(simulation, mesh):
    def gradient(x, group):
        model = torch.nn.parallel.DistributedDataParallel(
            torch.nn.Linear(1, 1), process_group=group
        )
        model(x.view(1)).backward()
        return model.module.weight.grad.item()

    result = remote(gradient).call(ranks(mesh), mesh.process_group("gpus")).get()
    assert result.values() == [0.5, 0.5, 2.5, 2.5]


def test_send_takes_a_remote_function(mesh):
    def of_rank(rank, fails=False):
        return 1 // 0 if fails else int(rank)

    function, count = monarch.remote(of_rank, propagate="inspect"), len(mesh)
    port, receiver = Channel.open_ranked()
    rank = mesh.rank(mesh.names)
    send(function, (rank,), {})
    send(function, (rank,), {}, port)
    send(function, (rank,), {}, port, selection=1)
    send(function, (rank,), {"fails": True}, port, selection="choose")
    replies = [receiver.recv().get() for _ in range(count + 1)]
    assert replies == [(at, at) for at in [*range(count), 1]]
    with pytest.raises(monarch.RemoteException, match="ZeroDivisionError"):
        receiver.recv().get()
    first = {mesh.names[0]: 0}
    assert mesh(**first) == mesh.slice(**first)

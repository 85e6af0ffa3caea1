from types import SimpleNamespace

import pytest
import torch
from monarch._testing import mock_mesh
from tensors.support import assert_close, failure_of, refused
from torch import nn
from torch.nn.functional import l1_loss, mse_loss

import monarch
from monarch import Stream, inspect, remote
from monarch.actor import proc_mesh
from monarch.opaque_module import OpaqueModule
from monarch.opaque_object import OpaqueObject
from monarch.parallel import PipelineParallelism, get_parameter_udf

from .models import WIDTH, Layer, seeded, sgd

KINDS = ("module", "opaque", "ref")
MAIN, P2P = monarch.get_active_stream(), Stream("p2p")
CONFIG = SimpleNamespace(
    weight_decay=0.01, learning_rate=0.5, beta1=0.9, beta2=0, device_type="cpu", optimizer="sgd"
)


def split(mesh):
    return [mesh.slice(gpus=index) for index in range(mesh.sizes["gpus"])]


def batch(size=4, seed=0):
    return torch.randn(2, size, WIDTH, generator=torch.Generator().manual_seed(seed)).unbind()


def layer(kind, mesh, seed, stream=MAIN, **options):
    if kind == "module":
        return Layer(seed, **options)
    with mesh.activate(), stream.activate():
        return (OpaqueModule if kind == "opaque" else OpaqueObject)(Layer, seed, **options)


def build(mesh, kinds, *, stream=MAIN, checked=False, device="cpu", **options):
    meshes = split(mesh)
    stages = [
        [layer(kind, meshes[n % len(meshes)], n, stream, checked=checked, device=device)]
        for n, kind in enumerate(kinds)
    ]
    pipeline = PipelineParallelism(meshes, stages, stream, P2P, **options)
    pipeline.initialize()
    return pipeline, nn.Sequential(*map(Layer, range(len(kinds))))


def of_two(mesh, *modules, **options):
    return PipelineParallelism(split(mesh), [[it] for it in modules], MAIN, P2P, **options)


def grads(pipeline, **shard):
    def of(module):
        if isinstance(module, OpaqueObject):
            return module.call_method_on_shard_and_fetch("grads", shard=shard).result()
        return inspect([it.grad for it in module.parameters()], **shard)

    with pipeline.compute_stream.activate():
        return [grad.cpu() for (module,) in pipeline.stages for grad in of(module)]


def check_step(pipeline, whole, x, y, loss_fn=mse_loss, device="cpu"):
    loss = pipeline.run(x.to(device), y.to(device))
    expected = loss_fn(whole(x), y)
    expected.backward()
    assert (pipeline.loss is loss) and loss.mesh == pipeline.meshes[-1]
    with pipeline.compute_stream.activate():
        assert_close(inspect(loss), expected.detach())
    assert_close(grads(pipeline), [it.grad for it in whole.parameters()])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("schedule", "depth"),
    [("dora-dfs", 1), ("dora-dfs", 2), ("gpipe", 1), ("gpipe", 2), ("1f1b", 1)],
)
def test_loss_and_gradients_are_the_unsplit_models(idle_mesh, schedule, depth, kind, folder):
    pipeline, whole = build(
        idle_mesh, [kind] * 2 * depth, schedule=schedule, batch_size=8, microbatch_size=2
    )
    check_step(pipeline, whole, *batch(8))
    assert [pipeline.stage_to_rank(n) for n in range(4)] == [0, 1, 0, 1]
    assert list(folder.iterdir()) == []


def test_kinds_mix_on_a_stream_of_their_own_and_gradients_accumulate(idle_mesh):
    pipeline, whole = build(idle_mesh, KINDS * 2, stream=Stream("compute"), batch_size=2)
    for seed in range(2):
        check_step(pipeline, whole, *batch(2, seed))


@pytest.mark.parametrize(("meshes", "stages", "count"), [(1, 3, 2), (3, 6, 1), (3, 6, 5)])
def test_any_number_of_meshes_and_microbatches(simulation, meshes, stages, count):
    mesh = monarch.spawn_tensor_engine(proc_mesh(gpus=meshes))
    check_step(*build(mesh, ["module"] * stages, batch_size=count), *batch(count))
    mesh.exit()


def test_each_replica_of_a_pipeline_takes_its_own_batch(simulation):
    mesh = monarch.spawn_tensor_engine(proc_mesh(hosts=2, gpus=2))
    pipeline, whole = build(mesh, ["module", "ref"])
    with mesh.activate():
        x = torch.ones(4, WIDTH) * mesh.rank("hosts")
        pipeline.run(x, -x)
    for host in range(2):
        whole.zero_grad()
        x = torch.ones(4, WIDTH) * host
        mse_loss(whole(x), -x).backward()
        assert_close(grads(pipeline, hosts=host), [it.grad for it in whole.parameters()])
    mesh.exit()


def test_a_module_made_on_the_whole_mesh_moves_with_its_buffers(simulation, mesh):
    stages = [nn.BatchNorm1d(WIDTH).cuda(), nn.Linear(WIDTH, 1, device="cuda")]
    pipeline = of_two(mesh, *stages, microbatch_size=2)
    pipeline.initialize()
    for module, its_mesh in zip(stages, split(mesh), strict=True):
        places = {(it.mesh, it.device.type) for it in module.state_dict().values()}
        assert places == {(its_mesh, "cuda")}


def test_a_stage_may_change_shape_take_integers_be_frozen_or_work_in_place(idle_mesh):
    def make():
        embed = nn.Embedding(5, 3).requires_grad_(False)
        head = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, WIDTH))
        return seeded(nn.Sequential(nn.Identity(), embed, nn.Linear(3, 6), head), 0)

    stages, whole, x, y = make(), make(), torch.tensor([4, 0, 2, 2]), batch()[1]
    pipeline = of_two(idle_mesh, *stages)
    pipeline.initialize()
    pipeline.run(x, y)
    mse_loss(whole(x), y).backward()
    for ours, theirs in zip(stages.parameters(), whole.parameters(), strict=True):
        assert_close(ours.grad if ours.grad is None else inspect(ours.grad), theirs.grad)


def test_parameters_stay_tied_on_one_mesh_and_cannot_be_tied_across_two(idle_mesh):
    def make():
        stages = nn.Sequential(*map(Layer, range(4)))
        stages[2].linear.weight = stages[0].linear.weight
        return stages

    stages, whole = make(), make()
    with refused(ValueError, r"stages 0 and 1 share 'linear\.weight'"):
        of_two(idle_mesh, stages[0], stages[2]).initialize()
    pipeline = of_two(idle_mesh, *stages)
    pipeline.initialize()
    pipeline.run(*batch())
    mse_loss(whole(batch()[0]), batch()[1]).backward()
    assert_close(inspect(stages[0].linear.weight.grad), whole[0].linear.weight.grad)


def test_a_loss_of_ones_own_and_the_list_of_losses(idle_mesh):
    x, y = batch()
    losses = []
    pipeline, whole = build(
        idle_mesh, ["module"] * 2, loss_fn=nn.L1Loss(reduction="none"), loss_list=losses
    )
    check_step(pipeline, whole, x, y, l1_loss)
    each = list((whole(x) - y).abs().mean(1).detach())
    assert_close(inspect(losses), each)

    with split(idle_mesh)[-1].activate():
        loss_fn, losses = OpaqueObject(nn.L1Loss), OpaqueObject(list)
    pipeline, whole = build(idle_mesh, ["ref"] * 2, loss_fn=loss_fn, loss_list=losses)
    check_step(pipeline, whole, x, y, l1_loss)
    assert_close(losses.call_method_on_shard_and_fetch("copy").result(), each)


@pytest.mark.parametrize("kind", KINDS)
def test_optimizers_train_it_and_its_parameters_can_be_gathered(idle_mesh, kind):
    meshes = split(idle_mesh)
    pipeline = of_two(idle_mesh, *(layer(kind, meshes[n], n) for n in range(2)), batch_size=2)
    optimizers = pipeline.configure_optimizers(CONFIG, sgd)
    pipeline.initialize()
    whole = nn.Sequential(Layer(0), Layer(1))
    optimizers.append(sgd(0.01, 0.5, (0.9, 0), "cpu", "sgd", whole.parameters()))
    for seed in range(2):
        check_step(pipeline, whole, *batch(2, seed))
        for optimizer in optimizers:
            for name in ("step", "zero_grad"):
                if isinstance(optimizer, OpaqueObject):
                    optimizer.call_method(name, "inspect")
                else:
                    getattr(optimizer, name)()
    copies = [layer("ref", meshes[0], seed=9) for _ in whole]
    pipeline.copy_params_to_new_model(copies)
    for copy, expected in zip(copies, whole, strict=True):
        weight = get_parameter_udf(copy, "linear.weight", (WIDTH, WIDTH))
        assert weight.mesh == meshes[0]
        assert_close(inspect(weight), expected.linear.weight.detach())


def test_parameters_are_gathered_into_modules_of_any_kind(idle_mesh):
    pipeline, whole = build(idle_mesh, ["ref", "module"])
    with pipeline.meshes[0].activate():
        copies = [nn.ModuleDict({"linear": nn.Linear(WIDTH, WIDTH)}), OpaqueModule(Layer, 9)]
    pipeline.copy_params_to_new_model(copies)
    copied = inspect([it for copy in copies for it in copy.parameters()])
    assert_close(copied, [it.detach() for it in whole.parameters()])
    with pytest.raises(ValueError, match="2 stages, and 1 refs"):
        pipeline.copy_params_to_new_model(copies[:1])


def test_an_unknown_parameter_or_a_wrong_shape_fails_remotely(mesh):
    module = OpaqueObject(Layer)
    unknown = failure_of(get_parameter_udf(module, "nope", (1,)))
    assert isinstance(unknown.exception, AttributeError) and "nope" in str(unknown)
    assert "[5]" in str(failure_of(get_parameter_udf(module, "linear.bias", (5,))))
    assert get_parameter_udf(OpaqueModule(module), "linear.bias", (WIDTH,)).shape == (WIDTH,)


@pytest.mark.parametrize(
    ("stages", "options", "error", "cause"),
    [
        (2, {"schedule": "zero-bubble"}, ValueError, "'zero-bubble' is not one of dora-dfs, gpipe"),
        (2, {"batch_size": 5, "microbatch_size": 2}, ValueError, "5 does not divide into .* 2"),
        (2, {"microbatch_size": 0}, ValueError, "microbatches of 0"),
        (2, {"batch_size": 4.0}, TypeError, "batch_size must be an int"),
        (2, {"batch_size": 5}, ValueError, "5 microbatches in 2 rounds"),
        (3, {}, ValueError, "3 stages cannot be shared equally among 2"),
        (0, {}, ValueError, "0 stages"),
        (4, {"schedule": "1f1b"}, ValueError, "one stage for each mesh"),
        (2, {"loss_fn": "mse"}, TypeError, "loss_fn must be"),
        (2, {"loss_list": ()}, TypeError, "loss_list must be"),
    ],
)
def test_bad_settings_are_named(stages, options, error, cause):
    mesh = mock_mesh(1, 2).rename(gpu="gpus")
    with pytest.raises(error, match=cause):
        of_two(mesh, *[nn.Identity()] * stages, **options)


def test_bad_stages_and_batches_are_named_and_nothing_is_lost(idle_mesh):
    first = split(idle_mesh)[0]
    with pytest.raises(TypeError, match="stage 1 must be"):
        of_two(idle_mesh, Layer(), torch.tanh)
    with pytest.raises(ValueError, match="stage 1 is opaque and cannot move"):
        of_two(idle_mesh, Layer(), layer("ref", first, 0)).initialize()
    with pytest.raises(ValueError, match=r"stage 0 is opaque .*side"):
        of_two(idle_mesh, layer("opaque", first, 0, Stream("side")), Layer()).initialize()
    with refused(RuntimeError, r"call initialize\(\)"):
        of_two(idle_mesh, Layer(), Layer()).run(*batch())
    pipeline, whole = build(idle_mesh, ["module"] * 2)
    with refused(ValueError, r"y has shape \[3, 4\], and batch_size is 4"):
        pipeline.run(batch()[0], batch(3)[1])
    with refused(TypeError, "x must be a tensor"):
        pipeline.run([1], batch()[1])
    check_step(pipeline, whole, *batch())


@pytest.mark.filterwarnings("error")
def test_an_error_on_the_controller_names_its_action_and_leaves_no_borrow(idle_mesh):
    pipeline = of_two(idle_mesh, Layer(), nn.Linear(WIDTH + 1, WIDTH))
    pipeline.initialize()
    with pytest.raises(RuntimeError, match="in the forward of stage 1, on microbatch 0"):
        pipeline.run(*batch())
    pipeline = of_two(idle_mesh, Layer(), nn.GRU(WIDTH, WIDTH))
    pipeline.initialize()
    with pytest.raises(TypeError, match="must return a tensor, not tuple"):
        pipeline.run(*batch())


@pytest.mark.parametrize("kind", ["opaque", "ref"])
def test_a_failure_in_a_stage_reaches_the_loss_and_the_next_batch_is_sound(idle_mesh, kind):
    pipeline, whole = build(idle_mesh, [kind] * 2, checked=True)
    x, y = batch()
    failure = failure_of(pipeline.run(x.index_fill(0, torch.tensor(2), 1000), y))
    assert (type(failure.exception), failure.rank) == (ArithmeticError, 0)
    for (module,) in pipeline.stages:
        if kind == "ref":
            module.call_method("zero_grad", "inspect")
        for parameter in module.parameters() if kind == "opaque" else ():
            assert "planted" in str(failure_of(parameter.grad))
            parameter.grad = None
    check_step(pipeline, whole, x, y)


def test_a_failure_in_the_backward_of_a_ref_reaches_the_loss(idle_mesh):
    def refuse(_):
        raise ArithmeticError("planted")

    def plant(module):
        module.value.linear.bias.register_hook(refuse)

    pipeline, _ = build(idle_mesh, ["ref"] * 2, batch_size=1)
    remote(plant, propagate="inspect")(pipeline.stages[0][0])
    assert "planted" in str(failure_of(pipeline.run(*batch(1))))


def test_an_opaque_stage_must_keep_its_inputs_shape(idle_mesh):
    with split(idle_mesh)[1].activate():
        narrowing = OpaqueObject(nn.Linear, WIDTH, 3)
    pipeline = of_two(idle_mesh, nn.Identity(), narrowing, batch_size=1)
    message = str(failure_of(pipeline.run(*batch(1))))
    assert "[1, 3]" in message and "[1, 4]" in message


def test_an_opaque_module_need_not_name_its_input(idle_mesh):
    with split(idle_mesh)[1].activate():
        pipeline = of_two(idle_mesh, nn.Identity(), OpaqueModule(nn.Tanh))
    x, y = batch()
    assert_close(inspect(pipeline.run(x, y)), mse_loss(x.tanh(), y))


def test_a_pipeline_on_simulated_gpus(simulation, idle_mesh):
    check_step(*build(idle_mesh, KINDS * 2, device="cuda"), *batch(), device="cuda")

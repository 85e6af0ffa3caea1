"""The one executor that runs every schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch._public import public
from monarch.parallel import _placement, _schedules, _stages
from monarch.parallel._schedules import BACKWARD, FORWARD, Action
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.opaque import OpaqueRef
from monarch.tensor_engine._objects.spawning import spawn_tensor_engine
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._values.borrows import Borrow


@public("monarch.parallel")
class PipelineParallelism:
    """Trains a model whose stages are on different meshes, by passing microbatches through them.

    Args:
        meshes: Views of one proc mesh. Stage i runs on `meshes[i % len(meshes)]`.
        stages: For each stage, a list whose first item is an `nn.Module`, an `OpaqueModule` or an
            `OpaqueRef` to a module. That takes one tensor and returns one.
        compute_stream: The stream that the stages run on.
        p2p_stream: The stream that carries tensors between meshes.
        schedule: The order of forwards and backwards: "dora-dfs", "gpipe" or "1f1b".
        batch_size: The number of rows in a batch.
        microbatch_size: The number of rows in a microbatch.
        loss_fn: Takes the output and the target. It may be an `OpaqueRef` to such a function on the
            last mesh. The default is the mean squared error.
        loss_list: A list, or an `OpaqueRef` to one on the last mesh, to which each microbatch's
            loss is appended.

    Attributes:
        loss: What `run` last returned.
        actions: For each mesh, its `(direction, stage, microbatch)` in order.

    Raises:
        TypeError: An argument or a stage is of the wrong type.
        ValueError: The batch does not divide into microbatches, or the stages among the meshes, or
            the schedule is unknown or does not suit their numbers.
    """

    def __init__(
        self,
        meshes: Sequence[Any],
        stages: Sequence[Any],
        compute_stream: Stream,
        p2p_stream: Stream,
        schedule: str = "dora-dfs",
        batch_size: int = 4,
        microbatch_size: int = 1,
        loss_fn: Any = None,
        loss_list: Any = None,
    ) -> None:
        for name, size in (("batch_size", batch_size), ("microbatch_size", microbatch_size)):
            if not isinstance(size, int):
                raise TypeError(f"{name} must be an int, not {size!r}")
        if not (callable(loss_fn) or isinstance(loss_fn, OpaqueRef | None)):
            raise TypeError(f"loss_fn must be a function or an OpaqueRef to one, not {loss_fn!r}")
        if not isinstance(loss_list, list | OpaqueRef | None):
            raise TypeError(f"loss_list must be a list or an OpaqueRef to one, not {loss_list!r}")
        if microbatch_size < 1 or batch_size < 1 or batch_size % microbatch_size:
            raise ValueError(
                f"a batch of {batch_size} does not divide into microbatches of {microbatch_size}"
            )
        for name, stream in (("compute_stream", compute_stream), ("p2p_stream", p2p_stream)):
            if not isinstance(stream, Stream):
                raise TypeError(f"{name} must be a monarch.Stream, not {stream!r}")
        self.meshes = [
            it if isinstance(it, DeviceMesh) else spawn_tensor_engine(it) for it in meshes
        ]
        self.stages = stages
        self.compute_stream = compute_stream
        self.p2p_stream = p2p_stream
        self.batch_size = batch_size
        self.microbatch_size = microbatch_size
        self.loss_fn = torch.nn.functional.mse_loss if loss_fn is None else loss_fn
        self.loss_list = loss_list
        self.loss: Any = None
        self._count = batch_size // microbatch_size
        self._stages = [_stages.stage_for(index, stage) for index, stage in enumerate(stages)]
        # For each mesh, its (direction, stage, microbatch) in order.
        self.actions = _schedules.actions_by_mesh(schedule, len(meshes), len(stages), self._count)
        self._steps = _schedules.issue_order(self.actions, len(stages))

    def stage_to_rank(self, stage: int) -> int:
        """Finds the mesh that a stage runs on.

        Args:
            stage: The stage's index.

        Returns:
            The mesh's index in `meshes`.
        """
        return stage % len(self.meshes)

    def initialize(self) -> None:
        """Replaces each `nn.Module`'s parameters and buffers with copies on its mesh. Make
        optimizers afterwards.

        Raises:
            ValueError: An opaque stage is not on its mesh and the compute stream, or stages on
                different meshes share a trained parameter.
        """
        _placement.place(self._strays(), self.compute_stream)

    def run(self, x: Any, y: Any) -> Any:
        """Runs one batch forward and backward, and adds its gradients to the parameters'.

        Args:
            x: The inputs: an ordinary tensor, or a Tensor on any view of the same procs.
            y: The targets, likewise.

        Returns:
            The mean of the microbatches' losses, as a Tensor on the last mesh.

        Raises:
            TypeError: `x` or `y` is not a tensor.
            ValueError: One does not have `batch_size` rows.
            RuntimeError: A parameter is not on its mesh, as before `initialize()`.
        """
        for name, batch in (("x", x), ("y", y)):
            if not isinstance(batch, torch.Tensor):
                raise TypeError(f"{name} must be a tensor, not {type(batch).__name__}")
            if batch.shape[:1] != (self.batch_size,):
                raise ValueError(
                    f"{name} has shape {list(batch.shape)}, and batch_size is {self.batch_size}"
                )
        if strays := self._strays():
            raise RuntimeError(
                f"a stage's {strays[0].name!r} is not on its mesh: call initialize(), and make"
                " optimizers after that"
            )
        with self.compute_stream.activate():
            inputs, targets = (
                _placement.move(batch, mesh, self.compute_stream).split(self.microbatch_size)
                for batch, mesh in ((x, self.meshes[0]), (y, self.meshes[-1]))
            )
            run = _Run(self, inputs, targets)
            try:
                for action, is_send in self._steps:
                    with self._mesh(action.stage).activate():
                        (run.send if is_send else run.compute)(action)
            except Exception as error:
                direction, stage, microbatch = action
                way = "forward" if direction == FORWARD else "backward"
                error.add_note(f"in the {way} of stage {stage}, on microbatch {microbatch}")
                raise
            finally:
                run.end_borrows()
            self.loss = run.loss()
        return self.loss

    def configure_optimizers(self, config: Any, fn: Callable[..., Any]) -> list[Any]:
        """Calls `initialize()`, and then makes an optimizer for each stage.

        Args:
            config: An object with the attributes `weight_decay`, `learning_rate`, `beta1`, `beta2`,
                `device_type` and `optimizer`.
            fn: Is called as `fn(weight_decay, learning_rate, (beta1, beta2), device_type,
                optimizer, params)`. For a stage that is an `OpaqueRef`, it runs on the workers; if
                it is a `remote`, its `params` is that ref.

        Returns:
            Each stage's result of `fn`. What a plain function made on the workers is an
            `OpaqueObject`.
        """
        self.initialize()  # or they would hold parameters that are about to be replaced
        betas = (config.beta1, config.beta2)
        options = (config.weight_decay, config.learning_rate, betas, config.device_type)
        optimizers = []
        for index, stage in enumerate(self._stages):
            with self._mesh(index).activate(), self.compute_stream.activate():
                optimizers.append(stage.make_optimizer(fn, (*options, config.optimizer)))
        return optimizers

    def copy_params_to_new_model(self, refs: Sequence[Any]) -> None:
        """Loads each stage's parameters into a module of the same kind on the first mesh.

        Args:
            refs: For each stage, that module, or an `OpaqueRef` to it.

        Raises:
            ValueError: There is not one for each stage.
        """
        if len(refs) != len(self._stages):
            raise ValueError(f"there are {len(self._stages)} stages, and {len(refs)} refs")
        first, stream = self.meshes[0], self.compute_stream
        with first.activate(), stream.activate():
            for stage, ref in zip(self._stages, refs, strict=True):
                named = stage.named_parameters().items()
                moved = {name: _placement.move(value, first, stream) for name, value in named}
                _stages.load_parameters(ref, moved)

    def _strays(self) -> list[_placement.Stray]:
        modules = [stage.module for stage in self._stages]
        meshes = [self._mesh(index) for index in range(len(modules))]
        return _placement.strays(modules, meshes, self.compute_stream)

    def _mesh(self, stage: int) -> DeviceMesh:
        return self.meshes[self.stage_to_rank(stage)]


class _Run:
    """One batch on its way through."""

    def __init__(
        self, pipeline: PipelineParallelism, inputs: Sequence[Any], targets: Sequence[Any]
    ):
        self._losses: list[Any] = []
        self._receipts: list[Any] = []  # each a False, unless the first stage's backward failed
        self._pipeline = pipeline
        self._targets = targets
        self._last = len(pipeline._stages) - 1
        self._arrived = {Action(FORWARD, 0, number): it for number, it in enumerate(inputs)}
        self._made: dict[Action, Any] = {}
        self._backwards: dict[Action, _stages.Backward] = {}
        self._lent: dict[DeviceMesh, list[Borrow]] = {}

    def compute(self, action: Action) -> None:
        pipeline, (direction, stage, microbatch) = self._pipeline, action
        tensor = self._arrived.pop(action)
        if tensor.stream is not pipeline.compute_stream:
            borrowed, borrow = pipeline.compute_stream.borrow(tensor)
            with borrow:
                tensor = borrowed.clone()
        back = action._replace(direction=BACKWARD)
        if direction == BACKWARD:
            made = self._backwards.pop(back)(tensor)
        else:
            made, self._backwards[back] = pipeline._stages[stage].forward(tensor, stage > 0)
        if direction == FORWARD and stage == self._last:
            target, share = self._targets[microbatch], 1 / len(self._targets)
            loss, self._arrived[back] = _stages.loss_and_grad(pipeline.loss_fn, made, target, share)
            self._losses.append(loss)
            _stages.keep_loss(pipeline.loss_list, loss)
        elif direction == FORWARD or stage > 0:
            self._made[action] = made
        elif made is not None:
            self._receipts.append(made)
        # Only now, so that the last send has gone on beside this work.
        for borrow in self._lent.pop(pipeline._mesh(stage), ()):
            borrow.drop()

    def send(self, action: Action) -> None:
        if action not in self._made:
            return
        pipeline, made = self._pipeline, self._made.pop(action)
        onward = action._replace(stage=action.stage + (1 if action.direction == FORWARD else -1))
        target = pipeline._mesh(onward.stage)
        if target == made.mesh:
            self._arrived[onward] = made
            return
        borrowed, borrow = pipeline.p2p_stream.borrow(made)
        self._lent.setdefault(made.mesh, []).append(borrow)
        with pipeline.p2p_stream.activate():
            self._arrived[onward] = borrowed.to_mesh(target)

    def loss(self) -> Any:
        loss = torch.stack(self._losses).mean()
        if self._receipts:
            loss = loss + torch.stack(self._receipts).any().to_mesh(loss.mesh)
        return loss

    def end_borrows(self) -> None:
        for borrows in self._lent.values():
            for borrow in borrows:
                borrow.drop()

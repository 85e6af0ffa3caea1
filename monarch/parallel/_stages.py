"""The kinds of stage. Each runs forward to an output and a function that runs it backward."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch.opaque_module import OpaqueModule
from monarch.opaque_object import OpaqueObject
from monarch.tensor_engine._communication import MeshSliceTensor
from monarch.tensor_engine._dispatch import from_data
from monarch.tensor_engine._mesh import DeviceMesh
from monarch.tensor_engine._opaque import OpaqueRef
from monarch.tensor_engine._propagation import declare_written
from monarch.tensor_engine._remote import Remote, sendable
from monarch.tensor_engine._stream import Stream
from monarch.tensor_engine._tensor import Tensor

Backward = Callable[[Any], Any]  # from the output's gradient to the input's, or None


def move(tensor: Any, mesh: DeviceMesh, stream: Stream) -> Any:
    """From the controller, or from any mesh; from a larger one, each rank keeps its own shard."""
    if not isinstance(tensor, Tensor):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            local, cuda = tensor.detach().cpu(), tensor.is_cuda
        with mesh.activate(), stream.activate():
            return from_data(local, cuda)
    if tensor.mesh == mesh and tensor.stream is stream:
        return tensor.detach()
    source = mesh if tensor.mesh._includes(mesh) else tensor.mesh
    with tensor.stream.activate():
        return MeshSliceTensor(tensor.detach(), source).to_mesh(mesh, stream)


def _apply(module: Any, tensor: Any) -> Any:
    parameters = inspect.signature(getattr(module, "forward", module)).parameters.values()
    by_name = any(it.name == "input_tensor" or it.kind is it.VAR_KEYWORD for it in parameters)
    return module(input_tensor=tensor) if by_name else module(tensor)


def _with_graph(
    function: Callable[[Any], Any], tensor: Any, wants_grad: bool
) -> tuple[Any, Backward]:
    leaf = tensor.detach().requires_grad_(wants_grad and tensor.is_floating_point())
    with torch.enable_grad():
        output = function(leaf)
    if not isinstance(output, torch.Tensor):
        raise TypeError(f"a pipeline's stage must return a tensor, not {type(output).__name__}")

    def backward(grad: Any) -> Any:
        if output.requires_grad:
            output.backward(grad)
        if not wants_grad:
            return None
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad

    return output.detach(), backward


class ModuleStage:
    """An `nn.Module` or an `OpaqueModule`, whose parameters and gradients are Tensors."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def place(self, mesh: DeviceMesh, stream: Stream) -> None:
        if isinstance(self._module, OpaqueModule):
            _require_on(self._module._object, mesh)
            return
        moved: dict[int, tuple[Any, Any]] = {}  # so that tied parameters stay tied
        for part in self._module.modules():
            for table in (part._parameters, part._buffers):
                for name, old in table.items():
                    if old is None or (
                        isinstance(old, Tensor) and (old.mesh, old.stream) == (mesh, stream)
                    ):
                        continue
                    if id(old) not in moved:
                        new = move(old, mesh, stream)
                        if table is part._parameters:
                            new = torch.nn.Parameter(new, old.requires_grad)
                        moved[id(old)] = (old, new)
                    table[name] = moved[id(old)][1]

    def forward(self, tensor: Any, wants_grad: bool) -> tuple[Any, Backward]:
        def run(leaf: Any) -> Any:
            if isinstance(self._module, OpaqueModule):
                return self._module(
                    input_tensor=leaf, propagator=lambda _, input_tensor: input_tensor
                )
            return _apply(self._module, leaf)

        return _with_graph(run, tensor, wants_grad)

    def named_parameters(self) -> dict[str, Any]:
        return dict(self._module.named_parameters())

    def make_optimizer(self, make: Any, options: Sequence[Any]) -> Any:
        return make(*options, list(self._module.parameters()))


class RefStage:
    """A module behind an `OpaqueRef`. Its gradients accumulate on the workers, in `.grad`."""

    def __init__(self, module: OpaqueRef) -> None:
        self._module = module

    def place(self, mesh: DeviceMesh, stream: Stream) -> None:
        _require_on(self._module, mesh)

    def forward(self, tensor: Any, wants_grad: bool) -> tuple[Any, Backward]:
        def predict_backward(module: OpaqueRef, _: object, grad: Any) -> Any:
            declare_written(module)
            return torch.empty_like(grad) if wants_grad else None

        forward = Remote(
            _forward_ref, lambda _, it, __: (torch.empty_like(it), OpaqueRef()), "stage"
        )
        backward = Remote(_backward_ref, predict_backward, "stage backward")
        output, graph = forward(self._module, tensor, wants_grad)
        return output, lambda grad: backward(self._module, graph, grad)

    def named_parameters(self) -> dict[str, Any]:
        return dict(OpaqueModule(self._module).named_parameters())

    def make_optimizer(self, make: Any, options: Sequence[Any]) -> Any:
        if isinstance(make, Remote):
            return make(*options, self._module)
        return OpaqueObject(_make_optimizer, sendable(make), options, self._module)


def stage_for(index: int, stage: Any) -> ModuleStage | RefStage:
    module = stage[0] if isinstance(stage, list | tuple) and stage else stage
    if isinstance(module, OpaqueRef):
        return RefStage(module)
    if isinstance(module, torch.nn.Module | OpaqueModule):
        return ModuleStage(module)
    raise TypeError(f"stage {index} must be [an nn.Module, OpaqueModule or OpaqueRef]: {stage!r}")


def _require_on(ref: OpaqueRef, mesh: DeviceMesh) -> None:
    if ref.mesh != mesh:
        raise ValueError(f"an opaque stage cannot move: it is on {ref.mesh}, and belongs on {mesh}")


def loss_and_grad(loss_fn: Any, output: Any, target: Any, share: float) -> tuple[Any, Any]:
    """The mean loss, and the output's gradient when that is `share` of the whole."""
    if isinstance(loss_fn, OpaqueRef) and isinstance(output, Tensor):
        return _remote_loss(loss_fn, output, target, share)
    function = loss_fn.value if isinstance(loss_fn, OpaqueRef) else loss_fn
    loss, backward = _with_graph(lambda it: function(it, target).mean(), output, True)
    return loss, backward(torch.full_like(loss, share))


def keep_loss(losses: Any, loss: Any) -> None:
    if isinstance(losses, OpaqueRef):
        Remote(_append, "inspect")(losses, loss)
    elif losses is not None:
        losses.append(loss)


def load_parameters(target: Any, parameters: dict[str, Any]) -> None:
    target = target._object if isinstance(target, OpaqueModule) else target
    if isinstance(target, OpaqueRef):
        Remote(_load_into_ref, lambda ref, _: declare_written(ref))(target, parameters)
        return
    with torch.no_grad():
        for name, value in parameters.items():
            target.get_parameter(name).copy_(value)


def get_parameter_udf(module_ref: OpaqueRef, param_name: str, param_shape: Sequence[int]) -> Any:
    """That parameter of a module behind an OpaqueRef, as a Tensor on the same memory."""
    dtype, device = _parameter_type(module_ref, param_name).get()
    get = Remote(_get_parameter, lambda *_: torch.empty(param_shape, dtype=dtype, device=device))
    return get(module_ref, param_name)


# The rest runs on the workers.


def _forward_ref(module: OpaqueRef, tensor: Any, wants_grad: bool) -> tuple[Any, OpaqueRef]:
    output, backward = _with_graph(lambda it: _apply(module.value, it), tensor, wants_grad)
    return output, OpaqueRef(backward)


def _backward_ref(module: OpaqueRef, graph: OpaqueRef, grad: Any) -> Any:
    return graph.value(grad)


def _make_optimizer(make: Any, options: Sequence[Any], module: OpaqueRef) -> Any:
    return make(*options, list(module.value.parameters()))


def _append(losses: OpaqueRef, loss: Any) -> None:
    losses.value.append(loss)


def _load_into_ref(module: OpaqueRef, parameters: dict[str, Any]) -> None:
    load_parameters(module.value, parameters)


def _get_parameter(module: OpaqueRef, name: str) -> Any:
    return module.value.get_parameter(name)


def _type_of_parameter(module: OpaqueRef, name: str) -> tuple[Any, str]:
    found = dict(module.value.named_parameters(remove_duplicate=False)).get(name)
    return (None, "cpu") if found is None else (found.dtype, found.device.type)


_parameter_type = Remote(_type_of_parameter).call_on_shard_and_fetch
_remote_loss = Remote(loss_and_grad, lambda _, it, *__: (it.new_empty(()), torch.empty_like(it)))

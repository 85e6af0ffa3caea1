"""The kinds of stage. Each runs forward to an output and a function that runs it backward."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from monarch.opaque_module import OpaqueModule
from monarch.opaque_object import OpaqueObject
from monarch.parallel._placement import ref_of
from monarch.tensor_engine._calls.propagation import declare_written
from monarch.tensor_engine._calls.remote import Remote, sendable
from monarch.tensor_engine._objects.opaque import OpaqueRef
from monarch.tensor_engine._objects.tensor import Tensor
from monarch.tensor_engine._sending.client import block_on

Backward = Callable[[Any], Any]  # from the output's gradient to the input's, or None


def _wants_position(module: Any) -> bool:
    """A stage gets its input as `input_tensor=`, unless it calls it something else."""
    module = module.value if isinstance(module, OpaqueRef) else module
    parameters = inspect.signature(getattr(module, "forward", module)).parameters
    by_position = any(it.kind < it.KEYWORD_ONLY for it in parameters.values())
    return by_position and "input_tensor" not in parameters


def _apply(module: Any, tensor: Any) -> Any:
    return module(tensor) if _wants_position(module) else module(input_tensor=tensor)


class _Writable(torch.autograd.Function):  # type: ignore[misc]
    """The same memory, but no leaf, so that a stage may begin with an in-place op."""

    @staticmethod
    def forward(ctx: Any, leaf: Any) -> Any:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad


def _with_graph(
    function: Callable[[Any], Any], tensor: Any, wants_grad: bool
) -> tuple[Any, Backward]:
    leaf = tensor.detach().requires_grad_(wants_grad and tensor.is_floating_point())
    with torch.enable_grad():
        output = function(_Writable.apply(leaf))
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
    """An `nn.Module`, whose parameters and gradients become Tensors."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def forward(self, tensor: Any, wants_grad: bool) -> tuple[Any, Backward]:
        return _with_graph(self._call, tensor, wants_grad)

    def named_parameters(self) -> dict[str, Any]:
        return dict(self.module.named_parameters())

    def make_optimizer(self, make: Any, options: Sequence[Any]) -> Any:
        return make(*options, list(self.module.parameters()))

    def _call(self, tensor: Any) -> Any:
        return _apply(self.module, tensor)


class OpaqueStage(ModuleStage):
    """An `OpaqueModule`."""

    def __init__(self, module: OpaqueModule) -> None:
        super().__init__(module)
        ask = Remote(_wants_position, "inspect").call_on_shard_and_fetch
        with module._object.stream.activate():
            self._by_position = block_on(ask(module._object))

    def _call(self, tensor: Any) -> Any:
        if self._by_position:
            return self.module(tensor, propagator=_same_shape)
        return self.module(input_tensor=tensor, propagator=_same_shape)


def _same_shape(_: object, input_tensor: Any) -> Any:
    return torch.empty_like(input_tensor)


class RefStage:
    """A module behind an `OpaqueRef`. Its gradients accumulate on the workers, in `.grad`.

    So no Tensor would carry a failure of the first stage's backward, and that returns a False.
    """

    def __init__(self, module: OpaqueRef) -> None:
        self.module = module

    def forward(self, tensor: Any, wants_grad: bool) -> tuple[Any, Backward]:
        like_input = tensor._handle.layout

        def predict_backward(*_: object) -> Any:
            if not wants_grad:
                return torch.empty((), dtype=torch.bool, device="cpu")
            device = "cuda" if like_input.cuda else "cpu"
            return torch.empty(like_input.shape, dtype=like_input.dtype, device=device)

        forward = Remote(
            _forward_ref, lambda _, it, __: (torch.empty_like(it), OpaqueRef()), "stage"
        )
        backward = Remote(_backward_ref, predict_backward, "stage backward")
        output, graph = forward(self.module, tensor, wants_grad)
        return output, lambda grad: backward(graph, grad)

    def named_parameters(self) -> dict[str, Any]:
        return dict(OpaqueModule(self.module).named_parameters())

    def make_optimizer(self, make: Any, options: Sequence[Any]) -> Any:
        if isinstance(make, Remote):
            return make(*options, self.module)
        return OpaqueObject(_make_optimizer, sendable(make), options, self.module)


def stage_for(index: int, stage: Any) -> ModuleStage | RefStage:
    module = stage[0] if isinstance(stage, list | tuple) and stage else stage
    if isinstance(module, OpaqueRef):
        return RefStage(module)
    if isinstance(module, OpaqueModule):
        return OpaqueStage(module)
    if isinstance(module, torch.nn.Module):
        return ModuleStage(module)
    raise TypeError(f"stage {index} must be [an nn.Module, OpaqueModule or OpaqueRef]: {stage!r}")


def loss_and_grad(loss_fn: Any, output: Any, target: Any, share: float) -> tuple[Any, Any]:
    """The mean loss, and the output's gradient when that is `share` of the whole."""
    if isinstance(loss_fn, OpaqueRef) and isinstance(output, Tensor):
        loss, grad = _remote_loss(loss_fn, output, target, share)
        return loss, grad
    function = loss_fn.value if isinstance(loss_fn, OpaqueRef) else loss_fn
    loss, backward = _with_graph(lambda it: function(it, target).mean(), output, True)
    return loss, backward(torch.full_like(loss, share))


def keep_loss(losses: Any, loss: Any) -> None:
    if isinstance(losses, OpaqueRef):
        Remote(_append, "inspect")(losses, loss)
    elif losses is not None:
        losses.append(loss)


def load_parameters(target: Any, parameters: dict[str, Any]) -> None:
    target = ref_of(target)
    if isinstance(target, OpaqueRef):
        Remote(_load_into_ref, lambda ref, _: declare_written(ref))(target, parameters)
        return
    with torch.no_grad():
        for name, value in parameters.items():
            target.get_parameter(name).copy_(value)


def get_parameter_udf(module_ref: Any, param_name: str, param_shape: Sequence[int]) -> Any:
    """Gives the script one parameter of a module that lives on the workers.

    Args:
        module_ref: An `OpaqueRef` to the module, or an `OpaqueModule`.
        param_name: The parameter's dotted name within the module.
        param_shape: Its shape.

    Returns:
        A Tensor on the parameter's memory.

    Raises:
        TypeError: `module_ref` is neither of those.
    """
    module_ref = ref_of(module_ref)
    if not isinstance(module_ref, OpaqueRef):
        raise TypeError(f"get_parameter_udf takes an OpaqueRef to a module, not {module_ref!r}")
    dtype, device = block_on(_parameter_type(module_ref, param_name)) or (None, "cpu")
    get = Remote(_get_parameter, lambda *_: torch.empty(param_shape, dtype=dtype, device=device))
    return get(module_ref, param_name)


# The rest runs on the workers.


def _forward_ref(module: OpaqueRef, tensor: Any, wants_grad: bool) -> tuple[Any, OpaqueRef]:
    output, backward = _with_graph(lambda it: _apply(module.value, it), tensor, wants_grad)
    return output, OpaqueRef(backward)


def _backward_ref(graph: OpaqueRef, grad: Any) -> Any:
    found = graph.value(grad)
    return torch.tensor(False, device="cpu") if found is None else found


def _make_optimizer(make: Any, options: Sequence[Any], module: OpaqueRef) -> Any:
    return make(*options, list(module.value.parameters()))


def _append(losses: OpaqueRef, loss: Any) -> None:
    losses.value.append(loss)


def _load_into_ref(module: OpaqueRef, parameters: dict[str, Any]) -> None:
    load_parameters(module.value, parameters)


def _get_parameter(module: OpaqueRef, name: str) -> Any:
    return module.value.get_parameter(name)


def _type_of_parameter(module: OpaqueRef, name: str) -> tuple[Any, str] | None:
    found = dict(module.value.named_parameters(remove_duplicate=False)).get(name)
    return None if found is None else (found.dtype, found.device.type)


_parameter_type = Remote(_type_of_parameter).call_on_shard_and_fetch
_remote_loss = Remote(loss_and_grad, lambda _, it, *__: (it.new_empty(()), torch.empty_like(it)))

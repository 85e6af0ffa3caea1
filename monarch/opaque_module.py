"""An `nn.Module` that lives on each worker, and that gradients flow through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from monarch.opaque_object import OpaqueObject
from monarch.tensor_engine._calls import gradients
from monarch.tensor_engine._calls.remote import Remote
from monarch.tensor_engine._objects.opaque import OpaqueRef
from monarch.tensor_engine._wire.trees import flatten

__all__ = ["OpaqueModule"]


def _is_tensor(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor)


# These run on the workers.


def _named_parameters(module: OpaqueRef) -> list[tuple[str, Any, bool]]:
    return [(name, it, it.requires_grad) for name, it in module.value.named_parameters()]


def _forward(module: OpaqueRef, call: Any, parameters: object, needed: Sequence[bool]) -> Any:
    """`parameters` is there so that the call fails, and waits, with them."""
    tensors, rebuild = flatten(call, _is_tensor)
    inputs = [it.detach().requires_grad_(need) for it, need in zip(tensors, needed, strict=False)]
    # Copies, since a module may write to its input or return it, and the controller cannot know.
    args, kwargs = rebuild([it.clone() for it in inputs])
    sources = [*inputs, *module.value.parameters()]
    wanted = [it.requires_grad_() for it, need in zip(sources, needed, strict=True) if need]
    with torch.set_grad_enabled(any(needed)):
        result = module.value(*args, **kwargs)
        result = gradients.unshared(result, [*module.value.parameters(), *module.value.buffers()])
    return gradients.with_graph(result, wanted)


class OpaqueModule:
    """An `nn.Module` that is built on each rank and stays there. A call is one command, and
    gradients flow through it.

    Args:
        constructor: A callable or its dotted name, which each rank calls. Or an `OpaqueRef` to a
            module, to wrap.
        *args: The constructor's arguments.
        **kwargs: Its keyword arguments.
    """

    def __init__(self, constructor: Any, /, *args: Any, **kwargs: Any) -> None:
        self._object = OpaqueObject(constructor, *args, **kwargs)
        self._names: list[str] = []
        self._parameters: list[Any] | None = None

    def parameters(self) -> list[Any]:
        """Returns a list of Tensors on the memory of the module's parameters, for any optimizer.

        The first call waits for the workers.
        """
        if self._parameters is None:
            with self._object.stream.activate():
                found = Remote(_named_parameters)(self._object)
            self._names = [name for name, _, _ in found]
            self._parameters = [it.requires_grad_(trained) for _, it, trained in found]
        return self._parameters

    def named_parameters(self) -> list[tuple[str, Any]]:
        """Returns a list of `(name, Tensor)` pairs, with the Tensors of `parameters()`."""
        parameters = self.parameters()
        return list(zip(self._names, parameters, strict=True))

    def call_method(self, name: str, propagation: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a method of the module on each rank. No gradient flows through the call.

        Args:
            name: The method's name.
            propagation: Is called with the object's ref and the method's arguments, and returns
                tensors of the result's form. A mode of `monarch.remote`, such as "inspect", also
                works.
            *args: The method's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            The predicted result, in which each tensor is a Tensor that stays on the mesh.
        """
        return self._object.call_method(name, propagation, *args, **kwargs)

    def __call__(
        self, /, *args: Any, propagator: Any = None, propagate: Any = None, **kwargs: Any
    ) -> Any:
        """Runs the module's forward on each rank, on copies of its inputs.

        Args:
            *args: The module's arguments.
            propagator: Is called as `propagator(self, *args, **kwargs)`, and returns tensors of the
                result's form.
            propagate: Another name for `propagator`.
            **kwargs: The module's keyword arguments.

        Returns:
            The result, with differentiable Tensors.

        Raises:
            TypeError: There is no propagator.
        """
        propagator = propagator or propagate
        if not callable(propagator):
            raise TypeError(
                "calling an OpaqueModule needs propagator=, such as lambda self, x: x.clone()"
            )
        parameters = self.parameters()
        sources = [*flatten((args, kwargs), _is_tensor)[0], *parameters]
        needed = [torch.is_grad_enabled() and source.requires_grad for source in sources]

        def predict(_: object, call: Any, *__: object) -> Any:
            result = propagator(self, *call[0], **call[1])
            return tree_map_only(torch.Tensor, torch.empty_like, result), OpaqueRef()

        forward = Remote(_forward, predict, "OpaqueModule.forward")
        return gradients.RemoteGraph("OpaqueModule", Remote, is_strict=False).record(
            lambda: forward(self._object, (args, kwargs), parameters, needed),
            gradients.sources_among(sources),
        )

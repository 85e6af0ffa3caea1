"""Bringing the script's own modules and batches to a mesh."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map

from monarch.runtime.util import view_of
from monarch.tensor_engine._ops.dispatch import from_data
from monarch.tensor_engine._ops.functions import as_device, in_cpp
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import issue
from monarch.tensor_engine._values.state import locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue, wrap
from monarch.tensor_engine._wire.commands import Upload
from monarch.tensor_engine._wire.layout import CPU, dense, layout_of


def replicate(mesh: Any, value: Any, device: Any) -> Any:
    is_module = isinstance(value, torch.nn.Module)
    slots = list(_slots(value)) if is_module else []
    tensors = [table[name] for table, name in slots] if is_module else _tensors("replicate", value)
    tensors = list({id(tensor): tensor for tensor in tensors}.values())
    if any(isinstance(tensor, RemoteValue) for tensor in tensors):
        raise TypeError(
            "replicate takes ordinary tensors, and got a Tensor that is on a mesh already. Build or"
            " load it with no mesh active, or under no_mesh.activate()."
        )
    with locally():
        grads = [it.grad for it in tensors if it.is_leaf and it.grad is not None]
    with mesh.activate():
        copies = _copies([*tensors, *grads], device)
    for tensor in tensors:
        with locally():
            wants_grad, grad = tensor.requires_grad, tensor.grad if tensor.is_leaf else None
        copy = copies[id(tensor)].requires_grad_(wants_grad)
        copy.grad = None if grad is None else copies[id(grad)]
        if isinstance(tensor, torch.nn.Parameter):
            copy._is_param = True
            if is_module:
                copies[id(tensor)] = _become(tensor, copy)
    for table, name in slots:
        table[name] = copies[id(table[name])]
    return value if is_module else _map(lambda tensor: copies[id(tensor)], value)


def shard(mesh: Any, batch: Any, dims: tuple[str, ...], device: Any, axis: int) -> Any:
    count = mesh.size(dims)
    for tensor in _tensors("shard", batch):
        if isinstance(tensor, RemoteValue):
            misuse.check("shard", [tensor], mesh._site(state.stream))
        if not -tensor.ndim <= axis < tensor.ndim or tensor.shape[axis] % count:
            raise ValueError(
                f"cannot divide axis {axis} of a tensor of shape {list(tensor.shape)} equally"
                f" among {count} ranks. Pad the batch, or drop its last rows."
            )

    def one(tensor: Any) -> Any:
        cuda = _goes_to_cuda(tensor, device)
        if not isinstance(tensor, RemoteValue):
            return _send_shares(mesh, tensor, dims, cuda, axis)
        rows = tensor.shape[axis] // count  # type: ignore[attr-defined]
        with mesh.activate():
            index = (mesh.rank(dims) * rows + torch.arange(rows, device=CPU)).to(tensor.device)  # type: ignore[attr-defined]
        return torch.index_select(tensor, axis, index).to("cuda" if cuda else CPU)

    return _map(one, batch)


def _send_shares(mesh: Any, tensor: Any, dims: tuple[str, ...], cuda: bool, axis: int) -> Any:
    """Each slice of the mesh makes the same ref, from other data."""
    with locally():
        parts = tensor.detach().cpu().tensor_split(mesh.size(dims), axis)
        parts = [part.resolve_conj().resolve_neg().contiguous() for part in parts]
        layout = dense(parts[0].shape, tensor.dtype, cuda)
        shares = [
            bytes(view_of(it.data_ptr(), it.nbytes, it)) if it.nbytes else b"" for it in parts
        ]
        wants_grad = tensor.requires_grad
    handle = Handle(mesh._site(state.stream), layout, state.recording)
    points = itertools.product(*(range(mesh.sizes[dim]) for dim in dims))
    for point, data in zip(points, shares, strict=True):
        site = mesh.slice(**dict(zip(dims, point, strict=True)))._site(state.stream)
        site.engine.weigh(len(data))
        issue(site, Upload, (), [handle], (), layout, data)
    return wrap(handle).requires_grad_(wants_grad)


def _slots(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Also the tensors that are plain attributes, which no op on the mesh could use otherwise."""
    for part in module.modules():
        for table in (part._parameters, part._buffers, vars(part)):
            yield from ((table, name) for name, it in table.items() if isinstance(it, torch.Tensor))


def _copies(tensors: list[Any], device: Any) -> dict[int, Any]:
    """By id. Tensors that share memory become views of one copy of it."""
    sharing: dict[tuple[int, bool], list[Any]] = {}
    for tensor in tensors:
        cuda = _goes_to_cuda(tensor, device)
        with locally():
            sharing.setdefault((tensor.untyped_storage()._cdata, cuda), []).append(tensor)
    copies = {}
    for (_, cuda), group in sharing.items():
        with locally():
            layouts = [layout_of(it, cuda) for it in group]
            is_alone = len(group) == 1 and group[0].is_contiguous() and not layouts[0].lazily
            data = group[0].detach()
            if not is_alone:
                data = data.new_empty(0, dtype=torch.uint8).set_(data.untyped_storage())
            data = data.cpu()
        whole = from_data(data, cuda)
        for tensor, layout in zip(group, layouts, strict=True):
            copies[id(tensor)] = whole if is_alone else _view(whole, layout)
    return copies


def _view(memory: Any, layout: Any) -> Any:
    typed = memory[: layout.span * layout.dtype.itemsize].view(layout.dtype)
    view = typed.as_strided(layout.shape, layout.strides, layout.offset)
    conjugated, negated = layout.lazily or (False, False)
    view = view.conj() if conjugated else view
    return (view._neg_view() if negated else view).detach()


def _become(parameter: Any, copy: Any) -> Any:
    """Keeps the object, or an optimizer that has it would go on with no gradients, in silence."""
    with locally():
        torch._C._swap_tensor_impl(parameter, copy)
    parameter.__class__, copy.__class__ = type(copy), type(parameter)
    parameter.__dict__, copy.__dict__ = vars(parameter) | vars(copy), {}
    return parameter


def _goes_to_cuda(tensor: Any, device: Any) -> bool:
    if isinstance(tensor, RemoteValue):
        is_cuda = tensor._handle.layout.cuda  # type: ignore[union-attr]
    else:
        with locally():
            is_cuda = not tensor.is_cpu
            if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
                raise ValueError(
                    "a lazy tensor, or one on the meta device, has no data to send. Load its"
                    " values first, or call the module's to_empty under the mesh."
                )
            layout_of(tensor, is_cuda)  # it refuses the kinds that no mesh can hold
    if device is None:
        return bool(is_cuda)
    if as_device(device).type == "meta":
        raise ValueError('a Tensor on a mesh is on "cpu" or "cuda", not on "meta"')
    return bool(in_cpp(as_device(device)) != CPU)


def _tensors(what: str, tree: Any) -> list[Any]:
    found: list[Any] = []
    _map(found.append, tree)
    if not found:
        raise TypeError(f"{what} found no tensor in the {type(tree).__name__} that it was given")
    return found


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    def one(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # such as a tokenizer's result, which is no pytree
            return {key: _map(function, value) for key, value in leaf.items()}
        if isinstance(leaf, torch.nn.Module):
            raise TypeError("a module goes to a mesh by itself, with mesh.replicate(module)")
        return function(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return tree_map(one, tree)

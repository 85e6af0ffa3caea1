"""Runs one case in eager torch and on a mesh, and says how they differ."""

import contextlib
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only

import monarch

_REMEDY = re.compile(r"monarch\.remote|remote function")
_TOLERANCE = {torch.bfloat16: 5e-2, torch.float16: 1e-2}
_seed_ranks = monarch.remote(lambda: torch.manual_seed(0) and None, propagate="inspect")


class Case(NamedTuple):
    label: str
    run: Callable[..., Any]  # takes copies of the inputs, and returns a tree
    inputs: tuple
    has_values: bool = True  # False if its results are uninitialized
    devices: tuple = ("cpu", "cuda")


class Refusal(str):
    """An error that names what to do instead."""


class Outcome(NamedTuple):
    forms: list  # what the script sees of each result, and of each input afterwards
    values: list
    written: set  # the inputs whose version counter has moved


def copied(tree, device):
    """On the active mesh, if any, with the same strides and the same sharing of memory."""
    storages, tensors = {}, {}

    def copy(leaf):
        if isinstance(leaf, torch.nn.Module):
            made = {id(it): copy(it) for it in leaf.buffers()}
            made |= {id(it): torch.nn.Parameter(copy(it)) for it in leaf.parameters()}
            return deepcopy(leaf, made)
        if not isinstance(leaf, torch.Tensor):
            is_device = isinstance(leaf, str | torch.device) and str(leaf) == "cpu"
            return device if is_device else leaf
        if id(leaf) in tensors:
            return tensors[id(leaf)]
        with monarch.no_mesh.activate():
            plain = leaf.detach().resolve_conj().resolve_neg()
            memory = plain.new_empty(0).set_(plain.untyped_storage())
            key = (plain.untyped_storage()._cdata, plain.dtype)
            form = (plain.shape, plain.stride(), plain.storage_offset())
        if key not in storages:
            storages[key] = (torch.tensor(memory, device=device), plain)
        made = storages[key][0].as_strided(*form).detach()
        tensors[id(leaf)] = made.requires_grad_(leaf.requires_grad)
        return made

    return _map(copy, tree)


def _map(function, tree):
    return tree_map(function, tree, is_leaf=lambda it: isinstance(it, torch.Size))


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def gradients(result, sources):
    """For fixed weights on the results, which differ from element to element."""
    roots = [it for it in tensors_in(result) if it.requires_grad]
    sources = [it for it in sources if it.requires_grad]
    if not roots or not sources:
        return []
    weights = [
        (torch.arange(it.numel(), device=it.device) % 7 / 4 - 0.6).view(it.shape).to(it.dtype)
        for it in roots
    ]
    return torch.autograd.grad(roots, sources, weights, allow_unused=True)


def _memory(tensor):
    if isinstance(tensor, monarch.Tensor):
        return tensor._handle.storage
    return tensor.untyped_storage()._cdata


def _outcome(case, device):
    inputs = copied(case.inputs, device)
    given = tensors_in(inputs)
    versions = [it._version for it in given]
    result = case.run(*inputs)
    leaves = tree_flatten([result, given])[0]
    memories = [_memory(it) for it in given]

    def form(it):
        if not isinstance(it, torch.Tensor):
            return type(it).__name__
        if it.layout is not torch.strided:
            return it.layout
        shares = it.numel() > 0 and _memory(it) in memories
        return tuple(it.shape), it.dtype, f"{it.requires_grad=}", f"{shares=}"

    written = {n for n, it in enumerate(given) if it._version > versions[n]}
    return Outcome([*map(form, leaves)], leaves, written)


def _layouts(tensors):
    """With only the strides that matter."""
    return [
        (
            tuple(it.shape),
            it.dtype,
            [step for n, step in zip(it.shape, it.stride(), strict=True) if n > 1 and it.numel()],
        )
        for it in tensors
        if it is not None
    ]


def _on_mesh(case, mesh, device, waits):
    with mesh.activate(), monarch.waiting_for_values(waits):
        _seed_ranks()
        forms, values, written = _outcome(case, device)
        ours = [it if isinstance(it, monarch.Tensor) else None for it in values]
        layouts = monarch.call_on_shard_and_fetch(_layouts, ours)
        fetched = monarch.inspect(ours)
        if (seen := _layouts(ours)) != (real := layouts.result()):
            raise AssertionError(f"the script sees {seen}, and the rank has {real}")
    pairs = zip(values, fetched, strict=True)
    return Outcome(forms, [it if copy is None else copy for it, copy in pairs], written)


def difference(case, mesh, device):
    """None if the mesh gives eager's answer, or fails as eager does."""
    torch.manual_seed(0)
    before = torch.get_rng_state()
    try:
        expected = _outcome(case, "cpu")
    except Exception as error:
        expected = error
    # The simulator's GPUs have generators of their own.
    has_values = case.has_values and (device == "cpu" or before.equal(torch.get_rng_state()))
    for waits in (False, True):
        try:
            actual = _on_mesh(case, mesh, device, waits)
            break
        except monarch.DeviceException:
            raise
        except Exception as error:
            text = "\n".join([str(error), *getattr(error, "__notes__", ())])
            if isinstance(error, monarch.RemoteException):
                text = f"on the rank, {error.exception!r}"
            if not waits and "waiting_for_values" in text:
                continue  # so the advice must work
            if isinstance(expected, Exception):
                return None
            if _REMEDY.search(text) and "waiting_for_values" not in text:
                return Refusal(text)
            return f"unclear error: {type(error).__name__}: {text}"
    if isinstance(expected, Exception):
        return f"no error, where eager raises {expected!r}"
    for index, (ours, theirs) in enumerate(zip(actual.forms, expected.forms, strict=False)):
        if ours != theirs:
            return f"leaf {index} is {ours}, and in eager {theirs}"
    if missed := expected.written - actual.written:
        return f"autograd does not know that inputs {missed} were written"
    return _values_differ(actual.values, expected.values) if has_values else None


def _values_differ(actual, expected):
    expected = tree_map_only(torch.Tensor, torch.Tensor.detach, expected)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        with contextlib.suppress(TypeError):
            if not isinstance(theirs, torch.Tensor) and ours == theirs:
                continue
        dtype = getattr(theirs, "dtype", torch.float32)
        within = _TOLERANCE.get(dtype, 1e-3) * (dtype.is_floating_point or dtype.is_complex)
        try:
            torch.testing.assert_close(ours, theirs, rtol=within, atol=within, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return f"leaf {index} differs: {error}"
    return None

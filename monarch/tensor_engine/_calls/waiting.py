"""`waiting_for_values`: reading a Tensor asks all of its ranks, which must give one answer.

The script has one flow of control and one shape for each Tensor, so it cannot follow ranks that
disagree. An op whose shape depends on data runs twice: as a trial, from which each rank reports
only the form of the result, and then as any other op. So its values may differ from rank to rank.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch.utils._pytree import tree_map

from monarch.runtime.messages import INTERNAL
from monarch.runtime.util import view_of
from monarch.tensor_engine._calls.remote import Remote
from monarch.tensor_engine._calls.shards import fetch_shard
from monarch.tensor_engine._rank.stream import running_stream
from monarch.tensor_engine._rank.tensors import to_host
from monarch.tensor_engine._sending.client import block_on
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.issuing import refuse_fetch
from monarch.tensor_engine._values.sites import EngineMesh
from monarch.tensor_engine._values.state import Activation, locally, state
from monarch.tensor_engine._wire.kernel import Slot, bind
from monarch.tensor_engine._wire.layout import CPU, dense, layout_of

_SHOWN_CHARACTERS_MAX: Final = 200

# These run on the ranks.


def _element(tensor: Any) -> Any:
    return tensor


def _digest(tensor: Any) -> str:
    with locally():
        local = to_host(tensor, running_stream().device).resolve_conj().resolve_neg().contiguous()
        data = view_of(local.data_ptr(), local.nbytes, local) if local.nbytes else b""
        return hashlib.blake2b(data, digest_size=16).hexdigest()


def _trial(name: str, *call: Any) -> Any:
    device = running_stream().device
    args, kwargs, scalars, tensors, mutated, cuda = call
    with locally(), device.keeping_generators():
        if device.shapes_only:
            tensors = [to_host(it, device) for it in tensors]
        on_device = (lambda: CPU) if device.shapes_only else device.cuda
        return _form_of_result(name, args, kwargs, scalars, tensors, mutated, cuda, on_device)


def _form_of_result(name: str, *call: Any) -> Any:
    args, kwargs, scalars, tensors, mutated, cuda, on_device = call
    library, packet, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, library), packet), overload)
    operands = [it.clone() if index in mutated else it for index, it in enumerate(tensors)]
    written = {id(operands[index]): Slot("tensors", index) for index in mutated}

    def form(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if id(leaf) in written:
            return written[id(leaf)]
        found = layout_of(leaf, cuda)
        return dense(found.shape, found.dtype, cuda) if found.offset else found

    result = bind(op, args, kwargs)(operands, scalars, on_device)
    return tree_map(form, result), [tuple(operands[index].shape) for index in mutated]


class _Reader:
    def read(self, what: str, tensor: Any, convert: Callable[[Any], Any]) -> Any:
        mesh = _mesh_of(what, [tensor])
        if tensor._handle.layout.numel == 1 and not mesh._engine.is_mock:
            # Only the answers need agree: bool() is the same of 1 and of 2.
            answers = [convert(it) for it in _ask(mesh, _element, tensor)]
            _require_same(what, mesh, [*map(_in_full, answers)])
            return answers[0]
        first = fetch_shard(tensor)
        _require_same(what, mesh, _ask(mesh, _digest, tensor), "different data")
        return convert(block_on(first))

    def try_op(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        scalars: Sequence[Any],
        tensors: Sequence[Any],
        mutated: Sequence[int],
    ) -> tuple[Any, list[tuple[int, ...]]]:
        mesh, layouts = _mesh_of(str(op), tensors), [it._handle.layout for it in tensors]
        cuda = any(it.cuda for it in layouts)
        if mesh._engine.is_mock:
            with locally():
                zeros = [it.zeros(CPU) for it in layouts]
                call = (args, kwargs, scalars, zeros, mutated, cuda, lambda: CPU)
                forms = [_form_of_result(str(op), *call)]
        else:
            forms = _ask(mesh, _trial, str(op), args, kwargs, scalars, tensors, mutated, cuda)
        _require_same(str(op), mesh, [repr(shapes or result) for result, shapes in forms])
        result, shapes = forms[0]
        return result, shapes


def _in_full(answer: Any) -> str:
    """Tensors and arrays print only a few digits."""
    return repr(answer.tolist() if hasattr(answer, "tolist") else answer)


def _mesh_of(what: str, tensors: Sequence[Any]) -> EngineMesh:
    refuse_fetch(f"{what}, which waits for data,")
    mesh = tensors[0].mesh if tensors else state.placing or state.mesh
    assert isinstance(mesh, EngineMesh)
    misuse.check(what, tensors, mesh._site(state.stream))
    return mesh


def _ask(mesh: EngineMesh, function: Callable[..., Any], *args: Any) -> list[Any]:
    remote = Remote(function, "inspect", f"{INTERNAL}read")
    answers: list[Any] = block_on(remote._gather(lambda _: mesh, args, {}, list))
    return answers


def _require_same(what: str, mesh: EngineMesh, answers: list[str], summary: str = "") -> None:
    other = next((index for index, it in enumerate(answers) if it != answers[0]), None)
    if other is None:
        return
    ranks = mesh._shape.ranks()
    first, second = (
        ", ".join(f"{dim}={at}" for dim, at in mesh._shape.coordinates(ranks[index]).items())
        for index in (0, other)
    )
    ours, theirs = (answers[index][:_SHOWN_CHARACTERS_MAX] for index in (0, other))
    found = f"({first}) has {ours}, and ({second}) has {theirs}"
    raise RuntimeError(
        f"The ranks disagree about {what}: "
        f"{f'({first}) and ({second}) have {summary}' if summary else found}. The script can follow"
        " only one answer. Make them agree with reduce, get one rank's copy with monarch.inspect,"
        " or run this on each rank with monarch.remote."
    )


def waiting_for_values(enabled: bool = True) -> Activation:
    """Makes this thread wait for a Tensor's data when it needs them, where it would otherwise
    raise. It takes effect at once, even without `with`, and nests.

    That covers `item()`, `bool()`, `tolist()`, `numpy()`, printing, and ops whose result's shape
    depends on data, such as `nonzero` and `x[mask]`. Each asks all of the Tensor's ranks, and
    raises RuntimeError if they disagree about the value or the shape.

    Args:
        enabled: With False, such reads raise again.

    Returns:
        A context manager that restores the earlier setting at its end, as its `deactivate()` does.

    Raises:
        TypeError: `enabled` is not a bool.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"waiting_for_values takes True or False, not {enabled!r}")
    return Activation("reader", _Reader() if enabled else None)

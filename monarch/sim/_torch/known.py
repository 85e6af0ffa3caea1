"""The values that small fake tensors keep, such as a step number on its way to a broadcast.

They live beside the label, on the `meta` storage, so views share them. Each byte is either known,
and then true, or unknown, and then zero. An op whose inputs are all known is run again on the CPU.
Any other makes what it writes unknown, so nothing computed from a made-up zero passes for true.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

KEPT_BYTES_MAX: Final = 2**16
_KEPT_UINT8_MAX: Final = 2**24  # pickled objects travel in these
_ATTRIBUTE: Final = "_monarch_known"
_CPU: Final = torch.device("cpu")
_aten: Any = torch.ops.aten
_IGNORE_FIRST: Final = frozenset(
    """copy_ fill_ zero_ _foreach_copy_ _foreach_zero_ zeros_like ones_like full_like new_zeros
    new_ones new_full""".split()  # noqa: SIM905
)
_WRITTEN_UNDECLARED: Final = ("running_mean", "running_var")


class _Bytes(NamedTuple):
    data: Tensor
    is_known: Tensor


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides work from modes and from autograd. The functions here expect it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


def fits(tensor: Tensor) -> bool:
    """Whether it is a fake tensor that can keep values."""
    if not _is_plain_meta(tensor) or tensor.is_conj() or tensor.is_neg():
        return False
    size_bytes = max(tensor.untyped_storage().nbytes(), tensor.numel() * tensor.element_size())
    return bool(size_bytes <= (_KEPT_UINT8_MAX if tensor.dtype is torch.uint8 else KEPT_BYTES_MAX))


def has_any(tensor: Tensor) -> bool:
    return _bytes_of(tensor) is not None and fits(tensor)


def is_known(tensor: Tensor) -> bool:
    if not _is_plain(tensor):
        return False
    if not tensor.is_meta or not tensor.numel():
        return True
    return has_any(tensor) and bool(_flags(tensor).all())


def values(tensor: Tensor) -> Tensor:
    """On the CPU, with zeros for what is unknown. It is not a copy."""
    if not tensor.is_meta:
        return tensor
    if not has_any(tensor):
        return torch.zeros((), dtype=tensor.dtype, device=_CPU).expand(tensor.shape)
    return _data(tensor)


def known_elements(tensor: Tensor) -> Tensor:
    if not has_any(tensor):
        return torch.zeros(tensor.shape, dtype=torch.bool, device=_CPU)
    return _flags(tensor).all(-1).contiguous()


def keep(tensor: Tensor, value: Tensor, where: Tensor | None = None) -> None:
    """The tensor now holds `value`, of which only the elements `where` are true, or else all."""
    if not fits(tensor) or _repeats_elements(tensor):
        forget(tensor)
        return
    if _bytes_of(tensor) is None:
        _allocate(tensor.untyped_storage())
    _data(tensor).copy_(value if where is None else torch.where(where, value, value.new_zeros(())))
    _flags(tensor).copy_(torch.tensor(True, device=_CPU) if where is None else where[..., None])


def forget(tensor: Tensor) -> None:
    if (kept := _bytes_of(tensor)) is not None:
        for part in kept:
            (_bytewise(part, tensor) if tensor.numel() <= len(part) else part).zero_()


def as_bytes(storage: Any) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def keep_given(tensor: Tensor, data: Any) -> None:
    """For `torch.tensor(data)`, which does not look at the data when it makes a `meta` tensor."""
    if not isinstance(data, Tensor) and fits(tensor) and all(map(is_known, _tensors(data))):
        data = tree_map_only(Tensor, values, data)
        keep(tensor, torch.as_tensor(data, dtype=tensor.dtype, device=_CPU))


def follow(func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
    """Brings the values up to date with an op that has just run on the `meta` tensors."""
    if func is _aten.resize_.default:
        _grow(args[0])
    if (facts := _facts(func)) is None:
        return
    given = {**dict(zip(facts.names, args, strict=False)), **kwargs}
    written = _tensors([given.get(name) for name in facts.written])
    made = _tensors(result)
    if not (
        facts.is_repeatable
        and (written or made)
        and all(map(fits, written + made))
        and all(map(is_known, _tensors([v for k, v in given.items() if k not in facts.ignored])))
        and _repeat(func, args, kwargs, written, made)
    ):
        for tensor in written:
            forget(tensor)


def _repeat(
    func: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor], made: list[Tensor]
) -> bool:
    for tensor in written:
        if _bytes_of(tensor) is None:
            _allocate(tensor.untyped_storage())
    args, kwargs = tree_map_only(Tensor, values, (args, kwargs))  # aliased just as they are
    if "device" in kwargs:
        kwargs["device"] = _CPU
    try:
        results = _tensors(func(*args, **kwargs))
    except RuntimeError:  # the CPU lacks some of a GPU's kernels
        return False
    if [t.shape for t in results] != [t.shape for t in made]:
        return False
    for tensor in written:
        _flags(tensor).fill_(True)
    for tensor, value in zip(made, results, strict=True):
        if _bytes_of(tensor) is None:  # or it is an input, or an undeclared view of one
            keep(tensor, value)
    return True


class _Facts(NamedTuple):
    names: list[str]
    written: list[str]
    ignored: list[str]  # arguments whose values do not matter
    is_repeatable: bool


@functools.cache
def _facts(func: Any) -> _Facts | None:
    """None for an op that changes no data and makes none."""
    if not hasattr(func, "_schema") or func.is_view or torch.Tag.inplace_view in func.tags:
        return None
    arguments, name = func._schema.arguments, func._schema.name.partition("::")[2]
    written = [it for it in arguments if it.alias_info is not None and it.alias_info.is_write]
    return _Facts(
        names=[it.name for it in arguments],
        written=[it.name for it in arguments if it in written or it.name in _WRITTEN_UNDECLARED],
        ignored=[it.name for it in written if it.kwarg_only]
        + [it.name for it in arguments[:1] if name in _IGNORE_FIRST],
        is_repeatable=func.namespace == "aten"
        and "empty" not in name
        and torch.Tag.nondeterministic_seeded not in func.tags,
    )


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


def _repeats_elements(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _is_plain(tensor: Tensor) -> bool:
    """Whether its data is in its own storage, unlike a DTensor's."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_plain_meta(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.is_meta and tensor.layout is torch.strided


def _bytes_of(tensor: Tensor) -> _Bytes | None:
    if not _is_plain_meta(tensor):
        return None
    storage = tensor.untyped_storage()
    kept: _Bytes | None = vars(storage).get(_ATTRIBUTE)
    if kept is not None and len(kept.data) != storage.nbytes():  # as when FSDP frees it
        del vars(storage)[_ATTRIBUTE]
        return None
    return kept


def _allocate(storage: Any) -> _Bytes:
    with torch.inference_mode(False):  # they may be written outside it
        data = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=_CPU)
        kept = vars(storage)[_ATTRIBUTE] = _Bytes(data, data.bool())
    return kept


def _grow(tensor: Tensor) -> None:
    """The new part may hold anything, so zeros are true."""
    if fits(tensor) and (old := vars(tensor.untyped_storage()).get(_ATTRIBUTE)) is not None:
        new = _allocate(tensor.untyped_storage())
        new.is_known.fill_(True)
        for ours, theirs in zip(new, old, strict=True):
            ours[: len(theirs)] = theirs[: len(ours)]


def _data(tensor: Tensor) -> Tensor:
    storage = vars(tensor.untyped_storage())[_ATTRIBUTE].data.untyped_storage()
    view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _flags(tensor: Tensor) -> Tensor:
    return _bytewise(vars(tensor.untyped_storage())[_ATTRIBUTE].is_known, tensor)


def _bytewise(whole: Tensor, tensor: Tensor) -> Tensor:
    """The tensor's part of `whole`, with a last dimension for each element's bytes."""
    size = tensor.element_size()
    strides = [stride * size for stride in tensor.stride()]
    return whole.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)

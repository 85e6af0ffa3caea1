"""The torch functions that turn a tensor's data into Python's values."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch

from monarch.tensor_engine._ops import constants
from monarch.tensor_engine._ops.functions import call, handles
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.state import locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue

_Base: Final = torch.Tensor
_C: Final = torch._C


def read(what: str, tensor: Any, convert: Callable[[Any], Any]) -> Any:
    """What `convert` makes of an ordinary copy of the Tensor."""

    def convert_locally(local: Any) -> Any:
        with locally():
            return convert(local)

    misuse.check(what, [tensor], None)
    if state.reader is not None and not constants.is_known(tensor._handle):
        return state.reader.read(what, tensor, convert_locally)
    with locally():
        return convert(constants.value_of(what, tensor).clone())


@handles(
    *(_Base.item, _Base.tolist, _Base.__repr__, _Base.__format__),
    *(_Base.__bool__, _Base.__int__, _Base.__float__, _Base.__complex__, _Base.__index__),
)
def _value(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, *rest = args
    if isinstance(tensor, RemoteValue):
        return read(f"{function.__name__}()", tensor, lambda it: function(it, *rest, **kwargs))
    with _C.DisableTorchFunctionSubclass(), _C._DisableTorchDispatch():
        return function(*args, **kwargs)


@handles(_Base.numpy, _Base.__array__)
def _array(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    array = _value(function, args, kwargs)
    # Unless it is a copy in eager torch too, a write would be meant for the ranks, and be lost.
    if isinstance(args[0], RemoteValue) and not array.flags.owndata:
        array.flags.writeable = False
    return array


@handles(torch.tensor_split, _Base.tensor_split)
def _tensor_split(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Torch would look for the places in the script's memory."""

    def plain(places: Any) -> Any:
        if not isinstance(places, RemoteValue):
            return places
        return read("Where tensor_split cuts", places, _Base.tolist)

    if len(args) > 1:
        args = (args[0], plain(args[1]), *args[2:])
    elif "tensor_indices_or_sections" in kwargs:
        kwargs = dict(kwargs)
        args = (*args, plain(kwargs.pop("tensor_indices_or_sections")))
    return call(function, args, kwargs)


def text_of(tensor: Any) -> str:
    """As eager torch prints it."""
    text: str = read("the text of a Tensor", tensor, repr)
    notes = ["device='cuda:0'"] * tensor._handle.layout.cuda
    if tensor.grad_fn is not None:
        notes.append(f"grad_fn=<{type(tensor.grad_fn).__name__}>")
    elif tensor.requires_grad:
        notes.append("requires_grad=True")
    text = torch._tensor_str._add_suffixes(text.removesuffix(")"), notes, len("tensor("), False)
    return text

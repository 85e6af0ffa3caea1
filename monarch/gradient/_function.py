"""Custom autograd functions, written as a function that returns its own backward."""

import dis
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, wraps
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from monarch.gradient._trees import take_tensors

_Rebuild = Callable[[Sequence[torch.Tensor]], Callable[..., Any]]


def grad_function(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes a custom autograd function out of one function that returns `(result, backward)`.

    Tensors that `backward` closes over are saved as `save_for_backward` saves them.

    Args:
        fn: The function. Its `backward` takes a gradient for each output, and returns one for each
            positional argument.

    Returns:
        A differentiable function that takes what `fn` takes, and returns only `result`.

    Raises:
        TypeError: `fn` is not callable.
    """
    if not callable(fn):
        raise TypeError(f"grad_function needs a function, not {type(fn).__name__}")
    name = getattr(fn, "__name__", type(fn).__name__)

    def forward(ctx: Any, call: dict[str, Any], *args: Any) -> tuple[Any, ...]:
        returned = fn(*args, **call["kwargs"])
        if not (isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1])):
            raise TypeError(f"{name} must return (result, backward), where backward is a function")
        tensors, ctx.rebuild = _take_closed_over(returned[1], fn)
        ctx.save_for_backward(*tensors)
        outputs, call["result_spec"] = pytree.tree_flatten(returned[0])
        return tuple(outputs)

    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        results = ctx.rebuild(ctx.saved_tensors)(*grads)
        results = results if isinstance(results, tuple | list) else [results]
        if len(results) != (arguments := len(ctx.needs_input_grad) - 1):
            raise RuntimeError(
                f"the backward of {name} returned {len(results)} gradients"
                f" for {arguments} positional arguments"
            )
        return None, *results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    @wraps(fn)
    def apply(*args: Any, **kwargs: Any) -> Any:
        for key, value in kwargs.items():
            if isinstance(value, torch.Tensor) and value.requires_grad and torch.is_grad_enabled():
                raise TypeError(
                    f"{name} gives gradients only to positional arguments:"
                    f" pass {key!r} by position, or detach it"
                )
        call: dict[str, Any] = {"kwargs": kwargs}
        outputs = function.apply(call, *args)
        return pytree.tree_unflatten(outputs, call["result_spec"])

    return apply


def _take_closed_over(backward: Any, forward: Any) -> tuple[list[torch.Tensor], _Rebuild]:
    """The tensors that `backward` holds, and a way to make a copy of it that holds others.

    The copy has new cells for them, because other functions may share the old ones.
    """
    if not isinstance(backward, FunctionType):
        return [], lambda _: backward
    code = backward.__code__
    outer_cells = {id(cell) for cell in getattr(forward, "__closure__", None) or ()}
    shared: dict[str, CellType] = {}
    copied: dict[str, Any] = {}
    for name, cell in zip(code.co_freevars, backward.__closure__ or (), strict=True):
        try:
            value = cell.cell_contents
        except ValueError:  # never assigned
            value = None
        # What backward writes to a variable, or to a container from outside, must be seen there.
        holds_tensors = isinstance(value, torch.Tensor) or (
            id(cell) not in outer_cells and take_tensors(value)[0]
        )
        if holds_tensors and name not in _assigned_cells(code):
            copied[name] = value
        else:
            shared[name] = cell
    tensors, template = take_tensors((copied, backward.__defaults__, backward.__kwdefaults__))
    make = partial(FunctionType, code, backward.__globals__, backward.__name__)

    def rebuild(saved: Sequence[torch.Tensor]) -> Callable[..., Any]:
        values, defaults, keyword_defaults = template.fill(saved)
        cells = shared | {name: CellType(value) for name, value in values.items()}
        copy = make(defaults, tuple(cells[name] for name in code.co_freevars))
        copy.__kwdefaults__ = keyword_defaults
        return copy

    return tensors, rebuild


@lru_cache(maxsize=256)
def _assigned_cells(code: CodeType) -> set[str]:
    return {op.argval for op in dis.get_instructions(code) if op.opname == "STORE_DEREF"}

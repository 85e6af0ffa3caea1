"""An aten op with all its arguments fixed but the tensors and some numbers."""

import pickle
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch

from monarch.tensor_engine._wire import attention  # noqa: F401  (defines ops that a kernel may name)
from monarch.tensor_engine._wire.layout import CUDA_STAND_IN, Layout, Predicted

# Takes the tensors, the numbers, and a function that gives the device for cuda tensors.
Function = Callable[[Sequence[Any], Sequence[Any], Callable[[], Any]], Any]


_default_dtype_lock = threading.Lock()  # all streams share that setting


class Slot(NamedTuple):
    """Stands in a template for an argument that each call supplies."""

    of: str  # "tensors" or "scalars"
    number: int


def bind(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Function:
    """Compiled, since filling in a template costs as much as a small op does."""
    constants: list[Any] = []

    def source(value: Any) -> str:
        if isinstance(value, Slot):
            return f"{value.of}[{value.number}]"
        if isinstance(value, list):
            return f"[{', '.join(map(source, value))}]"
        if isinstance(value, torch.device) and value == CUDA_STAND_IN:
            return "cuda()"
        constants.append(value)
        return f"constants[{len(constants) - 1}]"

    arguments = [*map(source, args), *(f"{k}={source(v)}" for k, v in kwargs.items())]
    text = f"lambda tensors, scalars, cuda: op({', '.join(arguments)})"
    function: Function = eval(text, {"op": op, "constants": constants})
    return function


def _with_default_dtype(dtype: Any, function: Function, *arguments: Any) -> Any:
    with _default_dtype_lock:
        own = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            return function(*arguments)
        finally:
            torch.set_default_dtype(own)


def flat_results(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in flat_results(part)]
    return [result]


class Kernel:
    def __init__(
        self,
        name: str,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: Sequence[Layout],
        outputs: Sequence[Predicted],
        positions: Sequence[int] | None,
        mutated: Sequence[int],
        default_dtype: Any,
    ) -> None:
        """`positions` places the outputs among the flat results; None if the result is the one."""
        self.name = name
        self.args = args
        self.kwargs = kwargs
        self.inputs = inputs
        self.outputs = outputs
        self.positions = positions
        self.mutated = mutated
        self.default_dtype = default_dtype  # the controller's, if it decides an output's
        self.uses_cuda = any(it and it.cuda for it in (*inputs, *(o.layout for o in outputs)))

    @cached_property
    def op(self) -> Any:
        library, packet, overload = self.name.split(".")
        return getattr(getattr(getattr(torch.ops, library), packet), overload)

    @cached_property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @cached_property
    def run(self) -> Function:
        function = bind(self.op._op, self.args, self.kwargs)
        if self.default_dtype is None:
            return function
        return partial(_with_default_dtype, self.default_dtype, function)

    def rehearse(self) -> tuple[Any, Sequence[Any], dict[str, Any], Any]:
        """The op, with arguments and results that have no data, for working out its cost."""
        tensors = [layout.zeros(CUDA_STAND_IN) for layout in self.inputs]
        fill = bind(lambda *args, **kwargs: (args, kwargs), self.args, self.kwargs)
        ones: Any = defaultdict(lambda: 1.0)
        args, kwargs = fill(tensors, ones, lambda: CUDA_STAND_IN)
        made = [
            it.layout.zeros(CUDA_STAND_IN) for it in self.outputs if it.layout and it.source < 0
        ]
        if self.op.overloadpacket is torch.ops.aten.convolution_backward:
            made = self.op(*args, **kwargs)  # its count of operations goes by their places
        return self.op, args, kwargs, made[0] if len(made) == 1 else made

    @cached_property
    def _fields(self) -> tuple[Any, ...]:
        names = ("name", "args", "kwargs", "inputs", "outputs", "positions", "mutated")
        return (*(getattr(self, name) for name in names), self.default_dtype)

    @cached_property
    def _packed(self) -> bytes:
        return pickle.dumps(self._fields, 5)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._packed,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self._fields == other._fields

    __hash__ = object.__hash__


@lru_cache(maxsize=16384)
def _unpack(packed: bytes) -> Kernel:
    return Kernel(*pickle.loads(packed))

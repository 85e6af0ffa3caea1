"""What a Tensor cannot do, where torch itself would crash, be wrong, or not say why."""

from collections.abc import Sequence
from typing import Any, Final

import torch
from torch.nn.modules.lazy import LazyModuleMixin

from monarch.tensor_engine._ops import hooks
from monarch.tensor_engine._ops.functions import first_remote, handles
from monarch.tensor_engine._values.state import locally

_Base: Final = torch.Tensor
_ELSEWHERE: Final = "Do it in a function given to monarch.remote"


def _refuse(why: str, *functions: Any) -> None:
    @handles(*functions)
    def handler(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if first_remote(args, kwargs) is not None:
            raise NotImplementedError(why.format(function.__name__))
        with locally():
            return function(*args, **kwargs)


_refuse(
    f"{{}} calls Python for each element, and a Tensor's are on the workers. {_ELSEWHERE}.",
    *(_Base.apply_, _Base.map_, _Base.map2_),
)
_refuse(
    f"A Tensor's memory is on the workers, so the script cannot share it. {_ELSEWHERE}, or get a"
    " rank's copy with monarch.inspect.",
    *(_Base.__dlpack__, _Base.share_memory_, _Base.__cuda_array_interface__.__get__),
)
_refuse(
    f"A Tensor cannot be a packed sequence, whose lengths torch reads in the script. {_ELSEWHERE}"
    " with differentiable=True, or pad the batch and mask the result.",
    *(torch._pack_padded_sequence, torch._pad_packed_sequence),
)


def _lazy_module(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> None:
    if hooks.active_mesh() is not None:
        raise NotImplementedError(
            f"{type(module).__name__} cannot be built on a mesh, as a Tensor's shape is fixed. Give"
            " the sizes to the ordinary module, or build this one in a remote function."
        )
    original(module, *args, **kwargs)


hooks.wrap("__init__", _lazy_module, LazyModuleMixin)

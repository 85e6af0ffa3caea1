"""Lets `torch.utils.checkpoint` recognise the cuda Tensors that it has computed again.

It compares the device that each had when it was saved, inside a torch function, with the one that
it has afterwards. The first is "meta" and the second "cuda". `generators` repeats its draws.
"""

from typing import Any, Final

import torch
from torch.utils import checkpoint

from monarch.tensor_engine._values.wrapping import RemoteValue

_CHECKS: Final = checkpoint._allowed_determinism_checks_to_fns
_describe: Final = _CHECKS["default"]


def _describe_alike(tensor: Any) -> Any:
    if not isinstance(tensor, RemoteValue):
        return _describe(tensor)
    with torch._C.DisableTorchFunction():
        return _describe(tensor)


_CHECKS["default"] = _describe_alike

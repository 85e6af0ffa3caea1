"""torch's choice of deterministic algorithms, which each proc makes for itself."""

from typing import Any

import torch

from monarch.sim._backend import SimProc
from monarch.sim._torch.stand_ins import replace

_set_flags = torch._C._set_deterministic_algorithms


def _flags() -> tuple[bool, bool]:
    enabled = torch.are_deterministic_algorithms_enabled()
    return enabled, torch.is_deterministic_algorithms_warn_only_enabled()


class _OwnFlags:
    def __init__(self) -> None:
        self._held = _flags()

    def swap(self) -> None:
        (enabled, warn_only), self._held = self._held, _flags()
        _set_flags(enabled, warn_only=warn_only)


def _set_own_flags(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> None:
    proc.world.overlay(_OwnFlags)
    original(*args, **kwargs)


def install() -> None:
    replace(torch._C, "_set_deterministic_algorithms", _set_own_flags)

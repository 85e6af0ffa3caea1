"""Estimates of a tensor program's step time and memory. See docs/estimates.md."""

import importlib
from typing import TYPE_CHECKING, Any

from monarch.sim._costs.device import DEVICES, Device

if TYPE_CHECKING:
    from monarch.simulator._simulator import Simulator, set_meta

__all__ = ["DEVICES", "Device", "Simulator", "set_meta"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """These two load the tensor engine, which a proc that is only given a `Device` must not."""
        if name in ("Simulator", "set_meta"):
            return getattr(importlib.import_module("monarch.simulator._simulator"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

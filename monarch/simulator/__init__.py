"""Estimates of a tensor program's step time and memory. See docs/estimates.md."""

from monarch.simulator._costs import DEVICES, Device
from monarch.simulator._simulator import Simulator, set_meta

__all__ = ["DEVICES", "Device", "Simulator", "set_meta"]

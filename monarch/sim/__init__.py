"""The deterministic simulator. See docs/simulator.md."""

from monarch.sim._errors import Deadlock, UnhandledFailure
from monarch.sim._network import Network
from monarch.sim._simulation import Simulation, current

__all__ = ["Deadlock", "Network", "Simulation", "UnhandledFailure", "current"]

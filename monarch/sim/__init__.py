"""Testing in simulation: deterministic runs, the faults to inject into them, and a search for those
that break a program. See docs/simulation.md.

For estimates of step time and memory, see `monarch.Simulator`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from monarch.faults.kinds import (
    AtCollective,
    AtMessage,
    AtStep,
    AtWrite,
    Crash,
    Disconnect,
    Hang,
    HostLoss,
    InCall,
    Partition,
    Raise,
    RandomFailures,
    Slow,
)
from monarch.faults.plan import FaultPlan
from monarch.sim._errors import Deadlock, Nondeterminism, UnhandledFailure
from monarch.sim._network import Network
from monarch.sim._search.determinism import check_determinism
from monarch.sim._search.explore import Counterexample, explore
from monarch.sim._simulation import Simulation, current

if TYPE_CHECKING:
    from monarch.sim._hypothesis import SimulationMachine as SimulationMachine
    from monarch.sim._hypothesis import settings as settings

# The two names that need Hypothesis are left out, so that `import *` works without it.
__all__ = [
    "AtCollective",
    "AtMessage",
    "AtStep",
    "AtWrite",
    "Counterexample",
    "Crash",
    "Deadlock",
    "Disconnect",
    "FaultPlan",
    "Hang",
    "HostLoss",
    "InCall",
    "Network",
    "Nondeterminism",
    "Partition",
    "Raise",
    "RandomFailures",
    "Simulation",
    "Slow",
    "UnhandledFailure",
    "check_determinism",
    "current",
    "explore",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("SimulationMachine", "settings"):
            return getattr(importlib.import_module("monarch.sim._hypothesis"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Testing in simulation: deterministic runs, the faults to inject into them, and a search for those
that break a program. See docs/simulation.md.

For estimates of step time and memory, see `monarch.estimate` and `monarch.Simulator`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from monarch.faults.kinds import (
    AtCollective,
    AtMessage,
    AtStep,
    AtWrite,
    BadGradient,
    Crash,
    Disconnect,
    DiskError,
    Hang,
    HostLoss,
    InCall,
    Partition,
    Preempt,
    Raise,
    RandomFailures,
    Slow,
)
from monarch.faults.plan import FaultPlan
from monarch.sim._errors import Deadlock, Nondeterminism, UnhandledFailure
from monarch.sim._network import Network
from monarch.sim._search.determinism import check_determinism
from monarch.sim._search.explore import Counterexample, explore
from monarch.sim._search.report import Inconclusive
from monarch.sim._simulation import Simulation, current
from monarch.sim._sometimes import sometimes

if TYPE_CHECKING:
    from monarch.sim._hypothesis import SimulationMachine as SimulationMachine
    from monarch.sim._hypothesis import settings as settings

# The two names that need Hypothesis are left out, so that `import *` works without it.
__all__ = [
    "AtCollective",
    "AtMessage",
    "AtStep",
    "AtWrite",
    "BadGradient",
    "Counterexample",
    "Crash",
    "Deadlock",
    "Disconnect",
    "DiskError",
    "FaultPlan",
    "Hang",
    "HostLoss",
    "InCall",
    "Inconclusive",
    "Network",
    "Nondeterminism",
    "Partition",
    "Preempt",
    "Raise",
    "RandomFailures",
    "Simulation",
    "Slow",
    "UnhandledFailure",
    "check_determinism",
    "current",
    "explore",
    "sometimes",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("SimulationMachine", "settings"):
            return getattr(importlib.import_module("monarch.sim._hypothesis"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

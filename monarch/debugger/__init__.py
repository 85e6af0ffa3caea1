"""`breakpoint()` on any rank, and the console that drives those ranks. See docs/breakpoints.md."""

from monarch.debugger._client import DebugClient, init_debugging
from monarch.debugger._parked_ranks import ParkedRank

__all__ = ["DebugClient", "ParkedRank", "init_debugging"]

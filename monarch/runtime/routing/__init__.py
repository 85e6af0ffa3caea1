"""How a message reaches a slice of a mesh, and keeps its sender's order whichever way it goes.

`router` chooses between the direct route and the hosts' agents. `tree` carries casts to many hosts.

Threads: sends come on their callers' threads, and everything else on the I/O thread.

Lock: every method needs it held.
"""

from monarch.runtime.routing.router import RouteMerger, Router

__all__ = ["RouteMerger", "Router"]

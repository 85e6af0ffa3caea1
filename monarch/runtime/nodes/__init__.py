"""The three kinds of node, each put together from the rooms below.

A node is anything that has a mailbox. `controller` is the proc of the user's script, `launched` is
a proc that a host agent started, and `agent` is the host agent itself. `directory` is the agent's
record of where procs listen and which have ended.

Threads: an agent runs wholly on its I/O thread. A proc runs its bootstrap on its first thread, and
the controller starts a thread for the fault hook.

Lock: handlers and timers have it already. The bootstrap and the fault hook are the user's code, and
run without it.
"""

from monarch.runtime.nodes import launched
from monarch.runtime.nodes.agent import HostAgent
from monarch.runtime.nodes.controller import Controller, start_controller, unhandled_fault_hook

__all__ = ["Controller", "HostAgent", "launched", "start_controller", "unhandled_fault_hook"]

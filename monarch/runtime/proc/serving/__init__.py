"""The actors that run on a proc.

`cells` finds the actor that a message is for, and `cell` is that actor's inbox and its life cycle.
`executor` gives it a thread, on which `runner` or `loop_runner` calls the user's methods. `gates`
holds a call back until its Tensor arguments are ready.

Threads: cells take messages on the I/O thread. Each actor's code runs on a thread of its own.

Lock: cells decide with it held. Runners never hold it, and the methods of a cell that they call
take it for themselves.
"""

from monarch.runtime.proc.serving import log_prefix
from monarch.runtime.proc.serving.cell import Cell
from monarch.runtime.proc.serving.cells import Cells
from monarch.runtime.proc.serving.executor import Executor
from monarch.runtime.proc.serving.gates import Gates, gate_id
from monarch.runtime.proc.serving.loop_runner import LoopRunner
from monarch.runtime.proc.serving.runner import EndpointFunction, is_async

__all__ = [
    "Cell",
    "Cells",
    "EndpointFunction",
    "Executor",
    "Gates",
    "LoopRunner",
    "gate_id",
    "is_async",
    "log_prefix",
]

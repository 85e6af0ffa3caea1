"""`breakpoint()` on any rank, and the console that drives those ranks. See docs/breakpoints.md.

A rank that reaches a breakpoint runs a pdb of its own (`_session`). Whenever that pdb wants a line,
the rank reports its output and place to the controller (`_line`), and blocks for the answer: it is
*parked*. The controller records each such rank (`_parked_ranks`), and decides how the user hears of
it (`_reception`). A console (`_console`) reads that record and answers with the user's commands,
from this terminal or from `monarch debug` (`_terminals`, `_server`).

Only the thread that reached the breakpoint stops. Commands reach a rank in order, one for each
prompt. A rank whose proc or host ends is taken off the record, so no console waits for it.
"""

from monarch.debugger._client import DebugClient, init_debugging
from monarch.debugger._parked_ranks import ParkedRank

__all__ = ["DebugClient", "ParkedRank", "init_debugging"]

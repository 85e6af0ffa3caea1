"""What each kind of process runs, from its start to its exit.

`controller_process` makes the user's process a controller. `host_main` is a host's agent and its
template, and `proc_main` is a proc that the template forked.

Threads: the main thread of each process. In an agent that is also the I/O thread, while the
controller and each proc start a separate one.

Lock: take it to touch a mailbox once that is open.
"""

from monarch.backends.programs.controller_process import ControllerProcess
from monarch.backends.programs.joining import join

__all__ = ["ControllerProcess", "join"]

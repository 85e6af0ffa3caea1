"""How `monarch status` and `monarch debug` find a running controller, and talk to it.

Threads: the controller accepts on its I/O thread, and serves each visit on a new thread.

Lock: none is taken here. A service takes it as the user's own code would.
"""

from monarch.backends.control.control_server import (
    ControlError,
    RealControlServer,
    visit,
    visit_address,
)
from monarch.backends.control.discovery import running_jobs

__all__ = ["ControlError", "RealControlServer", "running_jobs", "visit", "visit_address"]

"""How a node learns that it runs under a fault plan. Without one, it imports no more than this."""

import json
import os

from monarch.backends.hosts import Tenancy
from monarch.backends.node import FAULT_DIRECTOR_VARIABLE, RealBackend


def submit_to_faults(backend: RealBackend, id: str) -> None:
    if text := os.environ.get(FAULT_DIRECTOR_VARIABLE):
        from monarch.backends.injection import DirectorLine, FaultAgent

        line = DirectorLine(**json.loads(text))
        if line.job in (None, backend.job):  # not a job that a program on a worker began itself
            FaultAgent(backend, id, line)


def take_clients_faults(tenancy: Tenancy) -> None:
    """A host on a worker is under its client's plan, and not that of the worker's starter."""
    os.environ.pop(FAULT_DIRECTOR_VARIABLE, None)
    if tenancy.under_faults is not None:
        from monarch.backends.injection import switchboard_of

        line = tenancy.under_faults | {"address": switchboard_of(tenancy.host)}
        os.environ[FAULT_DIRECTOR_VARIABLE] = json.dumps(line)

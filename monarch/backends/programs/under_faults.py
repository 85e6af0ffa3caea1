"""How a node learns that it runs under a fault plan. Without one, it imports no more than this."""

import os

from monarch.backends.node import FAULT_DIRECTOR_VARIABLE, RealBackend


def submit_to_faults(backend: RealBackend, id: str) -> None:
    if director := os.environ.get(FAULT_DIRECTOR_VARIABLE):
        from monarch.backends.injection import FaultAgent

        FaultAgent(backend, id, director)

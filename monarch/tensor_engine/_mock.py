"""A mesh with no ranks, on which every check of the controller's still applies."""

import random
import threading
from types import SimpleNamespace
from typing import Any

import cloudpickle

from monarch.runtime.proc import resolved
from monarch.runtime.seam import Threads
from monarch.shape import Shape
from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._sending.engine import Engine
from monarch.tensor_engine._wire.commands import Reply


class _NoRanks:
    stop_timeout_s = None
    loss = None

    def __init__(self, shape: Shape) -> None:
        self.lock = threading.RLock()
        self.serializer = cloudpickle
        self.random = random.Random(0)
        self.procs = SimpleNamespace(shape=shape)

    def call_later(self, delay_s: float, callback: object) -> None:
        pass

    def tell(self, batch: object) -> None:
        pass

    def ask(self, batch: object, shape: Shape | None = None, arrivals: bool = False) -> Any:
        replies: Any = resolved(Threads(), {})
        replies.arrivals = [resolved(Threads(), Reply([], [None])) for _ in range(len(shape or ()))]
        return replies

    def stop(self) -> Any:
        return resolved(Threads(), None)


def mock_mesh(hosts: int, gpus: int) -> DeviceMesh:
    """Makes a mesh with no workers, on which only the script's own checks run. Fetched Tensors are
    zeros, and fetched results of functions are None.

    Args:
        hosts: The size of its dimension `host`.
        gpus: The size of its dimension `gpu`.

    Returns:
        A `DeviceMesh` with an engine of its own.
    """
    shape = Shape.from_sizes({"host": hosts, "gpu": gpus})
    client: Any = _NoRanks(shape)
    engine = Engine(lambda _: client)
    engine.is_mock = True
    return DeviceMesh(engine, shape)

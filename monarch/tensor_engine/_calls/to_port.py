"""Passes a remote function's results on to a port, for `monarch.actor.send`."""

import operator
from collections import deque
from collections.abc import Sequence
from typing import Any

from monarch.runtime.proc import Future, Proc, context
from monarch.runtime.proc.calling import Port
from monarch.tensor_engine._values.sites import EngineMesh


def selected(mesh: EngineMesh, selection: Any) -> Sequence[int]:
    """The positions in the mesh that a `selection` of `send` stands for."""
    positions = range(len(mesh))
    if selection == "all":
        return positions
    if selection == "choose":
        return [mesh._engine.client.random.choice(positions)]
    if not hasattr(selection, "__index__"):
        raise ValueError(f'selection must be "all", "choose" or a rank, not {selection!r}')
    if (position := operator.index(selection)) not in positions:
        raise IndexError(f"rank {position} is out of range for {mesh._shape}")
    return [position]


def forwarder(mesh: EngineMesh, port: object) -> "Forwarder":
    if mesh._engine.is_mock:
        raise NotImplementedError("a mock mesh belongs to no job, so it cannot reply on a port")
    proc: Proc = mesh._engine.client.proc
    if not isinstance(port, Port) or port._home.job != proc.job:
        raise TypeError(f"send needs a Port that was opened in the mesh's job, not {port!r}")
    return proc.feature(Forwarder)


class Forwarder:
    """One thread waits for the results in turn, so that they reach a port in order."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._queue: deque[tuple[Future[list[Any]], Sequence[int], Port[Any]]] = deque()

    def add(self, results: Future[list[Any]], positions: Sequence[int], port: Port[Any]) -> None:
        with self._proc.mailbox.lock:
            self._queue.append((results, positions, port))
            if len(self._queue) == 1:
                self._proc.backend.start_thread("send", self._run)

    def _run(self) -> None:
        context.instance_var.set(self._proc.root)
        while True:
            results, positions, port = self._queue[0]
            error: Any = results.exception()
            for index, position in enumerate(positions):
                reply: Port[Any] = Port(self._proc, port._address, position=position)
                try:
                    reply.exception(error) if error else reply.send(results.get()[index])
                except Exception as problem:  # such as a result that is too large
                    reply.exception(problem)
            with self._proc.mailbox.lock:
                self._queue.popleft()
                if not self._queue:
                    return

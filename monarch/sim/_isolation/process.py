"""The controller's hold on the process of one isolated proc."""

import dataclasses
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch.faults.kinds import FaultWithError
from monarch.runtime.nodes import launched
from monarch.runtime.observe import write_to_pipe
from monarch.runtime.seam import LaunchSpec, ProcOptions
from monarch.runtime.util import Payload
from monarch.sim._channel import Channel, Far, Lent, the_proc
from monarch.sim._isolation import template

if TYPE_CHECKING:
    from monarch.sim._backend import SimProc


class ProcProcess(Channel):
    def __init__(
        self, node: "SimProc", spec: LaunchSpec, options: ProcOptions, bootstrap: Payload
    ) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self.proc = self._node = node
        self._has_ended = False
        with theirs:
            variables = spec["env"] | launched.own_variables(node.id, spec, options)
            self._template, self._pid = template.fork(theirs, variables)
        node.process = self
        node.world.on_close.append(self.end)
        world = node.world
        shared = (
            world,
            world.scheduler,
            world.observer,
            Lent(world.injector),
            node.host,
            Lent(node),
        )
        facts = (node.id, node.name, node.pid, node.state.seed)
        self.call(_boot, *shared, facts, spec, options, bootstrap)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return super().call(function, *args)
        finally:
            if self._node.dead or not self.is_open:
                self.end()

    def end(self) -> None:
        """Waits until it is in no call, since it may be the one that has just died."""
        if self._has_ended or self.depth:
            return
        self._has_ended = True
        if imports := super().call(_end, self._node.has_exited):
            template.learn(*imports)
        returncode = self._template.end(self._pid)
        self.close()  # only now, or it could wake and run on for a moment
        if not self._node.world.closed:
            self._node.die(returncode)  # if it had not, it really crashed

    def news(self) -> object:
        node = self._node
        return node.world.scheduler.now_ns, node.dead, node.freezes

    def hear(self, news: Any) -> None:
        if (lines := self._node.world.lines) is not None:
            for line, is_import in news:
                lines.add(line, is_import)

    def reduce(self, obj: object) -> Any:
        if isinstance(obj, FaultWithError) and obj.error is not None:
            # It may be of the script's class.
            controller = self._node.world.controller.runtime
            assert controller is not None
            payload = controller.serializer.dumps_error(obj.error)
            return _with_error, (dataclasses.replace(obj, error=None), payload)
        return NotImplemented


def lend(find: Callable[..., object], *args: object) -> Lent | None:
    found = find(*args)
    return None if found is None else Lent(found)


def write_output(stream: str, data: bytes, pipe: str | None) -> None:
    """Wherever this process's output goes now, as under a test's capture."""
    if not (pipe and write_to_pipe(pipe, stream, data)) and (file := getattr(sys, stream)):
        file.write(data.decode(errors="replace"))


# These run in the proc's process. Only that imports `inside`, which needs all of the simulator.


def _boot(world: Far, *args: Any) -> None:
    from monarch.sim._isolation import inside

    inside.boot(world, *args)


def _end(has_exited: bool) -> object:
    from monarch.sim._isolation import inside

    return inside.end(has_exited)


def _with_error(fault: FaultWithError, payload: Payload) -> FaultWithError:
    error = the_proc().runtime.serializer.loads_error(payload).exception
    return dataclasses.replace(fault, error=error)

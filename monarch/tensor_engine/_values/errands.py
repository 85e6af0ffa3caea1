"""Calls of the engine's own functions on the ranks, in order with a stream's ops.

They are no ops: they take no simulated time, and meet no faults.
"""

from collections.abc import Callable
from typing import Any

from monarch.runtime.messages import INTERNAL
from monarch.runtime.proc.pickling import supplied
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.issuing import issue
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire.commands import KEEP, CallFunction, Task, detached
from monarch.tensor_engine._wire.layout import Predicted


class _Input:
    def __reduce__(self) -> tuple[Any, ...]:
        return supplied, (0,)


def run(site: Site, function: Callable[..., None], *args: Any) -> None:
    _issue(site, function, args, [], [])


def make(site: Site, function: Callable[[], Any]) -> Handle:
    """The function returns an `Opaque`, which stays on its rank."""
    made = Handle(site, None, state.recording)
    _issue(site, function, (), [], [made])
    return made


def use(made: Handle, function: Callable[[Any], None]) -> None:
    _issue(made.storage.site, function, (_Input(),), [made], [])


def _issue(
    site: Site, function: Any, args: tuple[Any, ...], inputs: list[Handle], outputs: list[Handle]
) -> None:
    results = (Predicted(None, -1, 0),) * len(outputs)
    task = Task(f"{INTERNAL}{function.__name__}", (None,) * len(inputs), (), results, ())
    payload = detached(site.engine.client.serializer.dumps((function, args, {})))
    issue(site, CallFunction, inputs, outputs, (), task, KEEP, payload)

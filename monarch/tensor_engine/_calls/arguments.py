"""The arguments of a user's code, pickled, and what in them must be found on the ranks."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from monarch.runtime.util import Payload
from monarch.tensor_engine._objects.mesh import RemoteProcessGroup
from monarch.tensor_engine._ops import generators
from monarch.tensor_engine._values import misuse
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.sites import EngineMesh, Site
from monarch.tensor_engine._values.state import locally, state
from monarch.tensor_engine._values.wrapping import RemoteValue
from monarch.tensor_engine._wire.commands import GroupSlot, Task
from monarch.tensor_engine._wire.layout import Predicted

T = TypeVar("T")


class Arguments:
    def __init__(self, name: str, pickle: Callable[[], Payload]) -> None:
        self.name = name
        self.values: list[RemoteValue] = []
        self.groups: list[RemoteProcessGroup] = []
        self._slots: dict[int, int] = {}
        outer, state.arguments = state.arguments, self
        try:
            with locally():
                self.payload = pickle()
        finally:
            state.arguments = outer
        self.handles: list[Handle] = [value._handle for value in self.values]

    def add(self, value: RemoteValue) -> int:
        return self._slot(self.values, value)

    def add_group(self, group: RemoteProcessGroup) -> GroupSlot:
        return GroupSlot(self._slot(self.groups, group))

    def _slot(self, listed: list[T], item: T) -> int:
        """A message may be pickled more than once, and must then name the same slots."""
        slot = self._slots.setdefault(id(item), len(listed))
        if slot == len(listed):
            listed.append(item)
        return slot

    def check(self, site: Site, ranks: EngineMesh, mutated: Sequence[int] = ()) -> None:
        """The values belong on `site`, and the code runs on `ranks`."""
        misuse.check(self.name, self.values, site, mutated)
        for group in self.groups:
            group._require_undropped(self.name)
            if not group.device_mesh._includes(ranks):
                raise TypeError(f"{self.name} runs on {ranks}, the WRONG_MESH for {group}")
            if state.recording is not None:
                state.recording.groups[group] = None
        generators.before_draw(site)

    def may_be_written(self) -> None:
        """By code that has no propagator to say so."""
        for handle in self.handles:
            handle.storage.constant = False

    def task(self, outputs: Sequence[Predicted] = (), mutated: Sequence[int] = ()) -> Task:
        layouts = tuple(handle.layout for handle in self.handles)
        groups = tuple(group._spec for group in self.groups)
        return Task(self.name, layouts, groups, tuple(outputs), tuple(mutated))

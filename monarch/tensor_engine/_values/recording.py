"""Holding commands back: for one batch, for replay, or only to see what they would do.

While a recording is in force, it gets this thread's commands in the engine's place, and nothing is
sent. It owns the handles that are made meanwhile, so their frees keep their places among its steps,
and it holds on to those that it uses from outside. If its steps will never run under those refs,
`disown` marks what it made as dropped.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._sending.bins import NOWHERE, Bin, Destination
from monarch.tensor_engine._sending.engine import Engine
from monarch.tensor_engine._sending.history import Entry
from monarch.tensor_engine._values.handles import Handle, Lending, Storage
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._wire.commands import Command


class Held(NamedTuple):
    destination: Destination
    command: Command
    entry: Entry | None


class Droppable(Protocol):
    """A process group, which a replay must not use once it has been dropped."""

    dropped: bool

    def _require_undropped(self, user: str) -> None: ...


class Recording:
    """Takes the engine's place for whatever this thread issues."""

    is_dry = False
    is_replayed = False

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.steps: list[Held] = []
        self.crossings: list[tuple[Site, Site]] = []
        self.loans: list[Lending] = []
        self.captured: dict[int, Handle] = {}  # what it uses from outside, by ref
        self.written: dict[Storage, None] = {}
        self.groups: dict[Droppable, None] = {}
        self.made: dict[int, weakref.ref[Handle]] = {}
        self._bin = Bin()

    def adopt(self, handle: Handle) -> Bin:
        self._bind(handle.storage.site.engine)
        self.made[handle.ref] = weakref.ref(handle)
        return self._bin

    def owns(self, storage: Storage) -> bool:
        return storage.ref in self.made

    def may_rely_on(self, constant: Storage) -> bool:
        return self.owns(constant) or not (self.is_dry or self.is_replayed)

    def note_use(self, inputs: Sequence[Handle], mutated: Sequence[Handle]) -> None:
        self.capture(inputs)
        self.written.update((handle.storage, None) for handle in mutated)

    def capture(self, handles: Sequence[Handle]) -> None:
        self.captured.update((it.ref, it) for it in handles if it.ref not in self.made)

    def submit(self, site: Site, command: Command, its_entry: Entry | None = None) -> None:
        self._bind(site.engine)
        self.empty_bin()
        self.steps.append(Held(site, command, its_entry))

    def cross(self, source: Site, target: Site) -> None:
        self.crossings.append((source, target))

    def empty_bin(self) -> None:
        while self._bin:
            site, command = self._bin.popleft()
            assert site is not None
            self.steps.append(Held(site, command, None))

    def survivors(self) -> list[Handle]:
        return [handle for ref in self.made.values() if (handle := ref()) is not None]

    def disown(self) -> None:
        """What it made is dropped, as no such value will be on the ranks."""
        for loan in self.loans:
            if not loan.ended:
                loan.cancel()
        stack = _stacks.capture()
        for handle in self.survivors():
            (handle.storage.views or {}).pop(handle.ref, None)
            handle.bin, handle.storage = NOWHERE, Storage(handle.storage.site, handle.ref)
            handle.storage.dropped = stack
            handle.storage.review()
        for storage in self.written:
            storage.constant = False

    def _bind(self, engine: Engine) -> None:
        if self.engine not in (None, engine):
            raise ValueError("a coalescing block or compiled function can use only one proc mesh")
        self.engine = engine


class DryRun(Recording):
    is_dry = True

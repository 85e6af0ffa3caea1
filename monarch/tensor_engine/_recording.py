"""Holding commands back: for one batch, for replay, or only to see what they would do."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._commands import SEQ, Command
from monarch.tensor_engine._engine import Engine, entry
from monarch.tensor_engine._handles import NOWHERE, Bin, Handle, Site, Storage
from monarch.tensor_engine._history import Entry
from monarch.tensor_engine._state import state

if TYPE_CHECKING:
    from monarch.tensor_engine._borrows import Loan
    from monarch.tensor_engine._mesh import RemoteProcessGroup


class Recording:
    """Takes the engine's place for whatever this thread issues."""

    is_dry = False
    is_replayed = False

    def __init__(self) -> None:
        self.engine: Engine | None = None
        self.steps: list[tuple[Site, Command, Entry | None]] = []
        self.crossings: list[tuple[Site, Site]] = []
        self.loans: list[Loan] = []
        self.captured: dict[int, Handle] = {}  # what it uses from outside, by ref
        self.written: dict[Storage, None] = {}
        self.groups: dict[RemoteProcessGroup, None] = {}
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

    def issue(
        self,
        site: Site,
        command: Command,
        inputs: Sequence[Handle],
        outputs: Sequence[Handle],
        mutated: Sequence[Handle],
    ) -> None:
        self.submit(site, command, entry(command[SEQ], inputs, outputs, mutated))
        self.capture(inputs)
        self.written.update((handle.storage, None) for handle in mutated)

    def capture(self, handles: Sequence[Handle]) -> None:
        self.captured.update((it.ref, it) for it in handles if it.ref not in self.made)

    def submit(self, site: Site, command: Command, its_entry: Entry | None = None) -> None:
        self._bind(site.engine)
        self.empty_bin()
        self.steps.append((site, command, its_entry))

    def cross(self, source: Site, target: Site) -> None:
        self.crossings.append((source, target))

    def empty_bin(self) -> None:
        while self._bin:
            site, command = self._bin.popleft()
            assert site is not None
            self.steps.append((site, command, None))

    def survivors(self) -> list[Handle]:
        return [handle for ref in self.made.values() if (handle := ref()) is not None]

    def disown(self) -> None:
        """What it made is dropped, as no such value will be on the workers."""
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

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        outer, state.recording = state.recording, self
        try:
            yield
            if unended := [loan for loan in self.loans if not loan.ended]:
                raise RuntimeError(
                    "a borrow that begins inside a coalescing block or compiled function must end"
                    f" there. This one did not:\n{_stacks.describe(unended[0].stack)}"
                )
        except BaseException:
            self.disown()
            raise
        finally:
            state.recording = outer

    def _bind(self, engine: Engine) -> None:
        if self.engine not in (None, engine):
            raise ValueError("a coalescing block or compiled function can use only one proc mesh")
        self.engine = engine


class DryRun(Recording):
    is_dry = True


def refuse_fetch(what: str) -> None:
    if state.recording is not None:
        raise NotImplementedError(
            f"{what} cannot be used inside coalescing, compile or a propagator, where ops are held"
        )


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Sends the block's ops as one batch when it ends. An exception discards them."""
    if state.recording is not None:
        yield
        return
    recording = Recording()
    with recording.in_force():
        yield
    if engine := recording.engine:
        with engine.lock:
            for handle in recording.survivors():
                handle.bin = engine.bin
            recording.empty_bin()
            for step in recording.steps:
                engine.submit(*step)
            for crossing in recording.crossings:
                engine.cross(*crossing)
        engine.keep_pace()

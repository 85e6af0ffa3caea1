"""Makes the ranks' random generators follow the script's, as it is seeded, saved and restored.

`torch.utils.checkpoint` repeats its draws by `torch.get_rng_state` and `set_rng_state`. The first
cannot know which ranks will draw, so it only leaves a `Mark`. Whatever may draw calls
`before_draw`, which saves that site's states for the marks that lack them. So code that draws
nothing sends nothing, and no mesh need be active.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Final

import torch
from torch.utils.weak import WeakIdKeyDictionary

from monarch.runtime.proc import context
from monarch.tensor_engine._ops import hooks
from monarch.tensor_engine._values import errands
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire import generators as on_rank


class _Thread(threading.local):
    def __init__(self) -> None:
        self.marks: dict[weakref.ref[Mark], None] = {}  # oldest first


_thread: Final = _Thread()
_marks_of_states: Final = WeakIdKeyDictionary()


class Mark:
    """A moment to which the ranks' generators can go back."""

    def __init__(self) -> None:
        self.owner = context.instance_var.get()  # simulated procs may borrow this thread
        self.recording = state.recording
        self.saved: dict[Site, Handle] = {}  # oldest first
        marks = _thread.marks
        marks[weakref.ref(self, lambda ref: marks.pop(ref, None))] = None

    def has(self, site: Site) -> bool:
        """What a recording saved is lost if it never runs."""
        return site in self.saved and self.saved[site].storage.dropped is None

    def restore(self) -> None:
        # Sites may overlap, and then the one that was saved first is right.
        for site in reversed(list(self.saved)):
            if self.has(site) and not site.engine.exited:
                before_draw(site)
                errands.use(self.saved[site], on_rank.restore)

    @contextlib.contextmanager
    def revisited(self) -> Iterator[None]:
        now = Mark()
        self.restore()
        try:
            yield
        finally:
            now.restore()


def before_draw(site: Site) -> None:
    recording = state.recording
    if not _thread.marks or (recording is not None and recording.is_dry):
        return
    owner = context.instance_var.get()
    saved: dict[bool, Handle] = {}
    for ref in list(_thread.marks):
        if (mark := ref()) is None or mark.owner is not owner or mark.has(site):
            continue
        # What outlives a compiled function must not become a step of it.
        is_outside = recording is not None and recording.is_replayed
        is_outside &= mark.recording is not recording
        if is_outside not in saved:
            state.recording = None if is_outside else recording
            try:
                saved[is_outside] = errands.make(site, on_rank.save)
            finally:
                state.recording = recording
        mark.saved[site] = saved[is_outside]


def _get_state(original: Any) -> Any:
    own = original()
    _marks_of_states[own] = Mark()
    return own


def _set_state(original: Any, new_state: Any) -> None:
    original(new_state)
    if (mark := _marks_of_states.get(new_state)) is not None:
        mark.restore()


def _seed(original: Any, seed: int) -> None:
    original(seed)
    if (mesh := hooks.active_mesh()) is not None:
        site = mesh._site(state.stream)
        before_draw(site)
        errands.run(site, on_rank.seed, int(seed))


hooks.wrap("get_rng_state", _get_state, torch.random, torch)
hooks.wrap("set_rng_state", _set_state, torch.random, torch)
# Both `torch.manual_seed` and `torch.seed` call this, by whatever name they were imported.
hooks.wrap("_seed_custom_device", _seed, torch.random)

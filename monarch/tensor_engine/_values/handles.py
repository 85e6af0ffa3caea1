"""The controller's record of each value on the ranks.

A `Handle` is one ref with one layout, and any number of Tensors may share it. Handles whose values
share memory share a `Storage`, which is what is lent, dropped or failed by a write.

A handle frees its ref when it is collected. That may happen on any thread, at any moment, so it
only adds to a bin: it takes no lock and sends nothing.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from monarch.tensor_engine._sending.bins import NOWHERE, Bin
from monarch.tensor_engine._sending.history import Fate
from monarch.tensor_engine._stacks import Stack
from monarch.tensor_engine._values.sites import Site
from monarch.tensor_engine._wire.layout import Layout


class Keeper(Protocol):
    """A recording, which decides when the values that are made under it are freed."""

    def adopt(self, handle: "Handle") -> Bin: ...


class Lending(Protocol):
    """A loan, as the storages at its two ends see it."""

    mutable: bool
    stack: Stack
    ended: bool

    def before_use(self) -> None: ...

    def end(self) -> None: ...

    def end_if_abandoned(self) -> None: ...

    def cancel(self) -> None: ...


class Storage(Fate):
    """What all aliases share."""

    restricted = False  # some attribute below needs a look before it is used
    dropped: Stack | None = None
    loans: tuple[Lending, ...] = ()  # that it has given
    origin: Lending | None = None  # that it came from
    constant = False  # its handles' `value`s are up to date
    views: dict[int, Layout | None] | None = None  # by ref, the live ones besides the first
    # For the status of a factorization, its results, which fail if a check of the status does.
    vouches_for: Sequence["Handle"] = ()

    def __init__(self, site: Site, ref: int, first: Layout | None = None) -> None:
        self.site = site
        self.ref = ref
        self.first = first

    def end_abandoned_loans(self) -> None:
        for loan in (*self.loans, self.origin):
            if loan is not None:
                loan.end_if_abandoned()

    def review(self) -> None:
        self.restricted = bool(self.dropped is not None or self.loans or self.origin)


class Handle:
    """A ref. When the last Tensor that shares it is collected, the ranks free its value."""

    bin = NOWHERE
    value: Any = None  # the controller's own copy, of a tiny constant
    generation = 0  # counts the Tensors that have left it for another

    def __init__(
        self,
        site: Site,
        layout: Layout | None,
        recording: Keeper | None,
        storage: Storage | None = None,
    ) -> None:
        """`recording` is the one in force. With `storage`, it is a view."""
        engine = site.engine
        self.ref = ref = next(engine.numbers)
        self.layout = layout
        if storage is None:
            self.storage = Storage(site, ref, layout)
            self.fates: tuple[Fate, ...] = (self.storage,)
        else:
            self.storage = storage
            self.fates = (Fate(), storage)  # making a view can fail without harm to the rest
            if storage.views is None:
                storage.views = {}
            storage.views[ref] = layout
        self.bin = engine.bin if recording is None else recording.adopt(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return  # this module's globals may be gone
        storage = self.storage
        if storage.views:
            storage.views.pop(self.ref, None)
        self.bin.add(storage.site, self.ref)

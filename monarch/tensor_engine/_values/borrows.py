"""Lending a Tensor's memory to another stream, and dropping it.

A loan is two hand-offs on each rank, each a `Give` and a `Take`: out to the borrower, and back. In
between, a storage has either readers or one writer, which `misuse` enforces. The controller never
waits. A loan begins and ends under the same recording, so that a replay has both halves.
"""

import warnings
from typing import Any, Self

from monarch.tensor_engine import _stacks
from monarch.tensor_engine._sending.bins import is_collecting
from monarch.tensor_engine._sending.engine import Engine
from monarch.tensor_engine._values import misuse, wrapping
from monarch.tensor_engine._values.handles import Handle, Storage
from monarch.tensor_engine._values.issuing import send
from monarch.tensor_engine._values.recording import Recording
from monarch.tensor_engine._values.sites import Named
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._values.wrapping import RemoteValue, wrap
from monarch.tensor_engine._wire.commands import Free, Give, Take


class Loan:
    """The borrower's stream waits only at its first use, and the lender's only at the end."""

    def __init__(self, lent: Handle, stream: Named, mutable: bool) -> None:
        self.mutable = mutable
        self.stack = _stacks.capture()
        self.recording = state.recording
        self.ended = False
        self.abandoned = False
        self._lent = lent
        self._lender = lent.storage.site
        self._borrower = self._lender.mesh._site(stream)
        self.engine = self._lender.engine
        self._taken = False
        self.handle = Handle(self._borrower, lent.layout, state.recording)
        # Numbers of their own for the two queues, as a stream may borrow from itself.
        self._outward, self._back = next(self.engine.numbers), next(self.engine.numbers)
        self._give(lent, self._outward, [self.handle])
        self._sink.cross(self._lender, self._borrower)
        self.handle.storage.origin = self
        lent.storage.loans += (self,)
        lent.storage.constant &= not mutable
        for storage in (self.handle.storage, lent.storage):
            storage.review()
        if self.recording is not None:
            self.recording.loans.append(self)

    def before_use(self) -> None:
        if not self._taken:
            self._taken = True
            seq, ref = next(self.engine.numbers), self.handle.ref
            self._sink.submit(self._borrower, Take(seq, (), [ref], self._outward, False))

    def end(self) -> None:
        if self.ended:
            return
        if self.recording is not state.recording:
            raise RuntimeError(
                "a borrow must begin and end inside the same coalescing block or compiled"
                " function, or else both outside"
            )
        for inner in self.handle.storage.loans:
            inner.end()
        self.before_use()
        self._give(self.handle, self._back, [])
        _free(self.handle.storage, self._sink)
        reads, writes = [self._lent, self.handle], [self._lent] * self.mutable
        seq = next(self.engine.numbers)
        take = Take(seq, [self._lent.ref], (), self._back, self.mutable)
        send(self._lender, seq, take, reads, (), writes)
        if self.mutable:
            self._sink.cross(self._borrower, self._lender)
        self.cancel()

    def end_if_abandoned(self) -> None:
        if self.abandoned and self.recording is state.recording:
            self.end()

    def cancel(self) -> None:
        self.ended = True
        lent, borrowed = self._lent.storage, self.handle.storage
        lent.loans = tuple(loan for loan in lent.loans if loan is not self)
        borrowed.origin, borrowed.dropped = None, borrowed.dropped or _stacks.capture()
        for storage in (lent, borrowed):
            storage.review()
        del self._lent, self.handle

    @property
    def _sink(self) -> Recording | Engine:
        return self.recording or self.engine

    def _give(self, given: Handle, queue: int, makes: list[Handle]) -> None:
        seq = next(self.engine.numbers)
        send(given.storage.site, seq, Give(seq, [given.ref], (), queue), [given], makes, ())


class Borrow:
    """A stream's use of another's Tensor. It ends with `drop()`, or with its `with` block."""

    def __init__(self, loan: Loan) -> None:
        self._loan = loan

    def drop(self) -> None:
        """Ends the borrow, and drops the borrowed Tensor and its views.

        The lender's stream waits for their last use; the script does not.
        """
        self._loan.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.drop()

    def __del__(self) -> None:
        loan = self._loan
        if not loan.ended and not loan.engine.exited:
            where = _stacks.describe(loan.stack)
            warnings.warn(f"this borrow was never dropped, so it is now:\n{where}", stacklevel=2)
            loan.abandoned = True
            if not is_collecting() and loan.recording is state.recording:
                loan.end()  # or else the next use will, at a point that is safe


def lend(tensor: Any, stream: Named, mutable: bool) -> tuple[Any, Borrow]:
    if not isinstance(tensor, wrapping.tensor_class):
        if hasattr(tensor, "shape"):
            misuse.check("borrow", [tensor], None)
        raise TypeError(f"borrow takes a monarch.Tensor, not {tensor!r}")
    storage = tensor._handle.storage
    storage.end_abandoned_loans()
    for loan in storage.loans:
        if mutable or loan.mutable:
            raise RuntimeError(
                f"cannot borrow this {'mutably' if mutable else 'to read'}: it is still lent"
                f" by the borrow made at\n{_stacks.describe(loan.stack)}"
            )
    misuse.check("borrow", [tensor], None, mutated=[0] * mutable)
    loan = Loan(tensor._handle, stream, mutable)
    return wrap(loan.handle), Borrow(loan)


def drop(value: RemoteValue) -> None:
    storage = value._handle.storage
    if storage.origin is not None:
        storage.origin.end()
    elif storage.dropped is None:
        for loan in storage.loans:
            loan.end()
        if not storage.site.engine.exited:
            _free(storage, state.recording or storage.site.engine)
        storage.dropped = _stacks.capture()
        storage.review()


def _free(storage: Storage, sink: Recording | Engine) -> None:
    sink.submit(storage.site, Free((storage.ref, *(storage.views or ()))))

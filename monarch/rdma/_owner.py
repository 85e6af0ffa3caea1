"""The owner's side: the buffers that a proc has lent out, and the requests for them."""

import itertools
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Final

from monarch.rdma._regions import Memory
from monarch.runtime import ids
from monarch.runtime.errors import headline
from monarch.runtime.messages import RdmaDone, RdmaDrop, RdmaRead, RdmaWrite
from monarch.runtime.proc import Instance, Proc
from monarch.runtime.proc.owning import Owned
from monarch.runtime.seam import Exposure
from monarch.runtime.transport import Borrowed, Placement
from monarch.runtime.util import Payload

# How a request went.
DONE, DROPPED, OWNER_ENDED, BROKEN = range(4)

_Transfer = RdmaRead | RdmaWrite

_INLINE_BYTES_MAX: Final = 16 << 10
_REVOKE_RETRY_S: Final = 0.005


def as_payload(view: memoryview) -> Payload:
    return view.tobytes() if len(view) <= _INLINE_BYTES_MAX else Borrowed([view])


class _Loan:
    def __init__(self, memory: Memory, exposure: Exposure | None, lender: "_Lender") -> None:
        self.memory = memory
        self.exposure = exposure
        self.lender = lender
        self.incoming: dict[Placement, str] = {}  # writes on their way in, and from whom
        self.outgoing: list[tuple[str, weakref.ref[Borrowed]]] = []  # reads on their way out
        self.staging = 0


class _Lender(Owned):
    """One actor's loans, which end when it does."""

    def __init__(self, owner: Instance, loans: "Loans") -> None:
        super().__init__(owner)
        self.numbers: dict[int, None] = {}
        self._loans = loans

    def _stop(self, reason: str, budget_s: float) -> None:
        del self._loans.lenders[self.owner.id]
        for number in list(self.numbers):
            self._loans.end(number, lambda: None)
        self._stopped()


class Loans:
    def __init__(self, proc: Proc) -> None:
        self.lenders: dict[str, _Lender] = {}  # by the actor's id, for as long as it runs
        self._proc = proc
        self._mailbox = proc.mailbox
        self._loans: dict[int, _Loan] = {}
        self._numbers = itertools.count(1)
        self._ending: dict[int, list[Callable[[], None]]] = {}
        self._to_stage: deque[Callable[[], None]] = deque()
        proc.mailbox.on(RdmaRead, self._on_read)
        proc.mailbox.on(RdmaWrite, self._on_write)
        proc.mailbox.on(RdmaDrop, self._on_drop)
        proc.mailbox.place(RdmaWrite, self._place_write)
        proc.mailbox.on_gone.append(lambda id, _: self._forget_writes_from(id))

    def add(self, owner: Instance, memory: Memory, exposure: Exposure | None) -> int:
        if owner.id not in self.lenders:
            self.lenders[owner.id] = _Lender(owner, self)
        number = next(self._numbers)
        self._loans[number] = _Loan(memory, exposure, self.lenders[owner.id])
        self.lenders[owner.id].numbers[number] = None
        return number

    def end(self, number: int, then: Callable[[], None]) -> None:
        """Calls back when nothing can touch the memory any more. Until then it is kept alive."""
        if number in self._loans:
            loan = self._loans.pop(number)
            del loan.lender.numbers[number]
            self._ending[number] = [then]
            for placement in loan.incoming:
                placement.open = False
            for peer, reference in loan.outgoing:
                if payload := reference():
                    self._mailbox.recall(peer, payload)
            if loan.exposure is not None:
                loan.exposure.revoke()
            # On the I/O thread, which may be writing into it now.
            self._mailbox.call_later(0, partial(self._let_go, number, loan))
        elif number in self._ending:
            self._ending[number].append(then)
        else:
            then()

    def _let_go(self, number: int, loan: _Loan) -> None:
        if loan.staging or not (loan.exposure is None or loan.exposure.revoke()):
            self._mailbox.call_later(_REVOKE_RETRY_S, partial(self._let_go, number, loan))
            return
        if loan.exposure is not None and self._proc.backend.remote_memory is not None:
            self._proc.backend.remote_memory.forget(loan.exposure.ticket)
        for callback in self._ending.pop(number):
            callback()

    def _answer(
        self, peer: str, request: _Transfer | RdmaDrop, status: int, payload: Payload = b""
    ) -> None:
        self._mailbox.send(peer, RdmaDone(request.port, status, payload), -request.number)

    def _loan_for(self, peer: str, request: _Transfer) -> _Loan | None:
        loan = self._loans.get(request.number)
        if loan is None:
            self._answer(peer, request, DROPPED if request.owner in self.lenders else OWNER_ENDED)
        return loan

    def _on_read(self, peer: str, request: RdmaRead) -> None:
        offset, size = request.offset, request.size
        if loan := self._loan_for(peer, request):
            self._serve(peer, request, loan, lambda: as_payload(loan.memory.load(offset, size)))

    def _place_write(self, peer: str, request: RdmaWrite) -> Placement | None:
        loan = self._loans.get(request.number)
        if loan is None:
            return Placement(None)
        if loan.memory.staged:
            return None
        try:
            placement = Placement([loan.memory.load(request.offset, request.size)])
        except RuntimeError:
            return None  # `_on_write` will meet the same error, and report it
        loan.incoming[placement] = peer
        return placement

    def _on_write(self, peer: str, request: RdmaWrite) -> None:
        offset, payload = request.offset, request.payload
        if (loan := self._loan_for(peer, request)) is None:
            return
        if isinstance(payload, Placement):
            loan.incoming.pop(payload, None)
            self._answer(peer, request, DONE)
        else:
            data = payload if isinstance(payload, bytes) else payload[0]
            self._serve(peer, request, loan, lambda: loan.memory.store(offset, data))

    def _on_drop(self, peer: str, request: RdmaDrop) -> None:
        self.end(request.number, partial(self._answer, peer, request, DONE))

    def _forget_writes_from(self, id: str) -> None:
        for loan in self._loans.values():
            for placement in [p for p, peer in loan.incoming.items() if ids.contains(id, peer)]:
                del loan.incoming[placement]

    def _serve(
        self, peer: str, request: _Transfer, loan: _Loan, work: Callable[[], Payload | None]
    ) -> None:
        def run() -> None:
            try:
                status, payload = DONE, work() or b""
            except Exception as error:
                status, payload = BROKEN, headline(error).encode(errors="replace")
            with self._mailbox.lock:
                loan.staging -= 1
                if isinstance(payload, Borrowed):
                    loan.outgoing = [entry for entry in loan.outgoing if entry[1]()]
                    loan.outgoing.append((peer, weakref.ref(payload)))
                self._answer(peer, request, status, payload)

        loan.staging += 1
        if not loan.memory.staged:
            run()
            return
        # A copy to or from a GPU can wait for its kernels, which the I/O thread must not.
        self._to_stage.append(run)
        if len(self._to_stage) == 1:
            self._proc.backend.start_thread("rdma staging", self._stage)

    def _stage(self) -> None:
        while True:
            self._to_stage[0]()
            with self._mailbox.lock:
                self._to_stage.popleft()
                if not self._to_stage:
                    return

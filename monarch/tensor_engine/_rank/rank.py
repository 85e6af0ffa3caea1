"""What the streams of one rank share: queues, turns, marks, groups and reports of errors."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, Final, Protocol

from monarch.runtime import ids, messages
from monarch.runtime.proc.calling import Port, Readiness
from monarch.runtime.proc.serving import Cell
from monarch.runtime.roster import Target
from monarch.runtime.seam import Doorbell
from monarch.tensor_engine._rank.ledger import Holder, Ledger
from monarch.tensor_engine._wire.commands import Acknowledge, ErrorReport, Reply

_GROUPS_WATCH_S: Final = 1.0


class PeersStranded(Exception):
    """This rank cannot take part, so its peers would wait for ever. It ends the engine."""


class _Sibling(Holder, Protocol):
    """A stream, as the rank's others see it."""

    bell: Doorbell


class Countdown:
    """An `Acknowledge`, on its way through `count` streams."""

    def __init__(self, count: int, port: Port[Any], command: Acknowledge) -> None:
        self.count = count
        self.port = port
        self.number, self.is_last = command


class Rank:
    def __init__(
        self, cell: Cell, streams: Mapping[str, _Sibling], store_address: Callable[[], str]
    ) -> None:
        self.cell = cell
        self.proc = cell.proc
        self.number = ids.rank_of(self.proc.id)
        self.store_address = store_address  # where the members of a process group meet
        self.queues: dict[int, deque[Any]] = {}
        self.marks: dict[str, int] = {}  # by stream, the last that it has passed
        self.turns: deque[str] = deque()  # the streams that are to launch on the GPU, in order
        self.communicators: dict[tuple[int, ...], Any] = {}  # the engine's cuda groups, by members
        self.devices = self.proc.backend.devices
        self.stopped = False
        self.on_results: list[Any] = []  # each is given the stream, an op's name and its results
        self.ledger: Ledger | None = None
        self._streams = streams
        self._groups: list[Any] = []  # every one that was formed
        self._reports: dict[int, ErrorReport] = {}  # by seq
        self._acked_in: dict[int, int] = {}  # the acknowledgement that first held each

    def wake_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.bell.ring()

    def keep_group(self, group: Any) -> None:
        """Until the engine stops, since torch would abort its queued work if it were collected."""
        with self.proc.mailbox.lock:
            if self.stopped:
                raise PeersStranded("its engine has ended")
            self._groups.append(group)
            if len(self._groups) == 1 and self.devices.has_gpus:
                self._watch_groups()

    def require_sound_groups(self) -> None:
        if any(map(self.devices.has_failed, self._groups)):
            raise PeersStranded(
                "a collective failed after its launch. Run with NCCL_DEBUG=WARN to see why"
            )

    def _watch_groups(self) -> None:
        """The streams cannot, as they may be waiting for the kernel that has failed."""
        if not self.stopped:
            try:
                self.require_sound_groups()
            except PeersStranded as error:
                self.cell.fail(error, "the GPU's communication")
            else:
                self.proc.mailbox.call_later(_GROUPS_WATCH_S, self._watch_groups)

    def stop(self) -> None:
        """After an orderly end no kernel is left. Otherwise one may be waiting for a dead peer."""
        with self.proc.mailbox.lock:
            self.stopped = True
            groups, self._groups = self._groups, []
        try:
            self.devices.abort(groups)
        finally:
            self.wake_streams()

    def call_roll(self) -> Readiness:
        """It fails if any rank of the engine has ended."""
        roster = self.cell.roster
        return self.proc.calls.readiness(self.cell, Target(roster, roster.shape))

    def start_ledger(self, meta_only: bool, capacity_bytes: float) -> None:
        ledger = Ledger(meta_only, capacity_bytes)
        for stream in list(self._streams.values()):
            ledger.add(stream, "made earlier", list(stream.values.values()))
        self.on_results.append(ledger.add)
        self.ledger = ledger

    def note(self, report: ErrorReport) -> None:
        self._reports.setdefault(report.seq, report)

    def reply(
        self, port: Port[Any], values: list[Any], is_decisive: Callable[[ErrorReport], bool]
    ) -> None:
        reports = list(self._reports.values())
        status = messages.RAISED if any(map(is_decisive, reports)) else messages.VALUE
        port._send(status, self.proc.serializer.dumps(Reply(reports, values)))

    def acknowledge(self, countdown: Countdown) -> None:
        with self.proc.mailbox.lock:
            countdown.count -= 1
            if countdown.count > 0:
                return
            for seq in list(self._reports):
                self._acked_in.setdefault(seq, countdown.number)
        self.reply(countdown.port, [], lambda _: False)

    def forget_reports(self, retired: int) -> None:
        """The controller has those that were in its first `retired` acknowledgements."""
        if not self._acked_in:
            return
        with self.proc.mailbox.lock:
            for seq in [seq for seq, number in self._acked_in.items() if number <= retired]:
                del self._acked_in[seq], self._reports[seq]

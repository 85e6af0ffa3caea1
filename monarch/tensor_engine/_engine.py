"""One proc mesh's engine: batches commands, keeps within reach of the workers, and fences."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, TypeVar

from monarch.runtime.proc import Future
from monarch.tensor_engine import _stacks
from monarch.tensor_engine._client import Batch, RankClient, Replies, Reply, block_on
from monarch.tensor_engine._commands import ACK, FENCE, MARK, SEQ, Command, Run
from monarch.tensor_engine._handles import Bin, Handle, Site, is_collecting
from monarch.tensor_engine._history import Entry, Fate, History
from monarch.tensor_engine._state import state

if TYPE_CHECKING:
    from monarch.tensor_engine._mesh import DeviceMesh
    from monarch.tensor_engine._stream import Stream

T = TypeVar("T")

BATCH_OPS: Final = 96
WINDOW_OPS: Final = 1024
WINDOWS_AHEAD_MAX: Final = 8
_BYTES_PER_OP: Final = 16 << 10  # data in a command counts as ops at this rate
_FLUSH_DELAY_S: Final = 1e-3
_BUSY_FLUSH_DELAY_S: Final = 4e-3  # after a timed batch, as each wakes several threads
_IDLE_STREAM: Final = "(idle)"


def entry(
    seq: int, inputs: Sequence[Handle], outputs: Sequence[Handle], mutated: Sequence[Handle]
) -> Entry:
    reads: list[Fate] = []
    writes: list[Fate] = []
    for handle in inputs:
        reads += handle.fates
    for handle in outputs:
        writes.append(handle.fates[0])
    for handle in mutated:
        writes.append(handle.storage)
    return seq, state.stack or _stacks.capture(), reads, writes


class _LiveBin(Bin):
    def __init__(self, flush_soon: Callable[[], None]) -> None:
        # The garbage collector runs at no fixed point, so what it frees must cause no message and
        # wake no stream, or simulations would not repeat. It rides with other work.
        self.collected = Bin()
        self._flush_soon = flush_soon

    def add(self, site: Site | None, command: Command) -> None:
        if is_collecting():
            self.collected.append((site, command))
        else:
            self.append((site, command))
            self._flush_soon()


class Engine:
    is_mock = False
    has_user_groups = False

    def __init__(self, connect: Callable[["Engine"], RankClient]) -> None:
        self.numbers = itertools.count(1)  # refs, seqs and ids
        self.bin = _LiveBin(self.flush_soon)
        self.history = History()
        self.predictions: dict[object, Any] = {}  # of remote functions
        self.exited = False
        self.before_exit: Callable[[], None] = lambda: None
        self.after_exit: Callable[[], None] = lambda: None
        self._sites: dict[tuple[object, Stream], Site] = {}
        self._streams: dict[Stream, str] = {}
        # For each stream, the marks on others that a failure may have come from.
        self._upstream: dict[str, dict[str, int]] = {}
        self._collected: dict[Site | None, list[Command]] = {}
        self._runs: list[Run] = []
        self._site: Site | None = None  # of the last run
        self._batches = itertools.count(1)
        self._in_doubt: Batch | None = None
        self._unsent_ops = 0
        self._window_ops = 0
        self._acks: deque[Replies] = deque()
        self._retired = 0
        self._flush_due = False
        self._retiring = threading.Lock()
        self.client = connect(self)
        self.lock = self.client.lock

    def site(self, mesh: "DeviceMesh", stream: "Stream") -> Site:
        key = (mesh._key, stream)
        with self.lock:
            if key not in self._sites:
                name = stream.name
                if stream not in self._streams and name in self._streams.values():
                    name = f"{name}#{len(self._streams)}"
                ranks = None if len(mesh) == len(self.client.procs.shape) else mesh._shape
                self._sites[key] = Site(mesh, stream, self._streams.setdefault(stream, name), ranks)
            return self._sites[key]

    def issue(
        self,
        site: Site,
        command: Command,
        inputs: Sequence[Handle],
        outputs: Sequence[Handle],
        mutated: Sequence[Handle],
    ) -> None:
        self.submit(site, command, entry(command[SEQ], inputs, outputs, mutated))
        if self._unsent_ops >= BATCH_OPS:
            self.keep_pace()

    def submit(self, site: Site | None, command: Command, its_entry: Entry | None = None) -> None:
        """With no site, it is for each worker itself."""
        if self.exited:
            self.require_running()
        with self.lock:
            bin = self.bin
            while bin:
                its_site, free = bin.popleft()
                self._put(its_site, free)
            if bin.collected or self._collected:
                self._free_collected(site)
            if its_entry is not None:
                self.history.newest.append(its_entry)
            self._put(site, command)
            self._unsent_ops += 1
        if not self._flush_due:
            self.flush_soon()

    def require_running(self) -> None:
        if self.exited:
            raise RuntimeError("this mesh's tensor engine has exited")
        if self.client.loss is not None:
            self.client.raise_loss()

    def weigh(self, size_bytes: int) -> None:
        self.count(size_bytes // _BYTES_PER_OP)

    def count(self, ops: int) -> None:
        self._unsent_ops += ops

    def cross(self, source: Site, target: Site) -> None:
        """Data went from one stream to another, so a fence on the second answers for the first."""
        if source.name != target.name:
            with self.lock:
                upstream = self._upstream.setdefault(target.name, {})
                for name, mark in self._upstream.get(source.name, {}).items():
                    upstream[name] = max(mark, upstream.get(name, 0))
                if source.mesh != target.mesh or source.ranks is not None:
                    mark = upstream[source.name] = next(self.numbers)
                    self._put_everywhere(source.name, (MARK, mark, (), ()))
                upstream.pop(target.name, None)

    def fence(
        self, site: Site, ref: int | None, fails_fast: bool = False, inputs: Sequence[Handle] = ()
    ) -> Replies:
        """Every rank replies once it has come this far, with the value of `ref` if it has one."""
        with self.lock:
            return self._send(self.client.ask, self._fence_run(site, ref, fails_fast, inputs))

    def fence_each(self, site: Site, ref: int) -> Sequence[Future[Reply]]:
        """Only the site's own ranks reply, each to a Future of its own, in order of arrival."""
        with self.lock:
            self.flush()
            batch = ([self._fence_run(site, ref, False, ())], self._retired, 0)
            return self.client.ask(batch, site.mesh._shape, arrivals=True).arrivals

    def _fence_run(
        self, site: Site, ref: int | None, fails_fast: bool, inputs: Sequence[Handle]
    ) -> Run:
        marks = dict(self._upstream.get(site.name, {}))
        refs = [handle.ref for handle in inputs] if self.has_user_groups else []
        holders = inputs[0].storage.site.mesh._shape if refs else None
        command = (FENCE, next(self.numbers), refs, (ref,), marks, fails_fast, holders)
        return site.name, None, [command]

    def flush_soon(self, delay_s: float = _FLUSH_DELAY_S) -> None:
        if not self._flush_due:
            self._flush_due = True
            try:
                self.client.call_later(delay_s, self._flush_on_time)
            except BaseException:
                self._flush_due = False
                raise

    def flush(self) -> None:
        with self.lock:
            if self._runs or self.bin or self._in_doubt:
                self._send(self.client.tell)

    def keep_pace(self) -> None:
        """Sends the batch, and waits if the workers are too far behind."""
        if self._window_ops + self._unsent_ops < WINDOW_OPS:
            self.flush()
            return
        self.close_window()
        self.retire()
        while len(self._acks) > WINDOWS_AHEAD_MAX:
            block_on(self._acks[0])
            self.retire()

    def close_window(self) -> Future[Any]:
        with self.lock:
            self._free_collected(None)
            for site in list(self._collected):  # an ACK wakes every stream anyway
                self._free_collected(site)
            number = self._retired + len(self._acks) + 1
            ack = self._send(self.client.ask, (None, None, [(ACK, number, (), ())]))
            self._acks.append(ack)
            self._window_ops = 0
            self.history.close_window()
            return ack

    def retire(self) -> None:
        with self._retiring:
            while self._acks and self._acks[0]._ready():
                replies = self._acks[0].get()
                with self.lock:
                    for reports, _ in replies.values():
                        self.history.learn(reports)
                    self.history.retire_window()
                    self._acks.popleft()
                    self._retired += 1

    def exit(self) -> None:
        if self.exited:
            return
        try:
            self.before_exit()
            self._drain()
        finally:
            self.exited = True
            block_on(self.client.stop())
            self.after_exit()
        self.raise_unseen()

    def _drain(self) -> None:
        ack = self.close_window()
        if self.has_user_groups:
            try:
                block_on(ack, self.client.stop_timeout_s)
            except TimeoutError:
                # A function that raised before its collective leaves the other ranks in it.
                with self.lock:
                    idle: Run = (_IDLE_STREAM, None, [(FENCE, 0, (), (None,), {}, False, None)])
                    replies = self.client.ask(([idle], self._retired, 0))
                reports = [it for its, _ in block_on(replies).values() for it in its]
                if any(report.had_groups for report in reports):
                    self.history.learn(reports)
                    for _ in self._acks:
                        self.history.retire_window()
                    return
        block_on(ack)
        self.retire()

    def raise_unseen(self) -> None:
        """Raises the first failure that nobody has fetched; the rest count as seen with it."""
        unseen = [failure for failure in self.history.unseen if not failure.seen]
        self.history.unseen = []
        if unseen:
            raise unseen[0].exception(self.client.serializer)

    def _flush_on_time(self) -> None:
        self._flush_due = False
        if self._unsent_ops:
            self.flush_soon(_BUSY_FLUSH_DELAY_S)  # more is likely to follow
        self.flush()

    def _put(self, site: Site | None, command: Command) -> None:
        if site is None:
            self._put_everywhere(None, command)
        elif site is self._site:
            self._runs[-1][2].append(command)
        else:
            self._runs.append((site.name, site.ranks, [command]))
            self._site = site

    def _put_everywhere(self, stream: str | None, command: Command) -> None:
        self._site = None
        self._runs.append((stream, None, [command]))

    def _free_collected(self, site: Site | None) -> None:
        """Only on a site that is about to have work."""
        while self.bin.collected:
            its_site, command = self.bin.collected.popleft()
            self._collected.setdefault(its_site, []).append(command)
        for command in self._collected.pop(site, ()):
            self._put(site, command)

    def _send(self, send: Callable[[Batch], T], *last: Run) -> T:
        """After Ctrl-C nobody knows which ranks have a batch, so it goes again, by its number."""
        if self._in_doubt is not None:
            self.client.tell(self._in_doubt)
        while self.bin:
            self._put(*self.bin.popleft())
        runs, number = self._runs, next(self._batches)
        self._in_doubt, self._runs, self._site = (runs, self._retired, number), [], None
        self._window_ops += self._unsent_ops
        self._unsent_ops = 0
        result = send(([*runs, *last], self._retired, number))
        self._in_doubt = None
        return result

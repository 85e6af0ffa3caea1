"""Simulated connections: ordered byte streams with latency, bandwidth, resets and partitions."""

import dataclasses
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING, Final, Protocol

from monarch._public import public
from monarch.runtime.seam import Connection, Receiver
from monarch.runtime.transport import wire
from monarch.runtime.util import Buffer
from monarch.sim._channel import Stays
from monarch.sim._scheduler import NS_PER_S, Timer, nanoseconds

if TYPE_CHECKING:
    from monarch.sim._backend import SimHost, SimProc
    from monarch.sim._world import World

Pair = tuple[float, float]

# Pickles vary by a few bytes between interpreters, and the schedule must not. So only the chunks
# of large messages use bandwidth, in whole pages.
_PAGE_BYTES: Final = 4096
_KIND_OFFSET: Final = 4  # in a frame's header


@public("monarch.sim")
@dataclasses.dataclass(frozen=True)
class Network:
    """The speed of a Simulation's network. Each field is one number, or a pair: the figure within a
    host, and the figure between hosts.

    Args:
        latency: The seconds that every message takes.
        jitter: The most seconds that are added to that at random.
        bandwidth: Bytes a second. Only messages over 64 KiB take time for their size.

    Raises:
        ValueError: A time is negative or infinite, or a bandwidth is not above 0.
    """

    latency: float | Pair = (20e-6, 100e-6)
    jitter: float | Pair = (20e-6, 100e-6)
    bandwidth: float | Pair = (10e9, 3e9)

    def __post_init__(self) -> None:
        for name in ("latency", "jitter", "bandwidth"):
            value = getattr(self, name)
            numbers = value if isinstance(value, tuple) and len(value) == 2 else (value,)
            for number in numbers:
                valid = isinstance(number, int | float) and (
                    number > 0 if name == "bandwidth" else 0 <= number < math.inf
                )
                if not valid:
                    least = "above 0" if name == "bandwidth" else "of at least 0"
                    raise ValueError(
                        f"Network {name} must be a number {least}, or a pair of them; got {value!r}"
                    )

    def _for(self, same_host: bool) -> tuple[int, int, float]:
        """Latency and jitter in nanoseconds, and nanoseconds a byte."""
        latency, jitter, bandwidth = (
            value[not same_host] if isinstance(value, tuple) else value
            for value in (self.latency, self.jitter, self.bandwidth)
        )
        return nanoseconds(latency), nanoseconds(jitter), NS_PER_S / bandwidth


class SimConnection(Connection, Stays):
    """One end. It holds what is on its way to it, in order."""

    peer: "SimConnection"

    def __init__(self, fabric: "Fabric", proc: "SimProc", remote: "SimHost") -> None:
        self.proc = proc
        self.remote = remote
        self.receiver: Receiver | None = None
        self.open = True
        self._fabric = fabric
        self._scheduler = fabric.world.scheduler
        self._choices = fabric.world.choices
        self._latency_ns, self._jitter_ns, self._ns_per_byte = fabric.paths[proc.host is remote]
        self._inbound: deque[Buffer | Callable[[], None] | None] = deque()
        self._arrived = 0  # how many of those are due, but held by a partition
        self._wire_free_ns = 0
        self._last_arrival_ns = 0
        proc.connections[self] = None

    def write(self, data: Buffer) -> None:
        if not self.open:
            return
        if type(data) is memoryview:
            self.peer.expect(bytes(data), len(data) & -_PAGE_BYTES)
        elif data[_KIND_OFFSET] == wire.MESSAGE:
            choices = self._choices
            choices.messages = number = choices.messages + 1
            self.peer.expect(data, 0, choices.delays_ns.get(number, 0))
        else:
            self.peer.expect(data)

    def reset(self) -> None:
        """Both directions lose what is in flight."""
        self.peer.discard_inbound()
        self.close()

    def discard_inbound(self) -> None:
        self._inbound = deque(item if callable(item) else None for item in self._inbound)

    def close(self) -> None:
        if self.open:
            self.peer.expect(self.peer.end)
            self.end()

    def end(self, refused: bool = False) -> None:
        """Drops what has not arrived, and tells the receiver."""
        if self.open:
            self.open = False
            self._inbound.clear()
            del self.proc.connections[self]
            if receiver := self.receiver:
                self._scheduler.after(0, self.proc, lambda: receiver.closed(refused))

    def expect(self, item: Buffer | Callable[[], None], size: int = 0, delay_ns: int = 0) -> None:
        if not self.open:
            return
        scheduler = self._scheduler
        now_ns = sent_ns = scheduler.now_ns
        if size or self._wire_free_ns > now_ns:
            sent_ns = max(now_ns, self._wire_free_ns) + int(size * self._ns_per_byte)
            self._wire_free_ns = sent_ns
        arrival_ns = (
            sent_ns + self._latency_ns + int(self._choices.jitter() * self._jitter_ns) + delay_ns
        )
        if arrival_ns < self._last_arrival_ns:
            arrival_ns = self._last_arrival_ns
        self._last_arrival_ns = arrival_ns
        self._inbound.append(item)
        scheduler.after(arrival_ns - now_ns, self.proc, self.deliver)

    def deliver(self, arrivals: int = 1) -> None:
        self._arrived += arrivals
        if self._fabric.troubled and not self._fabric.passes(self.remote, self.proc.host):
            self._fabric.held[self] = None
            return
        while self._arrived and self.open:
            self._arrived -= 1
            item = self._inbound.popleft()
            if callable(item):
                item()
            elif item is not None and self.receiver is not None:
                self.receiver.received(item)


@dataclasses.dataclass(eq=False)
class Cut:
    """No traffic leaves `hosts` for `others` (None: all the rest), nor returns unless one-way."""

    hosts: "frozenset[SimHost]"
    others: "frozenset[SimHost] | None" = None
    one_way: bool = False

    def stops(self, source: "SimHost", destination: "SimHost") -> bool:
        return self._outward(source, destination) or (
            not self.one_way and self._outward(destination, source)
        )

    def _outward(self, source: "SimHost", destination: "SimHost") -> bool:
        beyond = (
            destination not in self.hosts if self.others is None else destination in self.others
        )
        return source in self.hosts and beyond


class Watch(Protocol):
    def review(self) -> None:
        """A proc froze or thawed, or a partition began or ended."""


class SilenceWatch(Stays):
    """Stands in for a heartbeat: silence is worked out from the faults, and costs no events."""

    def __init__(
        self, proc: "SimProc", host: "SimHost", timeout_s: float, on_silent: Callable[[], None]
    ) -> None:
        self._fabric = proc.world.fabric
        self._proc = proc
        self._host = host
        self._timeout_ns = nanoseconds(timeout_s)
        self._on_silent = on_silent
        self._verdict: Timer | None = None
        self.number = next(self._fabric.watch_numbers)
        for end in (proc.host, host):
            self._fabric.silence_watches[end][self] = None
        self.review()

    def cancel(self) -> None:
        for end in (self._proc.host, self._host):
            self._fabric.silence_watches[end].pop(self, None)
        self._call_off()

    def review(self) -> None:
        ours, theirs, passes = self._proc.host, self._host, self._fabric.passes
        if self._proc.dead:
            self.cancel()
        elif not theirs.agent.freezes and passes(ours, theirs) and passes(theirs, ours):
            self._call_off()
        elif self._verdict is None:
            scheduler = self._proc.world.scheduler
            self._verdict = scheduler.timer(self._timeout_ns, self._proc, self._on_silent)

    def _call_off(self) -> None:
        if self._verdict is not None:
            self._verdict.cancel()
            self._verdict = None


class Fabric(Stays):
    def __init__(self, world: "World", network: Network) -> None:
        self.world = world
        self.paths = {same_host: network._for(same_host) for same_host in (True, False)}
        self.troubled = False
        self.held: dict[SimConnection, None] = {}
        self.watches: dict[Watch, None] = {}
        # These two are by host, so that a fault costs in proportion to what it strikes.
        self.silence_watches: dict[SimHost, dict[SilenceWatch, None]] = defaultdict(dict)
        self._cuts: dict[SimHost, dict[Cut, None]] = {}
        self.watch_numbers = itertools.count()
        self._listeners: dict[str, tuple[SimProc, Callable[[Connection], Receiver]]] = {}

    def listen(self, proc: "SimProc", accept: Callable[[Connection], Receiver]) -> None:
        self._listeners[proc.address] = (proc, accept)

    def unlisten(self, proc: "SimProc") -> None:
        self._listeners.pop(proc.address, None)

    def connect(self, proc: "SimProc", address: str, receiver: Receiver) -> Connection:
        host = self.world.host_at(address)
        assert host.gateway or not proc.host.gateway, "no connection leads out through a gateway"
        listener, _ = self._listeners.get(address) or (host.kernel, None)
        ours = SimConnection(self, proc, host)
        theirs = SimConnection(self, listener, proc.host)
        ours.peer, theirs.peer, ours.receiver = theirs, ours, receiver

        def knock() -> None:
            if address in self._listeners:
                theirs.receiver = self._listeners[address][1](theirs)
            else:
                ours.expect(lambda: ours.end(refused=True))
                theirs.end()

        theirs.expect(knock)
        return ours

    def link_time(self, size_bytes: float, hops: int, same_host: bool) -> float:
        latency_ns, _, ns_per_byte = self.paths[same_host]
        return (hops * latency_ns + size_bytes * ns_per_byte) / NS_PER_S

    def passes(self, source: "SimHost", destination: "SimHost") -> bool:
        cuts = (*self._cuts.get(source, ()), *self._cuts.get(destination, ()))
        return source is destination or not any(cut.stops(source, destination) for cut in cuts)

    def cut(self, cut: Cut) -> None:
        for host in cut.hosts:
            self._cuts.setdefault(host, {})[cut] = None
        self.changed(cut.hosts)

    def mend(self, cut: Cut) -> None:
        for host in cut.hosts & self._cuts.keys():
            self._cuts[host].pop(cut, None)
            if not self._cuts[host]:
                del self._cuts[host]
        self.changed(cut.hosts)

    def changed(self, hosts: "Collection[SimHost]") -> None:
        """Something on those hosts froze or thawed, or a cut around them began or ended."""
        self.troubled = bool(self._cuts)
        silences = {watch for host in hosts for watch in self.silence_watches[host]}
        for watch in (*sorted(silences, key=lambda it: it.number), *self.watches):
            watch.review()
        for connection in [it for it in self.held if it.remote in hosts or it.proc.host in hosts]:
            del self.held[connection]
            self.world.scheduler.after(0, connection.proc, partial(connection.deliver, 0))

"""The `Backend` of a node that lives in a real process."""

import asyncio
import glob
import os
import random
import secrets
import socket
from collections.abc import Callable
from functools import cached_property

import uvloop

from monarch.backends.hosts import HostProcess, InProcessBackend, InProcessHost, heard_at
from monarch.backends.net import (
    BEATS_PER_TIMEOUT,
    Accept,
    Echo,
    Heartbeat,
    Network,
    OutsidersBeats,
    addresses,
    admission,
)
from monarch.backends.node import shared_memory
from monarch.backends.node.inspection import ProcessInspector
from monarch.backends.node.segments import SegmentPool
from monarch.backends.node.shared_memory import SharedMemory
from monarch.backends.system import (
    IoLoop,
    ReadingDoorbell,
    ReadingLoop,
    SpinningDoorbell,
    Timer,
    interrupt,
)
from monarch.backends.trust import Contexts, Credentials, handshake
from monarch.backends.workers import Attachment
from monarch.runtime import ids
from monarch.runtime.errors import MeshFailure
from monarch.runtime.seam import (
    Cancellable,
    Connection,
    Devices,
    Doorbell,
    Receiver,
)
from monarch.runtime.util import open_files, standard_streams

FAULT_DIRECTOR_VARIABLE = "MONARCH_FAULT_DIRECTOR"  # set by `monarch run --faults`


class _Unwatched:
    def cancel(self) -> None:
        pass


class RealBackend(InProcessBackend):
    preloads = True

    def __init__(
        self,
        io: IoLoop,
        credentials: Credentials,
        bind: str,
        on_exit: Callable[[int], None] = os._exit,
        listener: tuple[socket.socket, str] | None = None,
    ) -> None:
        """It listens at `bind`, or on the given socket; the hosts that it starts, beside that."""
        self.job = credentials.name
        self.is_locked = lambda: False
        self.pid = os.getpid()
        self.random = random.Random()
        self.io = io
        self.inspector = ProcessInspector(io)
        self.network = Network(
            io, credentials.token, Contexts(credentials.tls) if credentials.tls else None
        )
        self.remote_memory = (
            SharedMemory(io, credentials.controller_pid) if shared_memory.is_supported() else None
        )
        self.segments: SegmentPool | None = (
            SegmentPool(io) if shared_memory.is_supported() else None
        )
        self.credentials = credentials
        self._bind = bind
        self._on_exit = on_exit
        self._listener, self.address = listener or addresses.bind(bind)
        worker, extension = ids.split_extension(self.address)
        self.network.worker = worker if extension else None
        self._outsiders_beats = OutsidersBeats(self.network)
        self._hosts: dict[str, HostProcess | InProcessHost] = {}
        self._attachments: dict[str, Attachment] = {}

    @cached_property
    def devices(self) -> Devices:
        from monarch.backends.node.devices import RealDevices

        return RealDevices(self, self.address)

    @open_files.explained()
    def sibling(self, on_exit: Callable[[int], None]) -> "RealBackend":
        """The backend of another node in this process."""
        sibling = RealBackend(self.io, self.credentials, addresses.beside(self._bind), on_exit)
        sibling.machine = self.machine
        return sibling

    def doorbell(self) -> Doorbell:
        bell: SpinningDoorbell
        if (readers := self.io.readers) is None:
            bell = SpinningDoorbell()
        else:
            bell = reading = ReadingDoorbell()
            reading.readers, reading.is_locked = readers, self.is_locked
        bell.io = self.io
        return bell

    @open_files.explained()
    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        standard_streams.plug()
        readers = self.io.readers
        return uvloop.new_event_loop() if readers is None else ReadingLoop(self.io, readers)

    def unique_name(self) -> str:
        return secrets.token_hex(6)

    def gpu_count(self) -> int:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return len(glob.glob("/dev/nvidia[0-9]*"))
        return sum(1 for device in visible.split(",") if device.strip() not in ("", "-1"))

    def call_later(self, delay_s: float, callback: Callable[[], None]) -> Cancellable:
        return Timer(self.io, delay_s, callback)

    def listen(self, accept: Accept) -> str:
        services: dict[int, Accept] = {
            handshake.MAILBOX: accept,
            handshake.HEARTBEAT: Echo,
            handshake.OUTSIDERS_HEARTBEAT: self._outsiders_beats.accept,
        }
        if self.network.join_key is not None:
            services[handshake.JOIN] = self.admit
        self.network.serve(self._listener, services)
        return self.address

    @property
    def invitation(self) -> admission.Admission:
        return admission.Admission(self.credentials, self._bind)

    def admit(self, connection: Connection) -> Receiver:
        return admission.Admitting(self.invitation, connection)

    def connect(self, address: str, receiver: Receiver) -> Connection:
        return self.network.dial(address, handshake.MAILBOX, receiver)

    def watch_host(self, host: str, timeout_s: float, on_silent: Callable[[], None]) -> Cancellable:
        address = heard_at(host)
        if not ids.can_dial(self.address, host) and address == ids.host_address(host):
            return self._outsiders_beats.watch(address, timeout_s, on_silent)
        if not (address and ids.can_dial(self.address, address)):
            return _Unwatched()
        outsider = "" if ids.can_dial(address, self.address) else self.address
        return Heartbeat(self.network, address, timeout_s, on_silent, outsider)

    def fence_host(self, host: str) -> None:
        if isinstance(started := self._hosts.get(host), HostProcess):
            self.io.call_soon(started.end, lambda: None)
        elif attachment := self._attachments.get(host):
            self.io.call_soon(attachment.fence)

    def silence_lag_s(self, timeout_s: float) -> float:
        return 2 * timeout_s / BEATS_PER_TIMEOUT  # a beat out of step, and one to kill procs in

    @open_files.explained()
    def start_host(self, in_process: bool) -> str:
        host: HostProcess | InProcessHost
        if in_process:
            host = InProcessHost(self.io, self.sibling)
        else:
            host = HostProcess(self.io, self.credentials, addresses.beside(self._bind))
        self._hosts[host.id] = host
        self.credentials = self.credentials.started_on(host.id)
        return host.id

    def settle_beside(self, machine: str) -> str:
        """Gives a fork a host of its own that costs no process, on the machine of that host."""
        self.machine = machine
        host = InProcessHost(self.io, self.sibling, heard_at(machine))
        self._hosts[host.id] = host
        return host.id

    def end_host(self, host: str, on_ended: Callable[[], None]) -> None:
        ending = self._attachments.pop(host, None) or self._hosts.pop(host)
        self.io.call_soon(ending.end, on_ended)

    def attach_host(
        self,
        worker: str,
        owner: str,
        tls: tuple[str, str] | None,
        on_attached: Callable[[str | None], None],
    ) -> str:
        if tls is not None and tls != tuple(self.credentials.tls or ()):
            how = "with other TLS files" if self.credentials.tls else "without TLS"
            raise RuntimeError(
                f"this job has started {how}."
                " Call attach_to_workers() before making any other mesh, or start with"
                " enable_transport(..., ca=..., private_key=...)"
            )
        others = list(self._attachments.values())
        attachment = Attachment(
            self.network, self.credentials, self.settings, worker, owner, on_attached, others
        )
        self._attachments[attachment.id] = attachment
        return attachment.id

    def end_worker(self, host: str, on_ended: Callable[[], None]) -> None:
        self.io.call_soon(self._attachments.pop(host).end_worker, on_ended)

    def exit(self, code: int) -> None:
        self._on_exit(code)

    def let_script_meet_failure(self, is_over: Callable[[], bool]) -> bool:
        return interrupt.let_script_meet_failure(is_over)

    def interrupt_controller(self, failure: MeshFailure, is_over: bool) -> None:
        interrupt.interrupt_script(is_over)

    def close(self) -> None:
        """On the I/O thread, for a node whose process lives on."""
        self.network.close()
        if self.segments is not None:
            self.segments.close()
        while self._attachments:
            self._attachments.popitem()[1].abandon()
        while self._hosts:
            self._hosts.popitem()[1].end(lambda: None)

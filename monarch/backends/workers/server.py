"""A worker: it starts a host for each client that attaches, and passes connections on to it.

It runs no user code and keeps no watch on its clients. Each host does that, and ends itself.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any, Final

from monarch.backends.hosts import HostProcess, Tenancy
from monarch.backends.net import (
    HANDSHAKE_TIMEOUT_S,
    HANDSHAKES_MAX,
    Network,
    addresses,
    gateway,
    handover,
    heartbeat,
    overflow,
)
from monarch.backends.system import IoLoop, notices, processes
from monarch.backends.trust import (
    BANNER,
    Credentials,
    Handshake,
    Rejected,
    handshake,
    join_key,
    tls,
)
from monarch.backends.workers import protocol
from monarch.backends.workers.passages import Passages
from monarch.backends.workers.protocol import Conversation, Problem
from monarch.runtime import ids
from monarch.runtime.util import open_files

_ACCEPT_RETRY_S: Final = 0.1
_HANDOVER_RETRY_MAX_S: Final = 0.1

logger = logging.getLogger("monarch")


class WorkerServer:
    NOTICES = notices.NOTICES

    def __init__(
        self, address: str, token: bytes, files: tls.Files | None, on_ended: Callable[[], None]
    ) -> None:
        """Listens at once, and serves on a thread of its own."""
        self._token = token
        self._versions = protocol.versions()
        self._files = files
        self._tls = tls.Contexts(files) if files else None
        self._on_ended = on_ended
        self._hosts: dict[str, HostProcess] = {}
        self._visits: set[asyncio.Task[None]] = set()
        self._strangers: dict[asyncio.Task[None], None] = {}  # those not yet trusted, oldest first
        self._passages = Passages()
        self._is_draining = False
        self._ending = False
        processes.allow_many_descriptors()
        self._listener, self.address = _listen(address)
        self._io = IoLoop()
        self._reserve = overflow.Reserve()
        self._accepting = self._io.loop.create_task(self._accept())
        self._io.start_thread()

    def end(self) -> None:
        """From any thread. `on_ended` follows once every host is gone."""

        async def end() -> None:
            await self._end_everything()
            self._finish()

        self._io.call_soon(lambda: self._visits.add(self._io.loop.create_task(end())))

    def give_notice(self, number: int) -> None:
        """From any thread. Passes a signal on to the procs. After SIGTERM it ends with them."""

        async def pass_on() -> None:
            hosts = list(self._hosts.values())
            for host in hosts:
                host.give_notice(number)
            if number == signal.SIGTERM:
                self._is_draining = True
                for host in hosts:
                    ended = asyncio.Event()
                    host.when_ended(ended.set)
                    await ended.wait()
                self.end()

        self._io.call_soon(lambda: self._visits.add(self._io.loop.create_task(pass_on())))

    async def _accept(self) -> None:
        while True:
            self._reserve.refill()
            try:
                sock, _ = await self._io.loop.sock_accept(self._listener)
            except OSError as error:
                self._reserve.turn_away(self._listener, error)
                await asyncio.sleep(_ACCEPT_RETRY_S)
                continue
            if len(self._strangers) >= HANDSHAKES_MAX:
                oldest = next(iter(self._strangers))
                del self._strangers[oldest]
                oldest.cancel()
            visit = asyncio.create_task(self._visit(sock))
            self._strangers[visit] = None
            self._visits.add(visit)
            visit.add_done_callback(self._forget)

    def _forget(self, visit: asyncio.Task[None]) -> None:
        self._strangers.pop(visit, None)
        self._visits.discard(visit)

    async def _visit(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, EOFError, Rejected):
            sock.setblocking(False)
            with _telling_of_shortage(sock):
                open_files.require(1)  # either way on takes a second one
            sock.send(BANNER + bytes([self._tls is not None]))
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                extension = await protocol.receive_exactly(sock, handover.EXTENSION_BYTES)
            if extension == handover.TO_THE_WORKER:
                await self._converse(sock)
            elif extension == gateway.THROUGH:
                await self._pass_on(sock)
            else:
                with _telling_of_shortage(sock):
                    await _hand_over(sock, extension.hex())

    async def _pass_on(self, sock: socket.socket) -> None:
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
            await protocol.shake_hands(sock, ours := Handshake(self._token))
        if ours.service == handshake.GATEWAY:
            self._strangers.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
            await self._passages.serve(sock)

    async def _converse(self, sock: socket.socket) -> None:
        loop, reader = self._io.loop, asyncio.StreamReader()
        streams = asyncio.StreamReaderProtocol(reader)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_S) as deadline:
            transport: Any
            transport, _ = await loop.connect_accepted_socket(
                lambda: streams, sock.dup(), ssl=self._tls.server if self._tls else None
            )
            client = Conversation(reader, asyncio.StreamWriter(transport, streams, reader, loop))
            with contextlib.closing(client):
                await client.shake_hands(self._token, dialling=False)
                self._strangers.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
                request = await client.receive()
                deadline.reschedule(None)
                client.send(await self._answer(client, request))
        if request["do"] == protocol.SHUT_DOWN:
            if not self._ending:
                sock.close()
                await self._passages.wait_until_unused()
                await self._end_everything()
            self._finish()

    async def _answer(self, client: Conversation, request: dict[str, Any]) -> str | None:
        try:
            if request["do"] == protocol.ATTACH:
                await self._attach(request, client.mask(request["token"]))
            elif request["do"] == protocol.DETACH:
                await self._end_host(request["host"])
            elif request["do"] == protocol.SHUT_DOWN and self._passages.open:
                self._is_draining = True  # a gateway stays for those who are reached through it
                await asyncio.gather(*map(self._end_host, self._hosts))
            elif request["do"] == protocol.SHUT_DOWN:
                await self._end_everything()
        except Problem as problem:
            return str(problem)
        return None

    async def _attach(self, request: dict[str, Any], token: bytes) -> None:
        host, owner = request["host"], request["owner"]
        for name, ours in self._versions.items():
            if (theirs := request["versions"].get(name, ours)) != ours:
                raise Problem(
                    f"it runs {name} {ours}, and this program runs {name} {theirs}."
                    " Start the worker with the same version"
                )
        if self._ending or self._is_draining:
            raise Problem("it is shutting down")
        credentials = Credentials(
            request["job"], token, os.getpid(), self._files, request["controller"]
        )
        self._hosts = {id: process for id, process in self._hosts.items() if process.running}
        if host not in self._hosts:  # else our answer was lost, and the client is asking again
            key = join_key(request["job"], self._token)
            tenancy = Tenancy(host, owner, request["settings"], key, request.get("under_faults"))
            try:
                self._hosts[host] = HostProcess(
                    self._io, credentials, ids.host_address(host), tenancy
                )
            except OSError as error:
                why = open_files.shortage(error) or error
                raise Problem(f"it could not start a host: {why}") from None
        if ids.gateway_of(host):
            return
        address = ids.host_address(ids.host_of(owner))
        network = Network(self._io, token, self._tls)
        try:
            answered = await heartbeat.answers(network, address, request["timeout_s"])
        except ConnectionError as error:
            await self._end_host(host)
            raise Problem(str(error)) from None
        if not answered:
            await self._end_host(host)
            raise Problem(
                f"it cannot reach this program back at {address}. Let that through the firewall,"
                ' or call enable_transport("tcp://ADDRESS:0") first, with an address of this'
                " machine that the workers can reach, or attach through a gateway with attach_to="
            )

    async def _end_host(self, host: str) -> None:
        if process := self._hosts.get(host):
            ended = asyncio.Event()
            process.end(ended.set)
            await ended.wait()

    async def _end_everything(self) -> None:
        if not self._ending:
            self._ending = True
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
            location = self._listener.getsockname()
            self._listener.close()
            self._reserve.close()
            if isinstance(location, str):
                with contextlib.suppress(OSError):
                    os.unlink(location)
        await asyncio.gather(*map(self._end_host, self._hosts))

    def _finish(self) -> None:
        def stop(_: object) -> None:
            self._io.loop.call_soon(self._io.loop.stop)
            self._on_ended()

        for visit in self._visits - {asyncio.current_task()}:
            visit.cancel()
        asyncio.gather(*self._visits, return_exceptions=True).add_done_callback(stop)


def _listen(address: str) -> tuple[socket.socket, str]:
    advertised, bound = addresses.split(address)
    addresses.parse(advertised)
    listener, advertised = addresses.bind(address, "the worker's address")
    listener.setblocking(False)
    if addresses.is_wildcard(advertised):
        advertised = addresses.with_host(advertised, socket.gethostname())
    if addresses.is_name_for_loopback(bound, resolved := addresses.resolve(bound)):
        logger.warning(
            "%s means %s here, so other machines cannot reach this worker. For them, listen at %s",
            addresses.host(bound),
            addresses.host(resolved),
            f"{advertised}@{addresses.with_host(advertised, '0.0.0.0')}",
        )
    return listener, advertised


@contextlib.contextmanager
def _telling_of_shortage(caller: socket.socket) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        caller.send(overflow.notice(error))
        raise


async def _hand_over(sock: socket.socket, extension: str) -> None:
    delay_s = 0.001
    while True:
        try:
            return handover.give(sock, extension)
        except BlockingIOError:  # a node that is frozen is slow, not dead
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _HANDOVER_RETRY_MAX_S)
        except (ConnectionRefusedError, FileNotFoundError):
            sock.send(handover.NO_SUCH_EXTENSION)
            return None

"""A client's hold on one worker: attaching, detaching, and saying why it could not."""

import asyncio
import contextlib
import errno
import os
import secrets
import socket
import ssl
from collections.abc import Callable, Iterable
from typing import Any, Final

from monarch.backends.net import Network, addresses, gateway, handover, heartbeat, overflow
from monarch.backends.trust import (
    BANNER,
    BANNER_BYTES,
    PRODUCT,
    TOKEN_VARIABLE,
    Credentials,
    Rejected,
    user_token,
)
from monarch.backends.workers import protocol
from monarch.backends.workers.protocol import Conversation, Problem, versions
from monarch.runtime import ids
from monarch.runtime.settings import Settings
from monarch.runtime.util import open_files, printable, standard_streams, warn

_RETRY_S: Final = 0.1
_DETACH_TIMEOUT_S: Final = 2.0  # a host that is not told ends all the same, once its owner has
_ANSWER_SLACK_S: Final = 5.0
_HINT: Final = (
    "Check that `monarch worker --listen` runs there, on an address that this machine can reach:"
    " where a machine's own name means 127.0.1.1, it must listen at tcp://0.0.0.0:PORT"
)


class Attachment:
    def __init__(
        self,
        network: Network,
        credentials: Credentials,
        settings: Settings,
        worker: str,
        owner: str,
        on_attached: Callable[[str | None], None],
        others: Iterable["Attachment"],
    ) -> None:
        """Looks up the worker's name, which may block. The rest happens on the I/O thread."""
        self._network = network
        self._credentials = credentials
        worker, via = ids.split_gateway(worker)
        self._worker = worker
        self._token = user_token()
        self._timeout_s = settings.attach_timeout
        self._tasks: list[asyncio.Task[None]] = []
        self._asked = False
        self._unresolved: str | None = None
        self._is_private = self._is_remote = False
        try:
            if via:  # the worker's name may mean nothing here
                self._address = ids.behind_gateway(worker, addresses.resolve(via))
            else:
                self._is_private = addresses.is_private_to_machine(worker)
                self._address = _locate(worker, ids.host_address(ids.host_of(owner)))
                self._is_private = addresses.is_private_to_machine(self._address)
                self._is_remote = _is_remote(self._address)
        except OSError as error:
            whose = f"the name of its gateway, {via}," if via else "its name"
            why = open_files.shortage(error) or error.strerror
            self._address, self._unresolved = worker, f"{whose} does not resolve ({why})"
        for other in others:
            for near, far in ((self, other), (other, self)):
                if near._is_private and far._is_remote:
                    raise ValueError(
                        f"procs on the worker at {far._worker} could not reach those on the worker"
                        f" at {near._worker}. Give that one an address that others can reach"
                    )
        name = worker.removeprefix("tcp://") if addresses.host(worker) else socket.gethostname()
        self.id = ids.host_id(
            f"{name}-{secrets.token_hex(2)}", addresses.fresh_extension(self._address)
        )
        request = {
            "do": protocol.ATTACH,
            "versions": versions(),
            "job": credentials.name,
            "controller": credentials.controller,
            "host": self.id,
            "owner": owner,
            "settings": settings.for_new_procs(),
            "timeout_s": self._timeout_s,
            "under_faults": network.under_faults,
        }
        network.io.call_soon(lambda: self._start(self._attach(request, on_attached)))

    def end(self, on_ended: Callable[[], None]) -> None:
        """On the I/O thread, as are the next three."""
        self.abandon()
        self._start(self._detach(on_ended))

    def end_worker(self, on_ended: Callable[[], None]) -> None:
        self._start(self._shut_down(on_ended))

    def fence(self) -> None:
        """The worker may still answer where the host's agent does not."""
        self._start(self._detach(lambda: None))

    def abandon(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _start(self, work: Any) -> None:
        self._tasks.append(self._network.io.loop.create_task(work))

    async def _attach(
        self, request: dict[str, Any], on_attached: Callable[[str | None], None]
    ) -> None:
        problem: str | None = "it was detached first"
        try:
            if self._unresolved:
                raise Problem(f"{self._unresolved}. Give its IP address instead")
            await self._keep_asking(request)
            if not await heartbeat.answers(
                self._network, ids.host_address(self.id), self._timeout_s
            ):
                raise Problem("the host that it started does not answer. See the worker's output")
            problem = None
        except (Problem, ConnectionError) as error:
            problem = printable(str(error))
        finally:
            on_attached(problem and f"cannot attach to the worker at {self._worker}: {problem}")

    async def _keep_asking(self, request: dict[str, Any]) -> None:
        """A worker that was started a moment ago may not listen yet."""
        now = self._network.io.loop.time
        deadline_s, why = now() + self._timeout_s, "it did not answer"
        while now() < deadline_s:
            try:
                return await self._ask(request, deadline_s - now())
            except TimeoutError:
                pass
            except EOFError:
                why = "it hung up"
            except OSError as error:
                if shortage := open_files.shortage(error):
                    raise Problem(shortage) from None
                why = _plain_words(error)
                if error.errno == errno.ENETUNREACH:
                    raise Problem(f"{why}. {_HINT}") from None
            await asyncio.sleep(_RETRY_S)
        raise Problem(f"{why}, for {self._timeout_s:g} s (attach_timeout). {_HINT}")

    async def _detach(self, on_ended: Callable[[], None]) -> None:
        with contextlib.suppress(OSError, EOFError, Problem):
            if self._asked:
                async with asyncio.timeout(_DETACH_TIMEOUT_S):
                    await self._ask({"do": protocol.DETACH, "host": self.id}, None)
        on_ended()

    async def _shut_down(self, on_ended: Callable[[], None]) -> None:
        await asyncio.wait(self._tasks[:1])
        try:
            request = {"do": protocol.SHUT_DOWN}
            try:
                if self._asked:
                    await self._ask(request, self._timeout_s)
            except (ConnectionError, EOFError, Problem):  # another request may be ending it
                await self._ask(request, self._timeout_s)
        except (ConnectionRefusedError, FileNotFoundError):
            pass  # it has ended already
        except (OSError, EOFError, Problem) as error:
            why = _plain_words(error) if isinstance(error, OSError) else error
            warn(f"the worker at {self._worker} may still be running: {why}")
        on_ended()

    async def _ask(self, request: dict[str, Any], connect_s: float | None) -> None:
        async with asyncio.timeout(connect_s):
            worker = await self._connect()
        with contextlib.closing(worker):
            if request["do"] == protocol.ATTACH:
                request = request | {"token": worker.mask(self._credentials.token)}
            self._asked = True
            worker.send(request)
            async with asyncio.timeout(self._timeout_s + _ANSWER_SLACK_S):
                if problem := await worker.receive():
                    raise Problem(problem)

    async def _connect(self) -> Conversation:
        passage = self._network.passage_to(self._address)
        family, location = addresses.parse(passage.gateway if passage else self._address)
        contexts = self._network.tls
        standard_streams.plug()
        with socket.socket(family) as sock, contextlib.ExitStack() as on_failure:
            sock.setblocking(False)
            if passage:
                await _pass_through(sock, location, passage)
            else:
                await self._network.io.loop.sock_connect(sock, location)
            banner = await protocol.receive_exactly(sock, BANNER_BYTES)
            if why := overflow.reason(banner, self._worker):
                raise Problem(why)
            _check_banner(banner, contexts is not None)
            sock.send(handover.TO_THE_WORKER)
            options: dict[str, Any] = {}
            if contexts is not None:
                options = {"ssl": contexts.client, "server_hostname": "worker"}
            try:
                worker = Conversation(*await asyncio.open_connection(sock=sock.dup(), **options))
                on_failure.callback(worker.close)
                await worker.shake_hands(self._token, dialling=True)
            except Rejected:
                raise Problem(
                    f"it has another token. Give both machines the same {TOKEN_VARIABLE}, or the"
                    " same ~/.monarch/token"
                ) from None
            except (ssl.SSLError, ConnectionError, EOFError) as error:
                if contexts is None:
                    raise
                why = getattr(error, "verify_message", None) or "it refused our certificate"
                raise Problem(
                    f"TLS failed: {why}. The `ca` of each side must have signed the certificate in"
                    " the other's `private_key`"
                ) from None
            on_failure.pop_all()
        return worker


async def _pass_through(sock: socket.socket, location: Any, passage: gateway.Passage) -> None:
    try:
        await asyncio.get_running_loop().sock_connect(sock, location)
        await protocol.shake_hands(sock, passage)
    except (OSError, Rejected):
        if passage.verdict == gateway.REFUSED:
            raise ConnectionRefusedError from None
        raise (Problem if passage.is_rejected else ConnectionError)(passage.problem) from None


def _is_remote(resolved: str) -> bool:
    return addresses.interface_to(resolved) not in (None, addresses.host(resolved))


def _locate(worker: str, our_address: str) -> str:
    """The address at which every node of the job will dial it."""
    resolved = addresses.resolve(worker)
    if addresses.is_private_to_machine(our_address):
        if _is_remote(resolved):
            raise RuntimeError(
                f"cannot attach to the worker at {worker}: its procs could not reach this job,"
                " which listens on this machine alone. Call attach_to_workers() before making any"
                ' other mesh, or start with enable_transport("tcp://ADDRESS:0"), giving an'
                " address of this machine that the workers can reach"
            )
    elif addresses.is_name_for_loopback(worker, resolved):
        return addresses.with_host(worker, addresses.host(our_address))
    return resolved


def _check_banner(banner: bytes, we_use_tls: bool) -> None:
    if not banner.startswith(PRODUCT):
        raise Problem(f"what listens there is not a Monarch worker (it said {banner!r}). {_HINT}")
    if not banner.startswith(BANNER):
        raise Problem(
            f"it speaks protocol {banner[-2]} and this program speaks {BANNER[-1]}."
            " Install the same version of Monarch on both machines"
        )
    if banner[-1] and not we_use_tls:
        raise Problem("it requires TLS. Pass `ca` and `private_key` to attach_to_workers()")
    if we_use_tls and not banner[-1]:
        raise Problem(
            "it does not use TLS, and this job does. Start it with --ca and --private-key"
        )


def _plain_words(error: OSError) -> str:
    if isinstance(error, ConnectionRefusedError | FileNotFoundError):
        return "nothing listens there"
    return os.strerror(error.errno).lower() if error.errno else str(error) or "it did not answer"

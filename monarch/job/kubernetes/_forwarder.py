"""The process behind a `Tunnel`: for each local connection, a port forward through the API server.

A connection that breaks is simply closed, since the runtime dials again and resends what was lost.
The client's own `portforward` is not used: its buffers have no limit, and so no flow control.
"""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import ssl
import sys
import threading
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Final

from kubernetes.stream import ws_client
from websocket import ABNF, WebSocketException

from monarch.job._errors import say
from monarch.job.kubernetes._api import Json, explanation

_PROTOCOL: Final = {"sec-websocket-protocol": "v4.channel.k8s.io"}
_DATA: Final = b"\0"  # the channel; the other one carries an error
_OPENING_BYTES: Final = 2  # each channel begins with the port's number
_BUFFER_BYTES: Final = 256 << 10
_ACCEPT_RETRY_S: Final = 0.1
_WOULD_BLOCK: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _Forwarder:
    """It stays with one pod for as long as that is offered and answers."""

    def __init__(self, orders: Json) -> None:
        self._lock = threading.Lock()
        self._orders = orders
        self._pod: tuple[str, int] | None = None
        self._sockets: set[socket.socket] = set()  # the local ends of the forwards to that pod
        self._told: set[str] = set()
        self.obey(orders)

    def obey(self, orders: Json) -> None:
        with self._lock:
            self._orders = orders
            if (pods := self._pods()) and self._pod not in pods:
                self._move(pods[0])

    def serve(self, listener: socket.socket) -> None:
        while True:
            try:
                local = listener.accept()[0]
                threading.Thread(target=self._forward, args=(local,), daemon=True).start()
            except (OSError, RuntimeError) as error:
                self._tell(f"the tunnel to Kubernetes cannot take a connection: {error}")
                time.sleep(_ACCEPT_RETRY_S)

    def _pods(self) -> list[tuple[str, int]]:
        return [(name, port) for name, port in self._orders["pods"]]

    def _move(self, pod: tuple[str, int]) -> None:
        """If the old pod's node has vanished, nothing else would end its connections."""
        self._pod = pod
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def _give_up(self, pod: tuple[str, int]) -> None:
        with self._lock:
            pods = self._pods()
            if pod == self._pod and pod in pods and len(pods) > 1:
                self._move(pods[(pods.index(pod) + 1) % len(pods)])

    def _forward(self, local: socket.socket) -> None:
        with self._lock:
            pod, orders = self._pod, self._orders
            self._sockets.add(local)
        try:
            if pod is not None:
                self._forward_to(pod, orders, local)
        finally:
            with self._lock:
                self._sockets.discard(local)
                local.close()

    def _forward_to(self, pod: tuple[str, int], orders: Json, local: socket.socket) -> None:
        (name, port), settings = pod, SimpleNamespace(**orders["settings"])
        path = f"/api/v1/namespaces/{orders['namespace']}/pods/{name}/portforward?ports={port}"
        url = ws_client.get_websocket_url(settings.host.rstrip("/") + path)
        # A worker speaks first, so a pod that stays silent is out of reach.
        patience = threading.Timer(orders["patience_s"], self._give_up, (pod,))
        patience.start()
        copier = None
        try:
            remote = ws_client.create_websocket(settings, url, orders["headers"] | _PROTOCOL)
            with contextlib.closing(remote.sock):
                copier = _Copier(local, remote, patience.cancel)
                copier.run()
        except (OSError, WebSocketException) as error:
            if copier is None or not (copier.has_heard or copier.local_has_closed):
                # A pod that has just gone is told of elsewhere, and better.
                if getattr(error, "status_code", None) in (401, 403):
                    why = explanation(getattr(error, "resp_body", None)) or error
                    self._tell(f"Kubernetes refused to forward a port to pod {name}: {why}")
                elif copier is None and not hasattr(error, "status_code"):
                    self._tell(f"cannot forward a port through {settings.host}: {error}")
                self._give_up(pod)
        finally:
            patience.cancel()

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            say(text)


class _Copier:
    """Both ways on one thread, since a TLS socket must not be used by two at once."""

    def __init__(self, local: socket.socket, remote: Any, on_heard: Callable[[], None]) -> None:
        self._local = local
        self._remote = remote
        self._on_heard = on_heard
        self._up = memoryview(b"")  # whole frames, for the pod
        self._down = bytearray()
        self._channel = _DATA
        self._opened: set[bytes] = set()  # channels
        self._ping: bytes | None = None
        self._ending: Exception | None = None  # the pod's side is over
        self.has_heard = self.local_has_closed = False

    def run(self) -> None:
        """Returns when the local side closes, and raises when the other does."""
        for sock in (self._local, self._remote.sock):
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while not self.local_has_closed or self._up:
            if self._ending is not None and not self._down:
                raise self._ending
            steps = (self._read_local, self._write_remote, self._read_remote, self._write_local)
            if not sum(map(self._attempt, steps)):
                self._wait()

    @staticmethod
    def _attempt(step: Callable[[], bool]) -> bool:
        try:
            return step()
        except _WOULD_BLOCK:
            return False

    def _wait(self) -> None:
        poller = select.poll()
        reads_local = not (self._up or self._ending or self.local_has_closed)
        poller.register(
            self._local, select.POLLIN * reads_local | select.POLLOUT * bool(self._down)
        )
        if self._ending is None:
            has_room = len(self._down) < _BUFFER_BYTES
            events = select.POLLIN * has_room | select.POLLOUT * bool(self._up)
            poller.register(self._remote.sock, events)
        for descriptor, events in poller.poll():
            if events & (select.POLLHUP | select.POLLERR):
                if descriptor == self._local.fileno():
                    self.local_has_closed, self._up = True, memoryview(b"")
                elif len(self._down) >= _BUFFER_BYTES:  # else reading will meet the end
                    self._ending = ConnectionResetError()

    def _read_local(self) -> bool:
        if self._up or self._ending or self.local_has_closed:
            return False
        if self._ping is not None:
            self._up = memoryview(ABNF.create_frame(self._ping, ABNF.OPCODE_PONG).format())
            self._ping = None
        elif data := self._local.recv(_BUFFER_BYTES):
            self._up = memoryview(ABNF.create_frame(_DATA + data, ABNF.OPCODE_BINARY).format())
        else:
            self.local_has_closed = True
        return True

    def _write_remote(self) -> bool:
        if not self._up or self._ending:
            return False
        self._up = self._up[self._remote.sock.send(self._up) :]
        return True

    def _read_remote(self) -> bool:
        if self._ending or len(self._down) >= _BUFFER_BYTES:
            return False
        try:
            self._take(self._remote.recv_frame())
        except _WOULD_BLOCK:
            raise
        except (OSError, WebSocketException) as error:
            self._ending = error  # what has come is still to be delivered
        return True

    def _take(self, frame: Any) -> None:
        if frame.opcode == ABNF.OPCODE_CLOSE:
            raise ConnectionResetError
        if frame.opcode == ABNF.OPCODE_PING:
            self._ping = frame.data
        elif frame.opcode in (ABNF.OPCODE_BINARY, ABNF.OPCODE_CONT):
            data = frame.data
            if frame.opcode == ABNF.OPCODE_BINARY:  # else it goes on where the last one stopped
                self._channel, data = data[:1], data[1:]
            if self._channel not in self._opened:
                self._opened.add(self._channel)
                data = data[_OPENING_BYTES:]
            if data and self._channel != _DATA:
                raise ConnectionResetError(data.decode(errors="replace"))
            self._down += data
            if data and not self.has_heard:
                self.has_heard = True
                self._on_heard()

    def _write_local(self) -> bool:
        if not self._down:
            return False
        del self._down[: self._local.send(self._down)]
        return True


def main(listener: int) -> None:
    # A controller's own pod may be given notice, and must still reach its procs to save their work.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    forwarder = None
    for line in sys.stdin.buffer:
        if not line.endswith(b"\n"):
            break
        if forwarder is None:
            forwarder = _Forwarder(json.loads(line))
            sock = socket.socket(fileno=listener)
            threading.Thread(target=forwarder.serve, args=(sock,), daemon=True).start()
        else:
            forwarder.obey(json.loads(line))
    os._exit(0)

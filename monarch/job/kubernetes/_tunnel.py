"""A local port that leads to a worker in one of the job's pods, whichever of them is ready.

The bytes are copied by a process of its own, `_forwarder`. Heartbeats pass through it, and must not
wait for a GIL that the script holds. The script only tells it where to go, and as whom.
"""

import contextlib
import json
import socket
import subprocess
import threading
from collections.abc import Callable
from typing import Final

from monarch._job_keeper import this_python
from monarch.job.kubernetes._api import Api, authorization
from monarch.runtime.settings import settings

# What the client's websockets read from a Configuration.
_SETTINGS: Final = (
    *("host", "verify_ssl", "ssl_ca_cert", "cert_file", "key_file"),
    *("assert_hostname", "tls_server_name", "proxy", "no_proxy", "proxy_headers"),
)
_RENEW_S: Final = 2.0
_BACKLOG: Final = 1024


class Tunnel:
    def __init__(self, api: Api, pods: Callable[[], list[tuple[str, int]]]) -> None:
        """`pods` gives the name and the port of each that could serve, the best first."""
        self._api = api
        self._pods = pods
        # Held here too, so that the address outlasts a forwarder that is killed.
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._is_due = threading.Event()
        self._is_closed = False
        self._forwarder = self._start()
        self._thread = threading.Thread(target=self._run, name="monarch-tunnel", daemon=True)
        self._thread.start()

    def update(self) -> None:
        """The pods have changed."""
        self._is_due.set()

    def close(self) -> None:
        self._is_closed = True
        self._is_due.set()
        self._forwarder.kill()
        self._thread.join()

    def _start(self) -> subprocess.Popen[bytes]:
        descriptor = self._listener.fileno()
        return subprocess.Popen(
            this_python(f"from {__package__}._forwarder import main; main({descriptor})"),
            bufsize=0,
            stdin=subprocess.PIPE,  # it exits when this closes
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,  # after Ctrl-C, the script still has procs to stop
        )

    def _run(self) -> None:
        sent = b""
        while not self._is_closed:
            self._is_due.clear()
            # A credential plugin can raise anything. The next round tries again.
            with contextlib.suppress(Exception):
                if self._forwarder.poll() is not None:
                    self._end()
                    self._forwarder, sent = self._start(), b""
                if (orders := self._orders()) != sent:
                    assert self._forwarder.stdin is not None
                    rest = memoryview(orders)
                    while rest:
                        rest = rest[self._forwarder.stdin.write(rest) :]
                    sent = orders
            self._is_due.wait(_RENEW_S)
        self._end()
        self._listener.close()

    def _end(self) -> None:
        with self._forwarder:
            self._forwarder.kill()

    def _orders(self) -> bytes:
        configuration = self._api.configuration
        orders = {
            "headers": authorization(configuration),
            "settings": {name: getattr(configuration, name, None) for name in _SETTINGS},
            "namespace": self._api.namespace,
            "pods": self._pods(),
            "patience_s": settings.host_liveness_timeout / 4,
        }
        return json.dumps(orders, default=str).encode() + b"\n"

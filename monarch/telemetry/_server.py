"""A small HTTP server, and its guards.

A page from elsewhere can make a browser send requests to loopback, and by pointing its own name
there it can read the answers. Any user of the machine can connect, too. So a request must name this
server in its Host header, and its path must begin with a secret that only the printed URL has.
"""

import contextlib
import errno
import hmac
import ipaddress
import secrets
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any, Final, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from monarch.runtime.errors import headline
from monarch.runtime.util import report

_BODY_BYTES_MAX: Final = 1 << 20
_CLIENTS_MAX: Final = 32
_CLIENT_TIMEOUT_S: Final = 10.0
_HEADERS: Final = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Request(NamedTuple):
    parameters: dict[str, str]
    body: bytes


class Response(NamedTuple):
    text: str
    content_type: str = "text/plain; charset=utf-8"
    status: int = HTTPStatus.OK


Routes = Mapping[str, Callable[[Request], Response]]  # by method and path, as in "GET metrics"


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False

    def __init__(self, host: str, port: int, routes: Routes, has_secret: bool) -> None:
        self.wanted = (host, port)
        self.routes = routes
        self.prefix = f"/{secrets.token_urlsafe(24)}/" if has_secret else "/"
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._clients = threading.Semaphore(_CLIENTS_MAX)
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from None
            super().__init__((host, 0), _Handler)
            report(f"monarch: port {port} is taken, so telemetry uses {self.server_address[1]}")
        bound = ipaddress.ip_address(str(self.server_address[0]))
        # On a network, Prometheus may know the machine by any name, and there is no secret to keep.
        self._checks_host = has_secret or bound.is_loopback
        self._names = {"localhost", host.lower()}
        if not bound.is_loopback:
            self._names |= {socket.gethostname().lower(), socket.getfqdn().lower()}
        name = socket.gethostname() if bound.is_unspecified else host
        name = f"[{name}]" if ":" in name else name
        self.url = f"http://{name}:{self.server_address[1]}{self.prefix}"
        threading.Thread(target=self.serve_forever, name="telemetry server", daemon=True).start()

    def close(self) -> None:
        """Does not wait for the thread, which the shutdown of its socket wakes."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

        def finish() -> None:
            self.shutdown()
            self.server_close()

        with contextlib.suppress(RuntimeError):  # the interpreter is exiting
            threading.Thread(target=finish, daemon=True).start()

    def is_named_by(self, header: str) -> bool:
        """At any port, since a tunnel has its own. A bare address cannot have been repointed."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            return not self._checks_host or name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._clients.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._clients.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up is no news for the job's terminal."""


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = _CLIENT_TIMEOUT_S

    def do_GET(self) -> None:
        try:
            response = self._answer()
        except Exception as error:
            response = Response(headline(error), status=HTTPStatus.INTERNAL_SERVER_ERROR)
        body = response.text.encode(errors="backslashreplace")
        self.send_response(response.status)
        sizes = {"Content-Type": response.content_type, "Content-Length": str(len(body))}
        for name, value in (_HEADERS | sizes).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def _answer(self) -> Response:
        server, (path, _, query) = self.server, self.path.partition("?")
        if not server.is_named_by(self.headers.get("Host", "")):
            return Response(
                "the Host header does not name this server", status=HTTPStatus.FORBIDDEN
            )
        start, name = path[: len(server.prefix)], path[len(server.prefix) :]
        if not hmac.compare_digest(start.encode(errors="replace"), server.prefix.encode()):
            text = "open the whole URL that was printed, with its secret and its last slash"
            return Response(text, status=HTTPStatus.FORBIDDEN)
        if (route := server.routes.get(f"{self.command} {name}")) is None:
            return Response(f"it offers: {', '.join(server.routes)}", status=HTTPStatus.NOT_FOUND)
        size = self.headers.get("Content-Length", "0")
        if not (size.isdecimal() and len(size) < 10 and int(size) <= _BODY_BYTES_MAX):
            text = f"Content-Length must be at most {_BODY_BYTES_MAX}"
            return Response(text, status=HTTPStatus.BAD_REQUEST)
        return route(Request(dict(parse_qsl(query)), self.rfile.read(int(size))))

    def log_message(self, format: str, *args: Any) -> None:
        """It would print the secret."""

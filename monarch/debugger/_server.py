"""The port that `monarch debug` connects to."""

import errno
import os
import shlex
from typing import Final

from monarch.debugger._console import Console, Run
from monarch.debugger._parked_ranks import ParkedRanks
from monarch.debugger._terminals import SERVICE, VisitorsTerminal
from monarch.runtime.proc import context
from monarch.runtime.seam import ControlServer, Visit, services

HOST_VARIABLE: Final = "MONARCH_DEBUG_SERVER_HOST"
PORT_VARIABLE: Final = "MONARCH_DEBUG_SERVER_PORT"
DEFAULT_HOST: Final = "localhost"
DEFAULT_PORT: Final = 27000


def configured_host() -> str:
    return os.environ.get(HOST_VARIABLE) or DEFAULT_HOST


def configured_port() -> int:
    """0 means any that is free."""
    text = os.environ.get(PORT_VARIABLE) or str(DEFAULT_PORT)
    if not (text.isascii() and text.isdigit() and int(text) < 1 << 16):
        raise ValueError(f"{PORT_VARIABLE} must be a port number, not {text!r}")
    return int(text)


def open_port(server: ControlServer) -> str:
    """Returns the command that connects to it."""
    host, port = configured_host(), configured_port()
    services[SERVICE] = _serve
    try:
        port = server.open_port(SERVICE, host, port)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        port = server.open_port(SERVICE, host, 0)
    host_option = "" if host == DEFAULT_HOST else f" --host {shlex.quote(host)}"
    return f"monarch debug{host_option} --port {port}"


def _serve(visit: Visit) -> None:
    controller = context.running()
    assert controller is not None
    ranks = controller.proc.feature(ParkedRanks)
    terminal = VisitorsTerminal(visit, ranks.changed)
    controller.proc.backend.start_thread("monarch debug", terminal.listen)
    Run(ranks, Console(ranks, terminal).enter(stays_open=True)).finish()

"""Jobs whose script is outside the cluster, and the `ssh -L` tunnel that leads it in."""

import contextlib
import os
import selectors
import shlex
import signal
import socket
import subprocess
import tempfile
import threading
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import IO, Any, Final, NamedTuple

from monarch._job_keeper import indented
from monarch.actor import _backend_choice
from monarch.job import _ssh_tools as ssh
from monarch.job._errors import JobError
from monarch.job._worker_job import WorkerJob, checked_text
from monarch.runtime.proc import context

_READY: Final = b"monarch-tunnel-ready"
_NOT_SHARED: Final = "-oControlPath=none"
_FIRST_PATIENCE_S: Final = 60.0
_CHECK_S: Final = 1.0
_PAUSE_MAX_S: Final = 4.0


class Route(NamedTuple):
    host: str  # for ssh
    worker: str  # its address, as that host reaches it


class TunnellingJob(WorkerJob):
    """A subclass declares `attach_to` and `out_of_cluster`, and does not compare them."""

    attach_to: str | None = None
    out_of_cluster: bool = False
    ssh_args: Sequence[str]
    _tunnel: "Tunnel | None" = None

    @abstractmethod
    def _routes(self) -> list[Route]:
        """The ways in by ssh, best first. With none, the first worker is dialled directly."""

    def _check_way_in(self) -> None:
        if not isinstance(self.out_of_cluster, bool):
            raise TypeError(f"out_of_cluster must be True or False, not {self.out_of_cluster!r}")
        if self.attach_to is not None:
            _backend_choice.dialled_address(checked_text("attach_to", self.attach_to))

    def _gateway(self) -> str | None:
        if self.attach_to is not None or not self.out_of_cluster:
            return self.attach_to
        if self._tunnel is None:
            if not (routes := self._routes()):
                return self._addresses()[0]
            self._tunnel = Tunnel(self.ssh_args, routes)
        return self._tunnel.address

    def _kill(self) -> None:
        super()._kill()
        if self._tunnel is not None:
            self._tunnel.close()
            self._tunnel = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tunnel": None}


class Tunnel:
    """A local port that leads to a worker. If it stops doing so, the next route takes its place.

    Each ssh runs a command that reads a pipe from this process, and so ends with it.
    """

    def __init__(self, ssh_args: Sequence[str], routes: Sequence[Route]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.address = f"tcp://127.0.0.1:{self._port}"
        # What passes through a shared connection outlives our ssh, and would hang on a dead route.
        self._ssh_args = [_NOT_SHARED, *ssh_args]
        self._routes = deque(routes)
        self._settings = context.settings()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_open, args=[self._open_first()], name="monarch-tunnel", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _open_first(self) -> "_Forwarding":
        """A few routes are tried, since a job may have lost a host."""
        problems = []
        for _ in range(min(len(self._routes), 3)):
            for _ in ssh.attempts():
                forwarding = self._open(_FIRST_PATIENCE_S)
                if forwarding.errors is None:
                    return forwarding
                if "Permission denied" in forwarding.errors and self._ssh_args[:1] == [_NOT_SHARED]:
                    del self._ssh_args[0]  # as where a login takes a second factor
                elif not ssh.was_turned_away(ssh.FAILED, forwarding.errors):
                    break
            host, worker = self._routes[0]
            said = indented(forwarding.errors or "")
            problems.append(f"cannot open a tunnel through {host} to {worker}{said}")
            self._routes.rotate(-1)
        hint = "sshd must allow TCP forwarding. The job is left as it is; `monarch kill` ends it"
        raise JobError("\n".join([*problems, hint]))

    def _open(self, patience_s: float) -> "_Forwarding":
        """It has been ended, and so has `errors`, unless it works."""
        forwarding, works = _Forwarding(self._ssh_args, self._routes[0], self._port), False
        try:
            works = forwarding.logs_in(patience_s, self._closing) and greets(
                self.address, patience_s
            )
        finally:
            if not works:
                forwarding.end()
        return forwarding

    def _keep_open(self, forwarding: "_Forwarding") -> None:
        failures = 0
        while True:
            # A route must be given up, and another opened, well before the hosts are.
            patience_s = max(1.0, self._settings.host_liveness_timeout / 4)
            if forwarding.errors is None:
                failures = 0
                while not (forwarding.ends_within(_CHECK_S) or self._closing.is_set()):
                    if not greets(self.address, patience_s):
                        break
                forwarding.end()
            if self._closing.wait(min(0.05 * 2**failures, _PAUSE_MAX_S)):
                return
            self._routes.rotate(-1)
            forwarding = self._open(patience_s * 2 ** min(failures // len(self._routes), 3))
            failures = min(failures + 1, 1000)


class _Forwarding:
    """One run of ssh."""

    def __init__(self, ssh_args: Sequence[str], route: Route, port: int) -> None:
        forward = ["-L", f"127.0.0.1:{port}:{route.worker.removeprefix('tcp://')}"]
        options = ["-oControlMaster=no", *ssh_args, *forward]
        run = ssh.command(options, route.host, f"echo {_READY.decode()}; cat")
        # A connection that the user's ControlMaster shares would go on forwarding without this.
        cancel = ssh.command([*options, "-O", "cancel"], route.host)
        self.errors: str | None = None  # once it has been ended
        self._stderr: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            ["sh", "-c", f"trap : TERM; {shlex.join(run)}; exec {shlex.join(cancel)} 2>/dev/null"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            bufsize=0,
            start_new_session=True,  # after Ctrl-C, the script still has procs to stop
        )

    def logs_in(self, within_s: float, closing: threading.Event) -> bool:
        assert self._process.stdout is not None
        deadline_s, heard = time.monotonic() + within_s, b""
        while _READY not in heard:
            if (
                closing.is_set()
                or time.monotonic() > deadline_s
                or self._process.poll() is not None
            ):
                return False
            with selectors.DefaultSelector() as waiting:
                waiting.register(self._process.stdout, selectors.EVENT_READ)
                if waiting.select(0.1):
                    if not (more := self._process.stdout.read(1 << 12)):
                        return False
                    heard += more
        return True

    def ends_within(self, time_s: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(time_s)
        return self._process.returncode is not None

    def end(self) -> None:
        with self._process, self._stderr:
            for number in (signal.SIGTERM, signal.SIGKILL):
                if self._process.poll() is None:
                    with contextlib.suppress(ProcessLookupError, PermissionError):
                        os.killpg(self._process.pid, number)
                    self.ends_within(_CHECK_S)
            self._stderr.seek(0)
            self.errors = self._stderr.read().decode(errors="replace")


def greets(address: str, within_s: float) -> bool:
    """Whether a worker is at the far end. A tunnel accepts a connection even when none is."""
    family, location = _backend_choice.socket_address(address)
    with contextlib.suppress(OSError), socket.socket(family) as sock:
        sock.settimeout(within_s)
        sock.connect(location)
        return bool(sock.recv(1))
    return False

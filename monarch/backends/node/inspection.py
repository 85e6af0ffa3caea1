"""What logs and status see of real processes. Memory and forced stacks need Linux."""

import contextlib
import faulthandler
import fcntl
import os
import re
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Final

from monarch.backends.system import IoLoop, Timer
from monarch.runtime.errors import Cause
from monarch.runtime.observe import SharedProcessInspector, stacks
from monarch.runtime.seam import STREAMS, Frame, OnOutput, Pipe, Stack, Vitals
from monarch.runtime.transport import Mailbox
from monarch.runtime.util import linux, open_files

_DUMP_FILE: Final = "monarch-live-stacks"
_DUMP_SIGNAL: Final = getattr(signal, "SIGRTMIN", 0) + 11  # nothing common uses it
_DUMP_POLL_S: Final = 0.05
_DUMP_POLLS_MAX: Final = 15
_PIPE_BYTES: Final = 1 << 20


def allow_forced_stacks() -> None:
    """Lets the agent have this process's stacks even while a C call holds the GIL."""
    if sys.platform == "linux":
        descriptor = linux.memfd_create(_DUMP_FILE)
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_APPEND)  # so that the agent can empty it
        faulthandler.register(_DUMP_SIGNAL, descriptor)


def record_shortage(mailbox: Mailbox, stacks: IO[bytes]) -> None:
    """A proc that cannot reach its agent exits, and that file is then its only way to say why."""

    def on_gone(id: str, cause: Cause) -> None:
        if id == mailbox.host and open_files.RAN_OUT in cause.summary:
            stacks.write(f"Its host's agent at {cause.summary}".encode(errors="replace"))

    with mailbox.lock:
        mailbox.on_gone.insert(0, on_gone)  # before the one that exits


class ProcessInspector(SharedProcessInspector):
    epoch_ns = staticmethod(time.time_ns)  # telemetry reads it twice in each call

    def __init__(self, io: IoLoop) -> None:
        self._io = io
        self._outputs: dict[bool, list[int]] = {}  # descriptors: the pipe's, and the first ones

    def redirect_output(self, address: str, into_pipe: bool) -> None:
        if not os.path.isabs(address):
            return super().redirect_output(address, into_pipe)  # this proc shares its process
        if not self._outputs:
            pipes = [_open_to_write(f"{address}/{name}") for name in STREAMS]
            self._outputs = {True: pipes, False: [os.dup(1), os.dup(2)]}
            shutil.rmtree(address, ignore_errors=True)  # both ends are open
        for number, descriptor in enumerate(self._outputs[into_pipe], 1):
            os.dup2(descriptor, number)

    def vitals(self, pid: int) -> Vitals:
        status = _status(pid)
        memory = int(status["VmRSS"]) * 1024 if "VmRSS" in status else None
        return Vitals(memory, frozen=status.get("State") in ("T", "t"))

    def force_stacks(self, pid: int, then: Callable[[list[Stack]], None]) -> None:
        def poll(polls_left: int, before: str) -> None:
            text = ""
            with contextlib.suppress(OSError):
                text = dump.read_text(errors="replace")
            if (text and text == before) or not polls_left:
                then(_parse_dump(text))
            else:
                Timer(self._io, _DUMP_POLL_S, lambda: poll(polls_left - 1, text))

        try:
            dump = self._request_dump(pid)
        except OSError:
            then([])
        else:
            poll(_DUMP_POLLS_MAX, "")

    def open_pipe(self, job: str, proc: str, pid: int, on_output: OnOutput) -> Pipe:
        if pid == os.getpid():
            return super().open_pipe(job, proc, pid, on_output)
        return _NamedPipes(self._io, on_output)

    def _request_dump(self, pid: int) -> Path:
        # Without a handler the signal would kill it.
        handled = int(_status(pid).get("SigCgt", "0"), 16) >> (_DUMP_SIGNAL - 1) & 1
        if handled and not self.vitals(pid).frozen:
            for path in Path(f"/proc/{pid}/fd").iterdir():
                if _DUMP_FILE in os.path.realpath(path):
                    os.truncate(path, 0)
                    os.kill(pid, _DUMP_SIGNAL)
                    return path
        raise OSError(f"process {pid} cannot write its stacks")


class _NamedPipes:
    """In a private folder, which lasts only until the proc has opened them."""

    def __init__(self, io: IoLoop, on_output: OnOutput) -> None:
        self.address = tempfile.mkdtemp(prefix="monarch-output-")
        self._io = io
        self._on_output = on_output
        self._streams: dict[int, str] = {}
        try:
            for name in STREAMS:
                os.mkfifo(path := f"{self.address}/{name}", 0o600)
                # As a writer too, or it would read as ended until the proc opens it.
                descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
                self._streams[descriptor] = name
                io.loop.add_reader(descriptor, self._read, descriptor)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        for descriptor in list(self._streams):
            self._read(descriptor)
            self._io.loop.remove_reader(descriptor)
            os.close(descriptor)
        self._streams.clear()
        shutil.rmtree(self.address, ignore_errors=True)

    def _read(self, descriptor: int) -> None:
        with contextlib.suppress(BlockingIOError):
            self._on_output(self._streams[descriptor], os.read(descriptor, _PIPE_BYTES))


def _open_to_write(path: str) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)  # an error, if the reader has gone
    os.set_blocking(descriptor, True)
    return descriptor


def _status(pid: int) -> dict[str, str]:
    try:
        text = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return {}
    return dict(re.findall(r"^(\w+):\s+(\S+)", text, re.MULTILINE))


def _parse_dump(text: str) -> list[Stack]:
    found = []
    for thread in text.split("\n\n"):
        places = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', thread, re.MULTILINE)
        frames: list[Frame] = [(_unescape(path), int(line), name) for path, line, name in places]
        if kept := stacks.trimmed(reversed(frames)):
            found.append(Stack("", "", kept))
    return found


def _unescape(path: str) -> str:
    """faulthandler writes nothing but ASCII."""
    escape = r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})|\\U([0-9a-f]{8})"
    return re.sub(escape, lambda match: chr(int(match[match.lastindex or 0], 16)), path)

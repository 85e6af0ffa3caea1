"""Runs a program on a job's hosts, for `monarch exec` and `monarch shell`."""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import subprocess
import termios
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

from monarch.actor import Actor, HostMesh, endpoint

STDOUT: Final = 1
STDERR: Final = 2
_READ_BYTES: Final = 1 << 16
_POLL_S: Final = 0.1

Size = tuple[int, int]  # rows and columns


class Command(Actor):
    """The caller pulls its output, so a slow reader slows the program and nothing piles up."""

    def __init__(self) -> None:
        self._writer = ThreadPoolExecutor(1)  # one, so that input stays in order

    @endpoint
    async def start(
        self,
        argv: Sequence[str] | None,
        env: Mapping[str, str],
        folder: str | None,
        terminal: Size | None,
    ) -> None:
        """No `argv` means the user's shell."""
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        if terminal is not None:
            ours, theirs = os.openpty()
            termios.tcsetwinsize(ours, terminal)
            streams = dict.fromkeys(streams, theirs)
            streams |= {"start_new_session": True, "preexec_fn": _take_terminal}
        self._process = process = subprocess.Popen(
            argv or [os.environ.get("SHELL") or "/bin/sh"],
            env={**os.environ, **env},
            cwd=folder and os.path.expanduser(folder),
            **streams,
        )
        if terminal is not None:
            os.close(theirs)
            self._input, self._outputs = open(ours, "wb"), {STDOUT: ours}  # noqa: SIM115
        else:
            assert process.stdin and process.stdout and process.stderr
            self._input = process.stdin  # type: ignore[assignment]
            self._outputs = {STDOUT: process.stdout.fileno(), STDERR: process.stderr.fileno()}

    @endpoint
    async def read(self, stream: int) -> bytes:
        """Empty at the end."""
        if stream not in self._outputs:
            return b""
        try:
            return await asyncio.to_thread(self._read, self._outputs[stream])
        except OSError as error:
            if error.errno != errno.EIO:  # which is how a terminal ends
                raise
            return b""

    @endpoint
    async def write(self, data: bytes) -> None:
        """Empty ends the input."""
        await asyncio.get_running_loop().run_in_executor(self._writer, self._write, data)

    @endpoint
    async def resize(self, terminal: Size) -> None:
        termios.tcsetwinsize(self._outputs[STDOUT], terminal)

    @endpoint
    async def wait(self) -> int:
        """As a shell reports it."""
        status = await asyncio.to_thread(self._process.wait)
        return status if status >= 0 else 128 - status

    async def __cleanup__(self, error: Exception | None) -> None:
        if hasattr(self, "_process"):
            self._process.kill()

    def _read(self, descriptor: int) -> bytes:
        # A background job may hold a terminal open long after its shell has ended.
        while os.isatty(descriptor):
            ended = self._process.poll() is not None
            if select.select([descriptor], [], [], _POLL_S)[0]:
                break
            if ended:
                return b""
        return os.read(descriptor, _READ_BYTES)

    def _write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # the program no longer reads
            if data:
                self._input.write(data)
                self._input.flush()
            else:
                self._input.close()


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def command_on(host: HostMesh) -> Command:
    return host.spawn_procs(name="exec", interleave=True, escalate=False).spawn("command", Command)


async def finish(command: Command, show: Callable[[int, bytes], None]) -> int:
    """Shows each stream's output, and then b"" for its end. Returns the exit status."""

    async def follow(stream: int) -> None:
        while data := await command.read.call_one(stream):
            show(stream, data)
        show(stream, b"")

    await asyncio.gather(follow(STDOUT), follow(STDERR))
    return await command.wait.call_one()

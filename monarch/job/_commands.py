"""Runs a program on a job's hosts, for `exec_command`, `shell` and their commands."""

import asyncio
import contextlib
import errno
import fcntl
import os
import select
import shutil
import subprocess
import sys
import tempfile
import termios
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

from monarch.actor import Actor, endpoint

STDOUT: Final = 1
STDERR: Final = 2
_READ_BYTES: Final = 1 << 16
_POLL_S: Final = 0.1

Size = tuple[int, int]  # rows and columns


class Program(NamedTuple):
    argv: Sequence[str] | None  # None means the user's shell
    env: Mapping[str, str]
    folder: str | None
    script: bytes | None = None  # for bash, which then gets `argv` as its arguments
    output_folder: str | None = None  # the output goes to files there, and not to the caller


class Command(Actor):
    """The caller pulls its output, so a slow reader slows the program and nothing piles up."""

    def __init__(self) -> None:
        self._writer = ThreadPoolExecutor(1)  # one, so that input stays in order

    @endpoint
    async def start(self, program: Program, terminal: Size | None = None) -> None:
        folder = program.folder and os.path.expanduser(program.folder)
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with contextlib.ExitStack() as theirs:
            if terminal is not None:
                ours, far_end = os.openpty()
                theirs.callback(os.close, far_end)
                termios.tcsetwinsize(ours, terminal)
                streams = dict.fromkeys(streams, far_end)
                streams |= {"start_new_session": True, "preexec_fn": _take_terminal}
            if program.output_folder is not None:
                outputs = os.path.expanduser(program.output_folder)
                os.makedirs(outputs, exist_ok=True)
                for name in ("stdout", "stderr"):
                    streams[name] = theirs.enter_context(open(f"{outputs}/{name}.txt", "wb"))
            if program.script is None:
                argv = _words(program.argv, folder)
            else:  # a file with no name, since arguments are limited in size and seen by all
                script = theirs.enter_context(tempfile.TemporaryFile())
                script.write(program.script)
                script.seek(0)
                argv = ["bash", f"/dev/fd/{script.fileno()}", *(program.argv or ())]
                streams["pass_fds"] = [script.fileno()]
            self._process = process = subprocess.Popen(
                argv, env={**os.environ, **program.env}, cwd=folder, **streams
            )
        if terminal is not None:
            self._input, self._outputs = open(ours, "wb"), {STDOUT: ours}  # noqa: SIM115
        else:
            self._input = process.stdin  # type: ignore[assignment]
            pipes = {STDOUT: process.stdout, STDERR: process.stderr}
            self._outputs = {stream: pipe.fileno() for stream, pipe in pipes.items() if pipe}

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


def _words(argv: Sequence[str] | None, folder: str | None) -> Sequence[str]:
    """A module, or a Python file that is not itself a program, is run by this host's Python."""
    if not argv:
        return [os.environ.get("SHELL") or "/bin/sh"]
    first = os.path.join(folder or "", argv[0]) if os.sep in argv[0] else argv[0]
    if first == "-m" or (first.endswith(".py") and not shutil.which(first)):
        return [sys.executable, *argv]
    return argv


async def finish(command: Command, show: Callable[[int, bytes], None]) -> int:
    """Shows each stream's output, and then b"" for its end. Returns the exit status."""

    async def follow(stream: int) -> None:
        while data := await command.read.call_one(stream):
            show(stream, data)
        show(stream, b"")

    await asyncio.gather(follow(STDOUT), follow(STDERR))
    return await command.wait.call_one()

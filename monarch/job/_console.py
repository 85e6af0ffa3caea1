"""Joins this process's standard streams to programs on a job's hosts."""

import asyncio
import contextlib
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Mapping, Sequence
from typing import Final

from monarch.actor import ActorError, HostMesh, SupervisionError
from monarch.job._commands import STDERR, STDOUT, Command, command_on, finish
from monarch.job._errors import JobError, say
from monarch.runtime.util import colours_only, one_line

_NOT_STARTED: Final = 127  # as a shell has it
_HOST_LOST: Final = 255  # as ssh has it
_LINE_BYTES_MAX: Final = 1 << 16


def run_everywhere(
    hosts: Mapping[str, HostMesh], argv: Sequence[str], env: Mapping[str, str], folder: str | None
) -> int:
    """The highest exit status. With several hosts, each line begins with its host's label."""

    async def run(label: str) -> int:
        prefix = f"[{label}] " if len(hosts) > 1 else ""
        command = command_on(hosts[label])
        try:
            await command.start.call_one(argv, env, folder, None)
            await command.write.call_one(b"")
            status = await finish(command, _Lines(prefix).show if prefix else _show)
        except ActorError as error:
            say(f"{prefix}{error.exception}")
            return _NOT_STARTED
        except SupervisionError as error:
            say(f"{prefix}{error}")
            return _HOST_LOST
        if status and prefix:
            say(f"{prefix}exit status {status}")
        return status

    async def run_all() -> int:
        return max(await asyncio.gather(*map(run, hosts)))

    return asyncio.run(run_all())


def run_shell(host: HostMesh, env: Mapping[str, str], folder: str | None) -> int:
    """It gets a terminal if this process has one."""
    command = command_on(host)
    size = termios.tcgetwinsize(0) if os.isatty(0) else None
    if size is not None and "TERM" in os.environ:
        env = {"TERM": os.environ["TERM"], **env}
    try:
        command.start.call_one(None, env, folder, size).get()
    except ActorError as error:
        raise JobError(f"cannot start a shell: {error.exception}") from None

    def resize() -> None:
        command.resize.broadcast(termios.tcgetwinsize(0))

    async def converse() -> int:
        if size is not None:
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resize)
        threading.Thread(target=_forward_input, args=(command, size is None), daemon=True).start()
        return await finish(command, _show)

    with _raw_terminal() if size is not None else contextlib.nullcontext():
        return asyncio.run(converse())


def _forward_input(command: Command, forward_end: bool) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # the main thread reports a lost host
        while data := os.read(0, 1 << 16):
            command.write.call_one(data).get()
        if forward_end:
            command.write.call_one(b"").get()


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)  # keeps what has been typed ahead
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _show(stream: int, data: bytes) -> None:
    file = (sys.stdout if stream == STDOUT else sys.stderr).buffer
    file.write(data)
    file.flush()


class _Lines:
    """Whole lines, so that those of different hosts do not mix."""

    def __init__(self, prefix: str) -> None:
        self._prefix = one_line(prefix)
        self._unfinished = {STDOUT: b"", STDERR: b""}

    def show(self, stream: int, data: bytes) -> None:
        *lines, rest = (self._unfinished[stream] + data).split(b"\n")
        if rest and (not data or len(rest) > _LINE_BYTES_MAX):
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        # Each state of a progress bar gets a line, since a bare CR would go back over the prefix.
        parts = (part for line in lines for part in os.fsdecode(line).strip("\r").split("\r"))
        _show(stream, os.fsencode("".join(f"{self._prefix}{colours_only(p)}\n" for p in parts)))

"""Joins this process's standard streams to programs on a job's hosts."""

import asyncio
import contextlib
import itertools
import os
import select
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator, Mapping, Sequence
from typing import Final, NamedTuple

from monarch.actor import ActorError, HostMesh, ProcMesh, SupervisionError
from monarch.job._commands import STDERR, STDOUT, Command, Program, finish
from monarch.job._errors import JobError, say
from monarch.runtime.util import colours_only, one_line
from monarch.shape import Point, Shape

_NOT_STARTED: Final = 127  # as a shell has it
_HOST_LOST: Final = 255  # as ssh has it
_LINE_BYTES_MAX: Final = 1 << 16


class Place(NamedTuple):
    host: HostMesh  # of one host
    point: Point  # where that is in its mesh


async def run_everywhere(
    places: Mapping[str, Place], program: Program, per_host: Mapping[str, int]
) -> int:
    """The highest exit status. With several programs, each line begins with a label."""
    on_a_host = Shape.from_sizes(per_host)
    are_several = len(places) * len(on_a_host) > 1

    async def run_on_host(label: str, place: Place) -> int:
        procs = _procs_on(place.host, per_host)
        try:
            commands = procs.flatten("rank").spawn("command", Command)
            runs = []
            for rank in range(len(on_a_host)):
                point = Point(rank, on_a_host)
                name = ",".join(filter(None, [label, label_of(point)])) if are_several else ""
                its = _as_run_at(program, [place.point, point], name)
                runs.append(_run(commands.slice(rank=rank), its, name and f"[{name}] "))
            return max(await asyncio.gather(*runs))
        finally:
            await procs.stop()

    return max(await asyncio.gather(*itertools.starmap(run_on_host, places.items())))


def label_of(point: Point) -> str:
    return ",".join(f"{name}={index}" for name, index in point.items())


def _procs_on(host: HostMesh, per_host: Mapping[str, int]) -> ProcMesh:
    return host.spawn_procs(per_host, name="exec", interleave=True, escalate=False)


def _as_run_at(program: Program, points: Sequence[Point], name: str) -> Program:
    env = {}
    for point in points:
        for label, index in point.items():
            env[f"MONARCH_RANK_{label}"] = str(index)
            env[f"MONARCH_SIZE_{label}"] = str(point.size(label))
    outputs = program.output_folder and os.path.join(program.output_folder, name)
    return program._replace(env={**env, **program.env}, output_folder=outputs)


async def _run(command: Command, program: Program, prefix: str) -> int:
    try:
        await command.start.call_one(program)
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


def run_shell(host: HostMesh, env: Mapping[str, str], folder: str | None) -> int:
    """It gets a terminal if this process has one."""
    size = termios.tcgetwinsize(0) if os.isatty(0) else None
    if size is not None and "TERM" in os.environ:
        env = {"TERM": os.environ["TERM"], **env}

    def resize() -> None:
        command.resize.broadcast(termios.tcgetwinsize(0))

    async def converse() -> int:
        if size is not None and threading.current_thread() is threading.main_thread():
            asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resize)
        return await finish(command, _show)

    with contextlib.ExitStack() as afterwards:
        procs = _procs_on(host, {})
        afterwards.callback(lambda: procs.stop().get())
        command = procs.spawn("command", Command)
        try:
            command.start.call_one(Program(None, env, folder), size).get()
        except ActorError as error:
            raise JobError(f"cannot start a shell: {error.exception}") from None
        if size is not None:
            afterwards.enter_context(_raw_terminal())
        ended, ending = os.pipe()
        afterwards.callback(os.close, ending)
        threading.Thread(
            target=_forward_input, args=(command, size is None, ended), daemon=True
        ).start()
        return asyncio.run(converse())


def _forward_input(command: Command, forward_end: bool, ended: int) -> None:
    """Until `ended` can be read, since what is typed after that is for the script."""
    # The main thread reports a lost host.
    with open(ended, "rb"), contextlib.suppress(OSError, RuntimeError):
        while ended not in select.select([0, ended], [], [])[0]:
            data = os.read(0, 1 << 16)
            if data or forward_end:
                command.write.call_one(data).get()
            if not data:
                return


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)  # keeps what has been typed ahead
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def _show(stream: int, data: bytes) -> None:
    file = sys.stdout if stream == STDOUT else sys.stderr
    if hasattr(file, "buffer"):
        file.flush()  # what the script has printed comes first
        file.buffer.write(data)
    else:  # as in a notebook
        file.write(data.decode(errors="replace"))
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

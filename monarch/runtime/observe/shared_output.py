"""Tells apart the output of procs that share one process, and so one `sys.stdout`."""

import os
import sys
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from monarch.runtime.proc import context
from monarch.runtime.seam import STREAMS, Inspector, OnOutput, Pipe

_pipes: "WeakValueDictionary[str, MemoryPipe]" = WeakValueDictionary()
os.register_at_fork(after_in_child=_pipes.clear)  # a fork has no agent to read them


class MemoryPipe:
    def __init__(self, job: str, proc: str, on_output: OnOutput) -> None:
        self.address = f"{job} {proc}"
        self.on_output = on_output
        self.in_use = False
        _pipes[self.address] = self

    def close(self) -> None:
        _pipes.pop(self.address, None)
        if not _pipes:
            for name in STREAMS:
                if isinstance(stream := getattr(sys, name), _Switch):
                    setattr(sys, name, stream.original)


class SharedProcessInspector(Inspector):
    """The inspector of procs that share their process. Both backends build on it."""

    def open_pipe(self, job: str, proc: str, pid: int, on_output: OnOutput) -> Pipe:
        return MemoryPipe(job, proc, on_output)

    def redirect_output(self, address: str, into_pipe: bool) -> None:
        if pipe := _pipes.get(address):
            pipe.in_use = into_pipe
            for name in STREAMS:
                if not isinstance(stream := getattr(sys, name), _Switch | None):
                    setattr(sys, name, _Switch(name, stream))


def write_to_pipe(address: str, stream: str, data: bytes) -> bool:
    """False if it has been closed."""
    if pipe := _pipes.get(address):
        pipe.on_output(stream, data)
    return pipe is not None


def is_console(stream: object) -> bool:
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    return any(_unwrapped(stream) is _unwrapped(console) for console in consoles)


def _unwrapped(stream: object) -> object:
    return stream.original if isinstance(stream, _Switch) else stream


class _Switch:
    def __init__(self, name: str, original: Any) -> None:
        self.original = original
        self._name = name

    def write(self, text: str) -> int:
        writer = context.running()
        pipe = writer and _pipes.get(f"{writer.proc.job} {writer.proc.id}")
        if pipe and pipe.in_use and isinstance(text, str):
            pipe.on_output(self._name, text.encode(errors="backslashreplace"))
        else:
            self.original.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

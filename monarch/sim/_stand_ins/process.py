"""Pids, host names, entropy, the environment, signals and sudden exits."""

import errno
import functools
import operator
import os
import random
import signal
import socket
from typing import Any, Final

from monarch.sim import _process_state
from monarch.sim._backend import FIRST_PID, SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import open_worlds, register, virtualize

_HARMLESS_SIGNALS: Final = (0, signal.SIGCHLD, signal.SIGURG, signal.SIGWINCH)


def _halt(proc: SimProc, returncode: int) -> None:
    proc.die(returncode)
    proc.halt_if_dead()


def _get_handler(proc: SimProc, number: int) -> Any:
    return proc.signal_handlers.get(number, signal.SIG_DFL)


def _set_handler(proc: SimProc, number: int, handler: Any) -> Any:
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    previous = _get_handler(proc, number)
    proc.signal_handlers[number] = handler
    return previous


def _deliver(proc: SimProc, number: int) -> None:
    handler = _get_handler(proc, number)
    if number == signal.SIGSTOP:
        proc.pause()
    elif number == signal.SIGCONT:
        proc.resume()
    elif callable(handler):
        proc.run_signal_handler(lambda: handler(number, None))
    elif handler != signal.SIG_IGN and number not in _HARMLESS_SIGNALS:
        proc.die(-number)
    if here.proc is not None:
        here.proc.halt_if_dead()


def _register_kill(name: str) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def stand_in(pid: int, number: int, /) -> None:
        sender = here.proc
        if pid == 0 and sender is not None and not sender.is_controller:
            pid = sender.pid
        if abs(pid) < FIRST_PID:
            original(pid, number)
            return
        worlds = open_worlds if sender is None else [sender.world]
        index = abs(pid) - FIRST_PID
        target = worlds[-1].procs[index] if worlds and index < len(worlds[-1].procs) else None
        if target is None or target.dead:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        _deliver(target, operator.index(number))

    register(os, name, original, stand_in)


def _register_environment_writer(name: str) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def stand_in(*args: Any) -> None:
        if not _process_state.has_own_environment():
            original(*args)

    register(os, name, original, stand_in)


virtualize(os, "urandom", lambda proc, size: proc.entropy.randbytes(size))
virtualize(random, "_urandom", lambda proc, size: proc.entropy.randbytes(size))
virtualize(socket, "gethostname", lambda proc: proc.host.name)
virtualize(os, "getpid", lambda proc: proc.pid, workers_only=True)
virtualize(os, "getppid", lambda proc: proc.host.agent.pid, workers_only=True)
virtualize(os, "getpgrp", lambda proc: proc.pid, workers_only=True)
virtualize(os, "_exit", _halt, workers_only=True)
virtualize(os, "abort", lambda proc: _halt(proc, -signal.SIGABRT), workers_only=True)
virtualize(signal, "raise_signal", _deliver, workers_only=True)
virtualize(signal, "signal", _set_handler, workers_only=True)
virtualize(signal, "getsignal", _get_handler, workers_only=True)
for _name in ("kill", "killpg"):
    _register_kill(_name)
for _name in ("putenv", "unsetenv"):
    _register_environment_writer(_name)

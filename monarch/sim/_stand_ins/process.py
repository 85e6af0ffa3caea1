"""Pids, host names, entropy, the environment, the working directory, signals and exits."""

import atexit
import errno
import functools
import operator
import os
import random
import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from monarch.runtime.util import Author, author_of, script
from monarch.sim import _process_state
from monarch.sim._backend import FIRST_PID, SimHost, SimProc
from monarch.sim._carriers import here
from monarch.sim._signals import deliver
from monarch.sim._stand_ins.registry import is_importing_library, open_worlds, register, virtualize

if TYPE_CHECKING:
    from monarch.sim._world import World

_real_lookup, _real_run_as_main = socket.gethostbyname, script.run_as_main
_real_at_exit = atexit.register


def host_named(world: "World", name: str) -> SimHost | None:
    """By its name or its IP address."""
    if name in world.hosts or not name.startswith("127.1."):
        return world.hosts.get(name)
    return next((host for host in world.hosts.values() if _ip_address(host) == name), None)


def _ip_address(host: SimHost) -> str:
    """On loopback, so that a real socket that is given one goes nowhere else."""
    return "127.1.{}.{}".format(*divmod(int(host.name.removeprefix("host")) + 1, 256))


def _look_up(proc: SimProc, name: str) -> str:
    host = proc.world.hosts.get(name)
    return _real_lookup(name) if host is None else _ip_address(host)


class _OwnImportPath:
    def __init__(self) -> None:
        self._held = list(sys.path)

    def swap(self) -> None:
        sys.path, self._held = self._held, sys.path


def _run_as_main(proc: SimProc, argv: list[str]) -> dict[str, Any]:
    proc.world.overlay(_OwnImportPath)
    return _real_run_as_main(argv)


def _exit_as_python(proc: SimProc, status: int, namespace: dict[str, Any]) -> None:
    flush: Callable[..., object] = script.flush_files
    proc.exit_handlers.insert(0, functools.partial(flush, namespace))
    proc.exit(status)
    proc.doorbell().block(None, "its threads and exit handlers to end")


def _halt(proc: SimProc, returncode: int) -> None:
    proc.die(returncode)
    proc.halt_if_dead()


def _get_handler(proc: SimProc, number: int) -> Any:
    return proc.signals.handlers.get(number, signal.SIG_DFL)


def _set_handler(proc: SimProc, number: int, handler: Any) -> Any:
    if number in (signal.SIGKILL, signal.SIGSTOP):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    previous = _get_handler(proc, number)
    proc.signals.handlers[number] = handler
    return previous


def _raise_signal(proc: SimProc, number: int) -> None:
    deliver(proc, number)
    proc.halt_if_dead()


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
        target = worlds[-1].proc_with_pid(abs(pid)) if worlds else None
        if target is None or target.dead:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        target.in_its_process(deliver, operator.index(number))
        if sender is not None:
            sender.halt_if_dead()

    register(os, name, original, stand_in)


def _register_environment_writer(name: str) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def stand_in(*args: Any) -> None:
        exported = _process_state.exported
        if exported is not None and not is_importing_library():
            exported.note(*args)
        if exported is not None or not _process_state.has_own_environment():
            original(*args)

    register(os, name, original, stand_in)


def _register_mover(name: str) -> None:
    original = getattr(os, name)

    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _process_state.note_directory()

    register(os, name, original, stand_in)


def _at_exit(proc: SimProc, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Python's own modules register once for the whole interpreter, as does a library's import.
    caller = sys._getframe(2).f_code.co_filename
    if author_of(caller) is Author.PYTHON or is_importing_library():
        return _real_at_exit(function, *args, **kwargs)
    proc.exit_handlers.append(functools.partial(function, *args, **kwargs))
    return function


def _not_at_exit(proc: SimProc, function: Any) -> None:
    proc.exit_handlers[:] = [it for it in proc.exit_handlers if it.func != function]


virtualize(atexit, "register", _at_exit, workers_only=True)
virtualize(atexit, "unregister", _not_at_exit, workers_only=True)
virtualize(os, "urandom", lambda proc, size: proc.entropy.randbytes(size))
virtualize(random, "_urandom", lambda proc, size: proc.entropy.randbytes(size))
virtualize(socket, "gethostname", lambda proc: proc.host.name)
virtualize(socket, "gethostbyname", _look_up)
virtualize(os, "getpid", lambda proc: proc.pid, workers_only=True)
virtualize(script, "run_as_main", _run_as_main, workers_only=True)
virtualize(script, "exit_as_python", _exit_as_python, workers_only=True)
virtualize(os, "getppid", lambda proc: proc.host.agent.pid, workers_only=True)
virtualize(os, "getpgrp", lambda proc: proc.pid, workers_only=True)
virtualize(os, "_exit", _halt, workers_only=True)
virtualize(os, "abort", lambda proc: _halt(proc, -signal.SIGABRT), workers_only=True)
virtualize(signal, "raise_signal", _raise_signal, workers_only=True)
virtualize(signal, "signal", _set_handler, workers_only=True)
virtualize(signal, "getsignal", _get_handler, workers_only=True)
for _name in ("kill", "killpg"):
    _register_kill(_name)
for _name in ("chdir", "fchdir"):
    _register_mover(_name)
for _name in ("putenv", "unsetenv"):
    _register_environment_writer(_name)

"""The life of a proc's process, from the fork to the exit."""

import atexit
import contextlib
import faulthandler
import io as python_io
import os
import sys
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import IO, Any, Final, NoReturn

from monarch.backends.hosts import ProcRequest, take_environment, take_place, unnamed_file
from monarch.backends.node import RealBackend, inspection
from monarch.backends.programs.under_faults import submit_to_faults
from monarch.backends.system import IoLoop, binding, signal_handlers
from monarch.backends.trust import Credentials
from monarch.runtime.nodes import launched
from monarch.runtime.proc import context
from monarch.runtime.settings import settings
from monarch.runtime.util import (
    new_packer,
    open_files,
    python_command,
    standard_streams,
    unpack,
)

_MAIN_THREAD_WAIT_S: Final = 0.25


class ProcBackend(RealBackend):
    """Gives the main thread to the first actor, since signal handlers need it."""

    def __init__(self, io: IoLoop, credentials: Credentials, bind: str) -> None:
        super().__init__(io, credentials, bind)
        self._main_thread_work: SimpleQueue[Callable[[], None] | int] = SimpleQueue()
        self._main_thread_taken = False
        self._exiting = False

    def start_actor_thread(self, name: str, body: Callable[[], None]) -> None:
        if self._main_thread_taken:
            self.start_thread(name, body)
        else:
            self._main_thread_taken = True
            self._main_thread_work.put(body)

    def exit(self, code: int) -> None:
        def exit_without_main_thread() -> None:
            time.sleep(_MAIN_THREAD_WAIT_S)
            if not self._exiting:
                _exit_without_finalizing(code)

        self._main_thread_work.put(code)
        with contextlib.suppress(RuntimeError):  # the interpreter is already exiting
            self.start_thread("exit", exit_without_main_thread)

    def run_main_thread(self) -> NoReturn:
        while not isinstance(work := self._main_thread_work.get(), int):
            work()
        self._exiting = True
        if self.has_stuck_threads:
            _exit_without_finalizing(work)
        sys.exit(work)


def _exit_without_finalizing(code: int) -> NoReturn:
    atexit._run_exitfuncs()
    standard_streams.flush()
    os._exit(code)


def start(request: ProcRequest, stacks: IO[bytes], is_warm: bool) -> NoReturn:
    """In a fresh fork. A warm one has its environment and path, with what its imports added."""
    if not is_warm:
        environment = request.environment()
        if request.needs_exec(environment):
            handover = unnamed_file()
            handover.write(new_packer()((request, stacks.fileno())))
            handover.seek(0)
            for file in (handover, stacks):
                os.set_inheritable(file.fileno(), True)
            own = request.options.get("own_packages", False)
            command = python_command(request.program, __name__, handover.fileno(), own_packages=own)
            with _reporting_to(stacks):
                os.execvpe(request.program, command, environment)
        take_environment(environment)
    _run(request, stacks, is_warm)


def main(handover_descriptor: int) -> NoReturn:
    """After an exec."""
    with open(handover_descriptor, "rb") as handover:
        request, stacks_descriptor = unpack(handover.read())
    os.set_inheritable(stacks_descriptor, False)
    del sys.argv[1:]
    _run(ProcRequest(*request), open(stacks_descriptor, "wb", buffering=0))  # noqa: SIM115


def _run(request: ProcRequest, stacks: IO[bytes], is_warm: bool = False) -> NoReturn:
    credentials, bind, id, spec, options, bootstrap = request
    faulthandler.enable(stacks)
    os.register_at_fork(after_in_child=faulthandler.disable)  # a fork's crash is not ours
    signal_handlers.defer_in_critical_sections()
    signal_handlers.defer_ctrl_c()
    inspection.allow_forced_stacks()
    with _reporting_to(stacks):
        take_place(spec["cwd"], sys.path if is_warm else request.import_path())
        binding.apply(options.get("bind", {}))
        settings.reset(spec["settings"])
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, python_io.TextIOWrapper):
                # Also flushes at "\r", and keeps each rank's lines whole.
                stream.reconfigure(line_buffering=True, write_through=False)
        io = IoLoop(shares_reading=True)
        io.start_thread()
        atexit.register(io.stop_thread)
        backend = ProcBackend(io, Credentials(*credentials), bind)
        submit_to_faults(backend, id)
        proc = launched.boot(backend, id, spec)
        sys.modules["__main__"] = launched.main_module(proc)
    inspection.record_shortage(proc.mailbox, stacks)
    context.default_roots.append(proc.root)
    launched.run_bootstrap(proc, bootstrap)
    backend.run_main_thread()


@contextlib.contextmanager
def _reporting_to(stacks: IO[bytes]) -> Any:
    """An error this early reaches the owner as part of the cause of death."""
    try:
        yield
    except Exception as error:
        why = open_files.shortage(error) or repr(error)
        stacks.write(f"It could not start: {why}".encode(errors="replace"))
        os._exit(1)

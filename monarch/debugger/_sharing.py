"""A pdb that leaves the rest of its process alone: other actors, or a whole simulation."""

import bdb
import contextlib
import ctypes
import pdb
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, TextIO

from monarch.runtime.errors import ProcHalted, headline

_destination: ContextVar[TextIO | None] = ContextVar("monarch_pdb_output", default=None)


if TYPE_CHECKING:
    _Pdb = pdb.Pdb
else:  # a Jupyter kernel puts a subclass in its place, which talks to the notebook
    _Pdb = next(cls for cls in pdb.Pdb.__mro__ if cls.__module__ == "pdb")


class SharingPdb(_Pdb):
    def __init__(self, keyboard: Any, screen: TextIO) -> None:
        super().__init__(stdin=keyboard, stdout=screen, nosigint=True)
        self._screen = screen
        self._own_breakpoints: list[bdb.Breakpoint] = []
        self.breaks.clear()  # it starts with those of the other actors
        self.reset()

    def default(self, line: str) -> None:
        """pdb's own replaces the process's standard streams for as long as the statement runs."""
        assert self.curframe is not None
        source = line.removeprefix("!").strip()
        # Before 3.13, reading f_locals undoes assignments.
        names = self.curframe_locals if sys.version_info < (3, 13) else self.curframe.f_locals
        try:
            try:
                code = compile(source, "<stdin>", "eval")
            except SyntaxError:
                code = compile(source, "<stdin>", "exec")
            with _printing_to(self._screen):
                self.displayhook(eval(code, self.curframe.f_globals, names))
        except ProcHalted:
            raise
        except BaseException as error:
            self.error(headline(error))
        if sys.version_info < (3, 13):  # else `where` or `up` would undo an assignment
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.curframe), 0)

    # bdb keeps one table of breakpoints for a process, which may hold many actors.

    def set_break(self, *args: Any, **kwargs: Any) -> Any:
        problem = super().set_break(*args, **kwargs)
        if not problem and (newest := bdb.Breakpoint.bpbynumber[-1]):
            self._own_breakpoints.append(newest)
        return problem

    def break_here(self, frame: FrameType) -> bool:
        try:
            return super().break_here(frame)
        except KeyError:  # another actor has cleared it
            return False

    def clear_all_breaks(self) -> None:
        while self._own_breakpoints:
            with contextlib.suppress(KeyError, ValueError):
                self._own_breakpoints.pop().deleteMe()
        self.breaks.clear()

    # These would read the process's own standard input, or restart its program.

    def do_clear(self, arg: str) -> bool | None:
        if arg:
            return super().do_clear(arg)
        self.clear_all_breaks()
        return None

    def do_interact(self, arg: str) -> None:
        self.error("that command is not available inside an actor")

    def do_quit(self, arg: str) -> bool:
        self.set_quit()
        return True

    do_cl = do_clear
    do_run = do_restart = do_interact
    do_q = do_exit = do_quit


class _Switch:
    def __init__(self, usual: TextIO) -> None:
        self.usual = usual
        self.users: list[TextIO] = []

    def __getattr__(self, name: str) -> Any:
        destination = _destination.get()
        # A task or thread that the statement started may outlive it.
        is_caught = name in ("write", "writelines") and destination in self.users
        return getattr(destination if is_caught else self.usual, name)


@contextlib.contextmanager
def _printing_to(destination: TextIO) -> Iterator[None]:
    switch: Any = sys.stdout if isinstance(sys.stdout, _Switch) else _Switch(sys.stdout)
    sys.stdout = switch
    switch.users.append(destination)
    token = _destination.set(destination)
    try:
        yield
    finally:
        _destination.reset(token)
        switch.users.remove(destination)
        if sys.stdout is switch and not switch.users:
            sys.stdout = switch.usual

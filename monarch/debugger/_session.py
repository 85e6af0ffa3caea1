"""pdb on one thread of one actor, with the controller's desk for its terminal."""

import bdb
import contextlib
import inspect
import io
import itertools
import socket
import sys
import sysconfig
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Final

from monarch.actor._debugging import relayed_var
from monarch.debugger import _source
from monarch.debugger._desk import RESUME, ParkedRank, PauseId, Report
from monarch.debugger._line import open_line
from monarch.debugger._sharing import SharingPdb
from monarch.runtime import context
from monarch.runtime.cell import Cell
from monarch.runtime.errors import ProcHalted, SupervisionError, headline

_OURS: Final = f"{Path(__file__).parent.parent}/"
_STANDARD_LIBRARY: Final = (f"{sysconfig.get_path('stdlib')}/", "<frozen")
_pause_numbers = itertools.count()

Stack = list[tuple[FrameType, int]]


def set_trace(actor: Cell, frame: FrameType, header: str | None) -> None:
    session = _take_session(actor)
    session.called_breakpoint = True
    if header is not None:
        session.message(header)
    session.set_trace(frame)  # the last call, or pdb would stop in the next


def _take_session(actor: Cell) -> "Session":
    """The one that is tracing this thread, with its breakpoints, or else a new one."""
    session = getattr(sys.gettrace(), "__self__", None)
    if not (isinstance(session, Session) and session.actor is actor):
        return Session(actor)
    sys.settrace(None)
    return session


def _post_mortem(error: BaseException) -> None:
    actor = context.instance_var.get()
    if not isinstance(error, Exception) or isinstance(error, bdb.BdbQuit):
        return
    if isinstance(actor, Cell) and actor.ending is None:
        _take_session(actor).post_mortem(error)


class _Keyboard(io.TextIOBase):
    def __init__(self, session: "Session") -> None:
        self._session = session

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        return f"{self._session.next_command()}\n"


class Session(SharingPdb):
    def __init__(self, actor: Cell) -> None:
        self.actor = actor
        self.called_breakpoint = False
        self._line = open_line(actor)
        self._output = io.StringIO()
        self._pause: PauseId | None = None
        self._error: str | None = None
        self._place: tuple[FrameType, int] | None = None
        self._caller: FrameType | None = None  # our frame that waits for the user's code
        self._files_loaded: set[str] = set()
        super().__init__(_Keyboard(self), self._output)

    def next_command(self) -> str:
        assert self._place is not None
        actor, (frame, lineno) = self.actor, self._place
        function = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
        point = actor.point
        place = ParkedRank(
            point.rank, dict(point), socket.gethostname(), actor.id, function, lineno
        )
        place.actor_name = actor.name
        self._pause = self._pause or (actor.proc.id, next(_pause_numbers))
        called_breakpoint, self.called_breakpoint = self.called_breakpoint, False
        report = Report(
            self._pause,
            actor.roster.key,
            place,
            frame.f_code.co_filename,
            self._take_output(),
            self._error,
            called_breakpoint,
            relayed_var.get(),
        )
        command = self._line.prompt(report)
        if command is RESUME:
            self.clear_all_breaks()
            self.commands_defining = False
            return "continue"
        return command

    def post_mortem(self, error: Exception) -> None:
        self._end_pause()
        self._error = headline(error)
        self.botframe = _frames(sys._getframe())[0]
        self.message(self._error)
        with contextlib.suppress(SupervisionError):  # the caller has enough to hear
            self.interaction(None, error.__traceback__)
        self._error = None
        self._run_free()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if frame is not None and (call := context.call_var.get()) is not None:
            context.on_raise_var.set((call, _post_mortem))
        try:
            super().interaction(frame, traceback)
        except ProcHalted:
            raise
        except BaseException:
            self.clear_all_breaks()
            self._end_pause()
            raise
        finally:
            self._place = None
        if self.quitting:
            self.clear_all_breaks()
        if self.quitting or (self._is_running_free() and not self.breaks):
            self._end_pause()
        elif frame is not None:
            sys.settrace(self.trace_dispatch)  # another actor's greenlet may have taken it

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[Stack, int]:
        """Leaves out the frames that lead to the user's code."""
        stack, index = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        first = min(_first_of_users(frames), index)
        self._place = stack[index]
        if f is not None:
            self._await_return(frames[first])
        for frame in frames[first:]:
            self._load_source(frame)
        return stack[first:], index - first

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if context.instance_var.get() is not self.actor:
            return None  # greenlets share a thread, and so its trace function
        if event == "exception" and arg[0] is ProcHalted:
            sys.settrace(None)
            return None
        if frame is self._caller and (event in ("line", "exception") or not _can_suspend(frame)):
            self._run_free()
            return None
        return super().trace_dispatch(frame, event, arg)

    def stop_here(self, frame: FrameType) -> bool:
        if not super().stop_here(frame):
            return False
        frames = _frames(frame)
        if _first_of_users(frames) == len(frames):
            self._run_free()
            return False
        return True

    def _await_return(self, outermost: FrameType) -> None:
        caller = outermost.f_back
        # What runs a task also goes on whenever that task merely waits.
        if caller is not None and (_can_suspend(caller) or not _can_suspend(outermost)):
            self._caller, caller.f_trace = caller, self.trace_dispatch

    def _is_running_free(self) -> bool:
        return self.stopframe is self.botframe and self.stoplineno == -1

    def _run_free(self) -> None:
        """The user's code has returned. Only pdb's breakpoints will stop the next call."""
        self._caller = None
        self._end_pause()
        self.set_continue()
        if self.breaks:
            sys.settrace(self.trace_dispatch)

    def _end_pause(self) -> None:
        pause, self._pause = self._pause, None
        if pause is not None:
            self._line.end(pause, self._take_output())

    def _take_output(self) -> str:
        output = self._output.getvalue()
        self._output.seek(0)
        self._output.truncate()
        return output

    def _load_source(self, frame: FrameType) -> None:
        filename = frame.f_code.co_filename
        if filename not in self._files_loaded:
            self._files_loaded.add(filename)
            _source.load(frame, {filename, self.canonic(filename)}, self._line.source)


def _frames(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def _first_of_users(frames: list[FrameType]) -> int:
    for index, frame in enumerate(frames):
        path = frame.f_code.co_filename
        is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
        starts_the_process = index == 0 and frame.f_code.co_name == "<module>"
        if not (is_standard or starts_the_process or path.startswith(_OURS)):
            return index
    return len(frames)


def _can_suspend(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE)

"""pdb on one thread of one actor, which takes its commands from the controller.

A `Session` is a pdb whose output goes to a buffer, and whose every read of a line sends that buffer
to the controller and waits for a command. A *pause* lasts from the first prompt until the user's
code runs free or returns.

A thread has one trace function, but simulated actors may share a thread. So `_dispatch` is that
function, and hands each event to the session of whichever actor is running. The frames that lead to
the user's code are not shown, and stepping out of that code ends the pause.
"""

import atexit
import bdb
import contextlib
import io
import itertools
import socket
import sys
import threading
from types import FrameType, TracebackType
from typing import Any

from monarch.actor._debugging import relayed_var
from monarch.debugger import _source
from monarch.debugger._frames import first_of_users, is_suspending, stack_of
from monarch.debugger._line import open_line
from monarch.debugger._parked_ranks import RESUME, ParkedRank, PauseId, Report
from monarch.debugger._sharing import SharingPdb
from monarch.runtime.errors import ProcHalted, SupervisionError, headline
from monarch.runtime.proc import context
from monarch.runtime.proc.serving import Cell

_pause_numbers = itertools.count()

Stack = list[tuple[FrameType, int]]


class _Tracing(threading.local):
    """Simulated actors may be greenlets, which share a thread and so its one trace function."""

    def __init__(self) -> None:
        self.sessions: dict[object, Session] = {}

    def update(self, session: "Session", wanted: bool) -> None:
        self.sessions.pop(session.actor, None)
        sys.settrace(_dispatch if wanted or self.sessions else None)
        if wanted:
            self.sessions[session.actor] = session


_tracing = _Tracing()
atexit.register(sys.settrace, None)  # or it would be called while modules are torn down


def _dispatch(frame: FrameType, event: str, arg: Any) -> Any:
    session = _tracing.sessions.get(context.instance_var.get())
    return session and session.trace_dispatch(frame, event, arg)


def set_trace(actor: Cell, frame: FrameType, header: str | None) -> None:
    session = _take_session(actor)
    session.called_breakpoint = True
    if header is not None:
        session.message(header)
    session.set_trace(frame)
    _tracing.sessions[actor] = session
    sys.settrace(_dispatch)  # no Python function may follow, or pdb would stop in it


def _take_session(actor: Cell) -> "Session":
    """The one that is tracing it on this thread, with its breakpoints, or else a new one."""
    return _tracing.sessions.pop(actor, None) or Session(actor)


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
        self._outermost: FrameType | None = None  # of the user's frames
        self._is_raising = False  # in that frame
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
        self.botframe = stack_of(sys._getframe())[0]
        self.message(self._error)
        with contextlib.suppress(SupervisionError):  # the caller has enough to hear
            self.interaction(None, error.__traceback__)
        self._error = None
        self._run_free()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        if frame is not None and (call := context.call_var.get()) is not None:
            context.on_raise_var.set((call, _post_mortem))
        _tracing.update(self, False)
        try:
            # Inside a trace function, the other greenlets of this thread could not be traced.
            sys.call_tracing(super().interaction, (frame, traceback))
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
        is_over = frame is None or self.quitting or (self._is_running_free() and not self.breaks)
        if is_over:
            self._end_pause()
        _tracing.update(self, not is_over)

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[Stack, int]:
        """Leaves out the frames that lead to the user's code."""
        stack, index = super().get_stack(f, t)
        frames = [frame for frame, _ in stack]
        first = min(first_of_users(frames), index)
        self._place = stack[index]
        if f is not None:
            self._outermost = frames[first]
            self._outermost.f_trace = self.trace_dispatch
        for frame in frames[first:]:
            self._load_source(frame)
        return stack[first:], index - first

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._place is not None or _tracing.sessions.get(self.actor) is not self:
            return None  # it is at a prompt, or has left its mark on frames that outlive it
        if event == "exception" and arg[0] is ProcHalted:
            _tracing.update(self, False)
            return None
        tracer = super().trace_dispatch(frame, event, arg)
        if frame is self._outermost:
            if event == "return" and (self._is_raising or not is_suspending(frame)):
                self._run_free()
            self._is_raising = event == "exception" and arg[0] is not StopIteration
        return tracer

    def set_stepinstr(self) -> None:
        """So `breakpoint()` stops at the next line on every Python. From 3.13, it would not."""
        self.set_step()

    def stop_here(self, frame: FrameType) -> bool:
        if not super().stop_here(frame):
            return False
        frames = stack_of(frame)
        if first_of_users(frames) == len(frames):
            self._run_free()
            return False
        return True

    def _is_running_free(self) -> bool:
        return self.stopframe is self.botframe and self.stoplineno == -1

    def _run_free(self) -> None:
        """The user's code has returned. Only pdb's breakpoints will stop the next call."""
        self._outermost = None
        self._end_pause()
        self.set_continue()
        _tracing.update(self, bool(self.breaks))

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

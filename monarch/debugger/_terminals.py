"""Where a console reads and writes: this process's terminal, or that of `monarch debug`."""

import atexit
import contextlib
import sys
import termios
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Final, Protocol

from monarch.runtime.seam import Visit

SERVICE: Final = "debug"
# The job sends (WRITE, text) and (READ, prompt); `monarch debug` sends (LINE, text) for each
# READ, and (INTERRUPT, "") for a Ctrl-C at any other time.
WRITE, READ, LINE, INTERRUPT = range(4)


class Terminal(Protocol):
    interrupted: bool  # since the last line was read, the user has asked to stop waiting

    def read(self, prompt: str) -> str:
        """Raises EOFError."""

    def write(self, text: str) -> None: ...


class OwnTerminal:
    interrupted = False  # Ctrl-C belongs to the program

    def __init__(self) -> None:
        self.exhausted = False

    def read(self, prompt: str) -> str:
        with _uncaptured(), _restoring_modes_at_exit():
            # If the program ends meanwhile, closing a stream that is being read would be fatal.
            _kept_open = sys.stdin
            try:
                return input(prompt)
            except UnicodeDecodeError as error:
                print(f"Error: that line is not text: {error}")
            except (EOFError, OSError, ValueError, RuntimeError):  # no stdin, or it is closed
                print(flush=True)
                self.exhausted = not is_interactive()
                raise EOFError from None
        return self.read(prompt)

    def write(self, text: str) -> None:
        with _uncaptured():
            print(text, end="", flush=True)


class VisitorsTerminal:
    def __init__(self, visit: Visit, on_interrupt: Callable[[], None]) -> None:
        self.interrupted = False
        self._visit = visit
        self._on_interrupt = on_interrupt
        self._lines: SimpleQueue[str | None] = SimpleQueue()

    def read(self, prompt: str) -> str:
        self.interrupted = False
        self._visit.send((READ, prompt))
        if (line := self._lines.get()) is None:
            raise EOFError
        return line

    def write(self, text: str) -> None:
        self._visit.send((WRITE, text))

    def listen(self) -> None:
        """Runs on a thread of its own, so that the console also hears while it waits for ranks."""
        try:
            with contextlib.suppress(EOFError):
                while True:
                    kind, text = self._visit.receive()
                    if kind == LINE:
                        self._lines.put(text)
                    else:
                        self._interrupt()
        finally:
            self._lines.put(None)
            self._interrupt()

    def _interrupt(self) -> None:
        self.interrupted = True
        self._on_interrupt()


def is_interactive() -> bool:
    with contextlib.suppress(AttributeError, ValueError):
        return sys.stdin.isatty()
    return False


@contextlib.contextmanager
def _uncaptured() -> Iterator[None]:
    """Takes the terminal back from pytest, as its own pdb does."""
    debugging = sys.modules.get("_pytest.debugging")
    if debugging is None or type(sys.stdin).__module__ != "_pytest.capture":
        yield
        return
    config = debugging.pytestPDB._config
    capture = config.pluginmanager.getplugin("capturemanager")
    config.hook.pytest_enter_pdb(config=config, pdb=None)  # stops pytest-timeout's clock
    capture.suspend(in_=True)
    try:
        yield
    finally:
        capture.resume()


@contextlib.contextmanager
def _restoring_modes_at_exit() -> Iterator[None]:
    """The program may end while this thread has the terminal in readline's raw mode."""

    def restore() -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, modes)

    with contextlib.suppress(termios.error):
        modes = termios.tcgetattr(0)
        atexit.register(restore)
    try:
        yield
    finally:
        atexit.unregister(restore)

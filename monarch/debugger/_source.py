"""Source lines for code whose text only the controller has: its script, `-c` or notebook cells."""

import linecache
import sys
from collections.abc import Callable
from types import FrameType

_COMMAND_LINE = "<string>"


def controllers_lines(filename: str) -> list[str]:
    if filename == _COMMAND_LINE and sys.argv[:1] == ["-c"]:
        code = sys.orig_argv[-len(sys.argv)]
        if code.startswith("-"):  # joined to its option
            code = code.partition("c")[2]
        return [f"{line}\n" for line in code.split("\n")]
    return linecache.getlines(filename)


def load(frame: FrameType, names: set[str], ask_controller: Callable[[str], list[str]]) -> None:
    """Makes `linecache` know the text of the frame's file, under each of these names."""
    filename = frame.f_code.co_filename
    # The main module's code came from the controller, whatever file of that name is here.
    is_main = frame.f_globals.get("__name__") == "__main__"
    if not is_main and (filename == _COMMAND_LINE or linecache.getlines(filename, frame.f_globals)):
        return
    lines = ask_controller(filename)
    for name in names:
        if lines and lines != linecache.getlines(name):
            linecache.cache[name] = (0, None, lines, name)  # with no date, it is never dropped

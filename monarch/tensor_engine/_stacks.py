"""Where the controller was. Capturing is cheap; a stack is formatted only when it is shown."""

import dis
import itertools
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any, Final

from monarch.runtime.util import author_of

# A code object and an offset for each frame, innermost first. It is flat because every op keeps
# one, and each tuple in it would bring the garbage collector's next pass closer.
Stack = list[Any]

_DEPTH: Final = range(32)
_LAUNCHER: Final = re.compile(r"-packages/_pytest/|^<frozen runpy>")


def capture(skipped: int = 2) -> Stack:
    stack: Stack = []
    frame: Any = sys._getframe(skipped)
    for _ in _DEPTH:
        if frame is None:
            break
        stack.append(frame.f_code)
        stack.append(frame.f_lasti)
        frame = frame.f_back
    return stack


def frames(stack: Stack) -> list[traceback.FrameSummary]:
    """Outermost first, without Monarch's own, or those of what started the script or test."""
    inner = itertools.takewhile(lambda it: not _LAUNCHER.search(it[0].co_filename), _pairs(stack))
    return [
        traceback.FrameSummary(code.co_filename, _line(code, offset), code.co_name)
        for code, offset in reversed(list(inner))
        if not author_of(code.co_filename).is_monarch
    ]


def describe(stack: Stack, innermost: int = 4) -> str:
    return "".join(traceback.format_list(frames(stack)[-innermost:])).rstrip()


def level_of_user() -> int:
    """The `stacklevel` at which the caller's warning names a line of the user's."""
    codes = enumerate(capture()[::2], 1)
    return next((level for level, it in codes if not author_of(it.co_filename).is_monarch), 2)


def is_in_operator() -> bool:
    """Whether the user's code has called torch by an infix operator."""
    code, offset = next(
        it for it in _pairs(capture()) if not author_of(it[0].co_filename).is_monarch
    )
    return dis.opname[code.co_code[offset]] in ("BINARY_OP", "COMPARE_OP")


def _pairs(stack: Stack) -> Iterator[tuple[CodeType, int]]:
    return zip(stack[::2], stack[1::2], strict=True)


def _line(code: CodeType, offset: int) -> int:
    position = next(itertools.islice(code.co_positions(), max(offset, 0) // 2, None), (None,))
    return position[0] or code.co_firstlineno

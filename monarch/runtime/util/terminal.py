"""Keeps others' text from acting on a terminal. Use it where text is rendered, never on data."""

import re
from typing import Final

# C0 but for tab and newline, C1, line separators, bidi controls, and C1 as undecoded bytes.
_CONTROLS: Final = (
    r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
    r"\udc80-\udc9f"
)
COLOUR: Final = r"\x1b\[[0-9;:]*+m"
_IN_TEXT: Final = re.compile(f"[{_CONTROLS}]")
_IN_LINE: Final = re.compile(f"[\n{_CONTROLS}]")
_COLOUR: Final = re.compile(f"({COLOUR})")
_COMMAND: Final = re.compile(r"\x1b\[[0-?]*+[ -/]*+[@-~]|\x1b\][^\x07\x1b]*+(?:\x07|\x1b\\)")
_RESET: Final = "\x1b[0m"


def printable(text: str) -> str:
    """Spells out control characters, as `repr` does. Newlines and tabs stay."""
    return _IN_TEXT.sub(_spelled, text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """For a name, or a row of a listing, where a newline would forge another."""
    return _IN_LINE.sub(_spelled, text)


def colours_only(line: str) -> str:
    """For a line of a program's own output that is to follow a prefix.

    Its colours last until its end. Sequences that move, erase or set a title are left out, since
    progress bars write many. Any other control character is spelled out.
    """
    if line.isprintable():
        return line
    parts = _COLOUR.split(line)
    parts[::2] = [one_line(_COMMAND.sub("", part)) for part in parts[::2]]
    return "".join(parts) + _RESET * (len(parts) > 1 and parts[-2] != _RESET)


def _spelled(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]

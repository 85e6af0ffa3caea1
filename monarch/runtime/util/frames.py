"""Whose code a stack frame runs.

Tracebacks, `status()`, deadlock reports, warnings and the debugger all hide the frames that are not
the user's. `author_of` is the one place that decides which those are.
"""

import enum
import os
import traceback
from typing import Final

MONARCH_FOLDER: Final = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + "/"
PYTHON_FOLDER: Final = os.path.dirname(traceback.__file__) + "/"
_PLUMBING: Final = tuple(
    f"{MONARCH_FOLDER}{package}/" for package in ("runtime", "backends", "sim", "faults")
)


class Author(enum.Enum):
    USER = "the user's own files"
    LIBRARY = "an installed package"
    PYTHON = "the standard library"
    FEATURE = "a part of Monarch that users call, such as the tensor engine"
    PLUMBING = "the parts of Monarch that carry messages and run actors"

    @property
    def is_monarch(self) -> bool:
        return self in (Author.FEATURE, Author.PLUMBING)

    @property
    def is_program(self) -> bool:
        """Whether it is the user's code, or a library that the user chose."""
        return self in (Author.USER, Author.LIBRARY)


def author_of(path: str) -> Author:
    """Who wrote the code that has this file name."""
    if path.startswith(MONARCH_FOLDER):
        return Author.PLUMBING if path.startswith(_PLUMBING) else Author.FEATURE
    if "-packages/" in path:  # which may lie inside Python's own folder
        return Author.LIBRARY
    return Author.PYTHON if path.startswith((PYTHON_FOLDER, "<frozen")) else Author.USER

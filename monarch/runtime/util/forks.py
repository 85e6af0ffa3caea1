"""The end of a process that user code forked, and that has come back into our code."""

import contextlib
import os
import sys
import traceback
from typing import NoReturn


def end_fork(error: BaseException | None) -> NoReturn:
    """Exits as a script would that ended with `error`, but without its parent's exit handlers."""
    code = 0 if error is None else error.code if isinstance(error, SystemExit) else 1
    with contextlib.suppress(Exception):  # a stream is closed
        if error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
    if error is not None:
        traceback.clear_frames(error.__traceback__)  # which closes the files that it had open
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(code or 0 if isinstance(code, int | None) else 1)

"""A user's script, as a program that can be run again and again."""

import dataclasses
import os
import runpy
import shlex
import sys
import traceback

from monarch.cli._output import echo
from monarch.runtime.util import Author, author_of

_modules_of_last_run: set[str] = set()


@dataclasses.dataclass
class Script:
    path: str
    arguments: tuple[str, ...]

    def __call__(self) -> None:
        folder = os.path.dirname(os.path.realpath(self.path))
        if sys.path[0] != folder:
            sys.path.insert(0, folder)
        sys.argv = [self.path, *self.arguments]
        # Its sibling modules start afresh, as they would in a new process.
        while _modules_of_last_run:
            sys.modules.pop(_modules_of_last_run.pop(), None)
        before = set(sys.modules)
        try:
            runpy.run_path(self.path, run_name="__main__")
        finally:
            for name in sys.modules.keys() - before:
                path = vars(sys.modules[name] or self).get("__file__") or ""
                is_sibling = path.startswith(folder + os.sep) and path.endswith(".py")
                if is_sibling and author_of(path) is Author.USER:
                    _modules_of_last_run.add(name)

    def __str__(self) -> str:
        return shlex.join([self.path, *self.arguments])

    def print_error(self, error: BaseException) -> None:
        """From the script's first frame on, as Python itself would."""
        start = error.__traceback__
        while start is not None and start.tb_frame.f_code.co_filename != self.path:
            start = start.tb_next
        text = "".join(traceback.format_exception(type(error), error, start))
        echo(text.removesuffix("\n"), err=True)

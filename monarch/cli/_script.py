"""A user's script, as a program that can be run again and again."""

import dataclasses
import os
import runpy
import shlex
import sys
import traceback

from monarch.cli._output import echo
from monarch.cli._scratch import Scratch
from monarch.runtime.util import Author, author_of

_modules_of_last_run: set[str] = set()


@dataclasses.dataclass
class Script:
    path: str
    arguments: tuple[str, ...]
    is_module: bool = False
    ranks: dict[str, int] | None = None  # the keywords of `torchrun`, if it is to run the script
    scratch: Scratch | None = None
    flags: tuple[str, ...] = ()  # that a replay needs

    def simulated(self) -> None:
        from monarch.sim import current

        if self.scratch:
            current()._world.folder.scratch = self.scratch.names
        self()

    def __call__(self) -> None:
        if self.scratch is None:
            self._run()
            return
        self.scratch.reset()
        try:
            self._run()
        except SystemExit as exit:
            if exit.code:
                raise
        self.scratch.check_result()

    def _run(self) -> None:
        folder = os.getcwd() if self.is_module else os.path.dirname(os.path.realpath(self.path))
        if sys.path[0] != folder:
            sys.path.insert(0, folder)
        sys.argv = [self.path, *self.arguments]
        # Its sibling modules start afresh, as they would in a new process.
        while _modules_of_last_run:
            sys.modules.pop(_modules_of_last_run.pop(), None)
        before = set(sys.modules)
        try:
            if self.ranks is None:
                runpy.run_path(self.path, run_name="__main__")
            else:
                from monarch.spmd import torchrun

                torchrun(["-m"] * self.is_module + sys.argv, **self.ranks)
        finally:
            for name in sys.modules.keys() - before:
                path = vars(sys.modules[name] or self).get("__file__") or ""
                is_sibling = path.startswith(folder + os.sep) and path.endswith(".py")
                if is_sibling and author_of(path) is Author.USER:
                    _modules_of_last_run.add(name)

    def __str__(self) -> str:
        return shlex.join([*self.flags, self.path, *self.arguments])

    def print_error(self, error: BaseException) -> None:
        """From the script's first frame on, as Python itself would."""
        start = error.__traceback__
        while start is not None and start.tb_frame.f_code.co_filename != self.path:
            start = start.tb_next
        text = "".join(traceback.format_exception(type(error), error, start))
        echo(text.removesuffix("\n"), err=True)

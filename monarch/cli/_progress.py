"""The progress bar of `monarch explore`."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich import progress
from rich.console import Console

from monarch.sim._search.explore import Progress

_REFRESH_INTERVAL_S = 0.1


class _Bar(Progress):
    def __init__(self, display: progress.Progress, runs: int) -> None:
        self._display = display
        self._task = display.add_task("searching", total=runs)
        self._attempts = 0
        self._shown_s = 0.0

    def ran(self) -> None:
        self._display.advance(self._task)
        self._refresh()

    def shrinking(self) -> None:
        self._attempts += 1
        self._display.update(self._task, description=f"shrinking, attempt {self._attempts}")
        self._refresh()

    def _refresh(self) -> None:
        if time.monotonic() - self._shown_s > _REFRESH_INTERVAL_S:
            self._shown_s = time.monotonic()
            self._display.refresh()


@contextlib.contextmanager
def progress_bar(runs: int) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Progress()
        return
    with progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        console=Console(file=sys.stderr),
        auto_refresh=False,  # its thread would run in the middle of a simulation
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as display:
        yield _Bar(display, runs)

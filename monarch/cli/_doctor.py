"""`monarch doctor`."""

import sys
import textwrap
from collections import Counter
from typing import Final

import click

from monarch.cli._output import echo
from monarch.runtime.errors import safe_str

_OK, _WARN, _FAIL, _SKIP = "ok", "warn", "FAIL", "skip"
_COLUMNS: Final = "{:<17}{:<6}{}"
_INDENT: Final = len(_COLUMNS.format("", "", ""))
_WIDTH: Final = 100
_FINDING_CHARS_MAX: Final = 600


@click.command()
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=120.0,
    show_default=True,
    help="Seconds that each step of a check may take.",
)
def doctor(timeout: float) -> None:
    """Checks that Monarch works on this machine and its GPUs. Exits with 1 if any check fails."""
    from monarch.actor import shutdown_context
    from monarch.cli._checks import Examination, Problem

    verdicts: dict[str, str] = {}
    working: set[str | None] = {None}
    try:
        for check in Examination(timeout).checks():
            remedy = ""
            if check.needs not in working:
                verdict, finding = _SKIP, f"it needs {check.needs}"
            else:
                try:
                    verdict, finding = _OK, check.run()
                    working.add(check.name)
                except Exception as error:
                    problem = error if isinstance(error, Problem) else Problem(_explain(error))
                    verdict = _WARN if problem.is_warning or check.only_warns else _FAIL
                    finding, remedy = str(problem), problem.remedy or check.remedy
            verdicts[check.name] = verdict
            _print_row(check.name, verdict, finding)
            if remedy:
                _print_row("", "", f"Remedy: {remedy}")
    finally:
        shutdown_context().get()
    counts = Counter(verdicts.values())
    echo(
        f"\n{counts[_OK]} ok, {counts[_WARN]} with a warning, {counts[_FAIL]} failed,"
        f" {counts[_SKIP]} skipped"
    )
    sys.exit(int(counts[_FAIL] > 0))


def _explain(error: BaseException) -> str:
    """The error that began it, without any traceback."""
    while isinstance(inner := getattr(error, "exception", None), BaseException):
        error = inner
    text = safe_str(error).partition("Traceback (most recent call last)")[0]
    return textwrap.shorten(f"{type(error).__name__}: {text}", _FINDING_CHARS_MAX)


def _print_row(name: str, verdict: str, text: str) -> None:
    lines = textwrap.wrap(text, _WIDTH - _INDENT, break_on_hyphens=False)
    echo(_COLUMNS.format(name, verdict, f"\n{' ' * _INDENT}".join(lines)))


COMMANDS: list[click.Command] = [doctor]

"""Checks of the arguments that several commands take."""

import contextlib
import math
from pathlib import Path

import click

from monarch.runtime.settings import check_trace_path, parse_seconds


def check_script(script: str, module: bool) -> None:
    if not module:
        context = click.get_current_context()
        (parameter,) = (it for it in context.command.params if it.name == "script")
        click.Path(exists=True, dir_okay=False).convert(script, parameter, context)
    elif not all(part.isidentifier() for part in script.split(".")):
        raise click.UsageError(f"-m takes a module's name, such as pkg.train, not {script!r}")


def parse_time(_: object, __: object, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return seconds
    try:
        return float(parse_seconds(text))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a time, such as 1.5 or 200ms") from None


def check_output(_: object, parameter: click.Parameter, path: str | None) -> str | None:
    if path is not None and not Path(path).absolute().parent.is_dir():
        raise click.BadParameter(f"there is no folder {Path(path).parent}")
    if path is not None and Path(path).is_dir():
        raise click.BadParameter(f"{path} is a folder, not a file")
    try:
        if path is not None and parameter.name == "trace":
            check_trace_path(path)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return path

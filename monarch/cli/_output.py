"""What the `monarch` command itself prints, which often quotes names and others' errors."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import click

from monarch.runtime.util import printable, standard_streams


def echo(text: str, err: bool = False) -> None:
    if not getattr(sys.stderr if err else sys.stdout, "closed", False):  # a script may close it
        click.echo(printable(text), err=err)


class Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        standard_streams.replace_missing()
        with _printable_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _printable_errors():
            return super().invoke(ctx)


@contextlib.contextmanager
def _printable_errors() -> Iterator[None]:
    try:
        yield
    except click.ClickException as error:
        vars(error)["message"] = printable(error.message)
        raise

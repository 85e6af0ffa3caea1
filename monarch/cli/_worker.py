"""`monarch worker`."""

import io
import sys
from typing import cast

import click

from monarch.cli._output import echo

_FILE = click.Path(exists=True, dir_okay=False)


@click.command()
@click.option(
    "--listen",
    required=True,
    metavar="ADDRESS",
    help="tcp://HOST:PORT, ipc://PATH or ADVERTISED@BOUND. Port 0 takes a free one.",
)
@click.option("--ca", type=_FILE, help="Use TLS, and trust the certificates that this one signed.")
@click.option("--private-key", type=_FILE, help="For TLS: this machine's key and certificate.")
@click.option("--token-stdin", is_flag=True, help="Take the token from the first line of stdin.")
def worker(listen: str, ca: str | None, private_key: str | None, token_stdin: bool) -> None:
    """Serves this machine as a host, until a client shuts it down.

    Clients need the same token: MONARCH_TOKEN, or else ~/.monarch/token.
    """
    from monarch.actor._workers import Worker
    from monarch.backends.trust import token

    try:
        text = (
            token.first_line(cast(io.BufferedReader, sys.stdin.buffer), "stdin")
            if token_stdin
            else None
        )
        running = Worker(listen, ca, private_key, text)
    except (ValueError, OSError) as error:
        raise click.ClickException(
            " ".join([str(error), *getattr(error, "__notes__", ())])
        ) from None
    running.pass_notices_on()
    echo(f"monarch worker listening at {running.address}")
    running.wait()


COMMANDS: list[click.Command] = [worker]

"""`monarch query`, `monarch dashboard` and `monarch profile`, which read a job's history."""

import contextlib
import csv
import io
import json
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Final

import click

from monarch.cli._output import echo
from monarch.runtime.settings import TELEMETRY_PATH, check_trace_path, parse_seconds
from monarch.runtime.util import one_line

if TYPE_CHECKING:
    from monarch.telemetry import History

_ANSWER_WAIT_S: Final = 15.0

_history_option = click.option(
    "--history",
    "path",
    metavar="FILE",
    default=TELEMETRY_PATH,
    show_default=True,
    help="The file that telemetry writes.",
)


@contextlib.contextmanager
def _opened(path: str) -> Iterator["History"]:
    from monarch.telemetry import History

    try:
        yield History(path)
    except (OSError, ValueError) as error:
        hint = ""
        if isinstance(error, FileNotFoundError) and error.filename is None:
            hint = ". Run a job with telemetry on, or name its file with --history"
        raise click.ClickException(f"{error}{hint}") from None


@click.command()
@click.argument("sql")
@_history_option
@click.option("--format", "form", type=click.Choice(["table", "json", "csv"]), default="table")
@click.option("--timeout", type=float, default=10.0, show_default=True, help="Seconds it may take.")
def query(sql: str, path: str, form: str, timeout: float) -> None:
    """Runs a SELECT on the history of a job, running or not."""
    from monarch.telemetry._routes import for_json

    with _opened(path) as history:
        columns, rows = history._table(sql, (), timeout)
        skipped = history.query(
            "SELECT name, sum(skipped) AS n FROM sampling GROUP BY name HAVING n > 0"
        )["rows"]
    records = [for_json(dict(zip(columns, row, strict=True))) for row in rows]
    if form == "json":
        echo(json.dumps({"rows": records}, indent=2))
    elif form == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([columns, *(r.values() for r in records)])
        echo(text.getvalue().removesuffix("\n"))
    else:
        echo(_as_table(columns, records))
    for row in skipped:
        if row["name"].removesuffix("s") in sql.lower():
            echo(f"monarch: {row['name']} is a sample: {row['n']:,} rows were left out", err=True)


def _as_table(columns: list[str], records: list[dict[str, Any]]) -> str:
    lines = [columns, *(record.values() for record in records)]
    cells = [["" if it is None else one_line(str(it)) for it in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


class _Controller:
    """Reaches the script that is writing a history, by its control server."""

    def __init__(self, history: "History") -> None:
        self._history = history

    def stacks(self, member: str, proc: str) -> Any:
        return self._ask("stacks", member, proc)

    def tree(self) -> Any:
        return self._ask("tree")

    def _ask(self, *question: str) -> Any:
        from monarch.backends.control import running_jobs, visit
        from monarch.telemetry._live import SERVICE, Unavailable

        last = self._history.query("SELECT job, pid FROM runs ORDER BY id DESC LIMIT 1")["rows"]
        try:
            for job in running_jobs():
                if last == [{"job": job.name, "pid": job.pid}]:
                    with contextlib.closing(visit(job, SERVICE)) as entered:
                        entered.send(question)
                        return entered.receive(_ANSWER_WAIT_S)
        except (OSError, EOFError) as error:
            raise Unavailable(f"The script did not answer: {error}") from None
        raise Unavailable("This needs the script to be running on this machine.")


@click.command()
@_history_option
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65535), default=8265, show_default=True)
def dashboard(path: str, host: str, port: int) -> None:
    """Serves the dashboard of a job, running or not, and prints its URL."""
    from monarch.telemetry._routes import for_dashboard
    from monarch.telemetry._server import Server

    if not host:
        raise click.BadParameter(
            "it is empty; for every interface, say 0.0.0.0", None, None, "--host"
        )
    with _opened(path) as history:
        server = Server(host, port, for_dashboard(history, _Controller(history)), has_secret=True)
    echo(server.url)
    with contextlib.suppress(KeyboardInterrupt):
        while not threading.Event().wait(1):
            pass


def _parse_last(_: object, __: object, text: str | None) -> float | None:
    try:
        return None if text is None else parse_seconds(f"{text}s" if text[-1:].isdigit() else text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.argument("output", default="profile.json")
@_history_option
@click.option("--last", metavar="TIME", callback=_parse_last, help="Only so much, such as 30s.")
def profile(output: str, path: str, last: float | None) -> None:
    """Writes a job's calls and spans to OUTPUT: a .json for Perfetto, or a .html timeline."""
    from monarch.telemetry import _profile

    with _opened(path) as history:
        check_trace_path(output)
        events, skipped = _profile.save(history, output, last)
    sampled = f"; it is a sample, which leaves out {skipped:,} calls and spans" if skipped else ""
    echo(f"monarch: wrote {events:,} events to {output}{sampled}", err=True)


COMMANDS: list[click.Command] = [query, dashboard, profile]

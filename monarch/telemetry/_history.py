"""Reading the history: queries that can change nothing, and that end."""

import contextlib
import math
import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

from monarch._public import public
from monarch.runtime.settings import TELEMETRY_PATH
from monarch.telemetry._schema import APPLICATION_ID, TABLES, VERSION

TIMEOUT_S: Final = 10.0
_ROWS_MAX: Final = 1_000_000
_VALUE_BYTES_MAX: Final = 1 << 20
_RESULT_BYTES_MAX: Final = 256 << 20
_CELL_BYTES: Final = 32
_STEPS_BETWEEN_CHECKS: Final = 1000
_READING: Final = (
    *(sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ),
    *(sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE),
)


@public("monarch.telemetry")
class QueryError(ValueError):
    """The error that a query raises if it is wrong, would change something, or is too large."""


@public("monarch.telemetry")
class History:
    """The tables that telemetry has written, or is writing, to a file.

    Args:
        path: The file.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: It is not a history that this release can read.
    """

    def __init__(self, path: str | os.PathLike[str] = TELEMETRY_PATH) -> None:
        file = Path(path)
        if not file.exists():
            raise FileNotFoundError(f"there is no history at {file}")
        if (version := version_of(file)) != VERSION:
            raise ValueError(f"{file} has version {version}, and this Monarch reads {VERSION}")
        self._uri = f"{uri_of(file)}?mode=ro"

    def query(
        self,
        sql: str,
        parameters: Sequence[object] | Mapping[str, object] = (),
        *,
        timeout: float = TIMEOUT_S,
    ) -> dict[str, list[dict[str, Any]]]:
        """Runs one SELECT, in SQLite's dialect, and returns `{"rows": [dict, ...]}`.

        Args:
            sql: The statement. docs/telemetry.md lists the tables.
            parameters: Values for its `?` or `:name` marks.
            timeout: The seconds of real time that it may take.

        Raises:
            QueryError: It is wrong, is no SELECT, takes too long or gives too much.
        """
        columns, rows = self._table(sql, parameters, timeout)
        return {"rows": [dict(zip(columns, row, strict=True)) for row in rows]}

    def _table(
        self, sql: str, parameters: Any, timeout_s: float
    ) -> tuple[list[str], list[tuple[Any, ...]]]:
        if not isinstance(sql, str):
            raise TypeError(f"a query is a string of SQL, not {sql!r:.100}")
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s < math.inf):
            raise ValueError(f"timeout must be a number of seconds above 0, not {timeout_s!r}")
        with self._reading(timeout_s) as db:
            db.set_authorizer(_authorize)
            cursor = db.execute(sql, parameters)
            if cursor.description is None:
                raise QueryError("the query is empty")
            rows, size = [], 0
            for row in cursor:
                rows.append(row)
                size += sum(_CELL_BYTES + (isinstance(it, str | bytes) and len(it)) for it in row)
                if len(rows) > _ROWS_MAX or size > _RESULT_BYTES_MAX:
                    raise QueryError(f"the result is too large, at {len(rows):,} rows: add a LIMIT")
            return _distinct([column[0] for column in cursor.description]), rows

    @contextlib.contextmanager
    def _reading(self, timeout_s: float = TIMEOUT_S) -> Iterator[sqlite3.Connection]:
        """One consistent view of the tables."""
        end_s = _real_now_s() + timeout_s
        try:
            with contextlib.closing(sqlite3.connect(self._uri, timeout_s, uri=True)) as db:
                db.execute("PRAGMA query_only = ON")
                db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _VALUE_BYTES_MAX)
                db.set_progress_handler(lambda: _real_now_s() > end_s, _STEPS_BETWEEN_CHECKS)
                db.execute("BEGIN")
                yield db
        except (sqlite3.Error, UnicodeEncodeError, OverflowError) as error:
            raise QueryError(_explain(str(error), timeout_s, _real_now_s() > end_s)) from None


def uri_of(path: Path) -> str:
    return path.absolute().as_uri()


def version_of(path: Path) -> int:
    try:
        with contextlib.closing(sqlite3.connect(f"{uri_of(path)}?mode=ro", uri=True)) as db:
            if db.execute("PRAGMA application_id").fetchone() == (APPLICATION_ID,):
                return int(db.execute("PRAGMA user_version").fetchone()[0])
    except sqlite3.Error as error:
        raise ValueError(f"{path} is not a history of Monarch's ({error})") from None
    raise ValueError(f"{path} is not a history of Monarch's")


def _real_now_s() -> float:
    """A simulation stops the clocks of the `time` module."""
    return os.times().elapsed


def _authorize(action: int, first: str | None, *_: object) -> int:
    # Functions such as json_each declare their table by what looks like an update.
    is_declaring = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"
    is_describing = action == sqlite3.SQLITE_PRAGMA and first == "table_info"
    is_allowed = action in _READING or is_declaring or is_describing
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _explain(problem: str, timeout_s: float, is_late: bool) -> str:
    if problem == "interrupted":
        return f"the query took more than {timeout_s:g} s" if is_late else "the query was stopped"
    if problem in ("not authorized", "authorization denied"):
        return "the history is read-only: a query is one SELECT"
    if problem.startswith("no such table"):
        return f"{problem}. The tables are {', '.join(TABLES)}"
    return problem


def _distinct(columns: list[str]) -> list[str]:
    """A join may give two columns one name, and a dict would lose one of them."""
    names: dict[str, None] = {}
    for column in columns:
        name, number = column, 0
        while name in names:
            number += 1
            name = f"{column}:{number}"
        names[name] = None
    return list(names)

"""Writing the history, and keeping it within its bounds."""

import contextlib
import fcntl
import itertools
import os
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Final

from monarch.runtime.util import report
from monarch.telemetry import _history
from monarch.telemetry._schema import (
    APPLICATION_ID,
    BUCKET_US,
    BULK,
    INDEXES,
    OLD_BUCKET_US,
    SUMS,
    TABLES,
    VERSION,
)

Row = Sequence[Any]

_SHRINK_TO: Final = 0.8  # of the limit
_JOURNAL_BYTES_MAX: Final = 4 << 20
_UNLESS_IT_FAILED: Final = "AND actor_id NOT IN (SELECT actor_id FROM failures)"
_memories = itertools.count()


def encodable(text: str) -> str:
    """Names and errors may hold lone surrogates."""
    return text.encode(errors="backslashreplace").decode()


class Changes:
    """The rows that wait to be written."""

    def __init__(self) -> None:
        self.added: defaultdict[str, list[Row]] = defaultdict(list)
        # By table, the things whose `row()` has changed.
        self.changed: defaultdict[str, dict[Any, None]] = defaultdict(dict)
        self.sums: defaultdict[str, dict[Row, list[int]]] = defaultdict(dict)

    def __len__(self) -> int:
        parts = (self.added, self.changed, self.sums)
        return sum(len(rows) for part in parts for rows in part.values())

    def add_up(self, table: str, time_us: int, key: Row, amounts: Sequence[int]) -> None:
        sums = self.sums[table].setdefault(
            (time_us - time_us % BUCKET_US, *key), [0] * len(amounts)
        )
        for place, amount in enumerate(amounts):
            sums[place] += amount

    def clear(self) -> None:
        self.added.clear()
        self.changed.clear()
        self.sums.clear()


class Store:
    """With no path it is in memory. A history of the same `allocation` is continued."""

    def __init__(self, path: Path | None, allocation: str | None) -> None:
        self.path = path
        self.is_closed = False
        self._lock: tuple[Path, int] | None = None
        self._folded_until_us = 0
        if path is None:
            self.uri = f"file:monarch-telemetry-{next(_memories)}?mode=memory&cache=shared"
        else:
            self.path = path = self._claim(path)
            self.uri = _history.uri_of(path)
        try:
            if path is not None:
                _make_way(path, allocation)
            self._db = sqlite3.connect(self.uri, uri=True, check_same_thread=False)
            self._prepare()
        except BaseException:
            self._unlock()
            raise

    def _claim(self, path: Path) -> Path:
        if path.is_dir():
            raise ValueError(f"telemetry needs a file, and {path} is a folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock_path = path.with_name(f"{path.name}.lock")
        descriptor = os.open(lock_path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            other = path.with_stem(f"{path.stem}-{os.getpid()}")
            report(f"monarch: another script is writing {path}, so this one's history is {other}")
            return self._claim(other)
        except OSError:
            pass  # this filesystem has no locks
        self._lock = (lock_path, descriptor)
        return path

    def _prepare(self) -> None:
        db = self._db
        db.execute("PRAGMA auto_vacuum = FULL")
        if db.execute("PRAGMA user_version").fetchone() == (0,):
            script = [f"CREATE TABLE {name} ({columns})" for name, columns in TABLES.items()]
            script += [f"CREATE INDEX {name}_by_{by} ON {name} ({by})" for name, by in INDEXES]
            script += [f"PRAGMA application_id = {APPLICATION_ID}"]
            script += [f"PRAGMA user_version = {VERSION}"]
            db.executescript(f"BEGIN; {'; '.join(script)}; COMMIT")
        db.execute("PRAGMA journal_mode = WAL")  # so that no reader holds up the writer
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES_MAX}")
        with db:  # what a script that was killed left running
            db.execute("UPDATE actors SET status='Unknown' WHERE status IN ('Created', 'Running')")
            last_seen = "(SELECT seen_us FROM runs WHERE id = run_id)"
            db.execute(f"UPDATE meshes SET ended_us = {last_seen} WHERE ended_us IS NULL")

    def next_id(self, table: str) -> int:
        return int(self._db.execute(f"SELECT coalesce(max(id), 0) + 1 FROM {table}").fetchone()[0])

    def write(self, changes: Changes) -> None:
        """All of them or none."""
        try:
            self._write(changes, lambda rows: rows)
        except UnicodeEncodeError:
            self._write(changes, _encodable_rows)
        changes.clear()

    def _write(self, changes: Changes, clean: Any) -> None:
        changed = {table: [it.row() for it in its] for table, its in changes.changed.items()}
        with self._db as db:
            for table, rows in (*changes.added.items(), *changed.items()):
                if rows:
                    marks = ", ".join("?" * len(rows[0]))
                    db.executemany(f"INSERT OR REPLACE INTO {table} VALUES ({marks})", clean(rows))
            for table, sums in changes.sums.items():
                self._add_up(table, clean([(*key, *amounts) for key, amounts in sums.items()]))

    def _add_up(self, table: str, rows: Iterable[Row]) -> None:
        key_size, columns = SUMS[table]
        marks = ", ".join("?" * (key_size + len(columns)))
        updates = ", ".join(f"{name} = {name} + excluded.{name}" for name in columns)
        statement = f"INSERT INTO {table} VALUES ({marks}) ON CONFLICT DO UPDATE SET {updates}"
        self._db.executemany(statement, rows)

    def expire(self, before_us: int) -> None:
        """Drops the details from before then. Counts stay, and so do failures and their logs."""
        with self._db as db:
            for table in BULK:
                self._drop_before(table, before_us, _UNLESS_IT_FAILED * (table == "events"))
            self._drop_ended_meshes(before_us)
            until_us = before_us - before_us % OLD_BUCKET_US
            for table in SUMS:
                span = (self._folded_until_us, until_us)
                where = f"{table} WHERE timestamp_us >= ? AND timestamp_us < ?"
                rows = db.execute(f"SELECT * FROM {where}", span).fetchall()
                db.execute(f"DELETE FROM {where}", span)
                self._add_up(table, [(it[0] - it[0] % OLD_BUCKET_US, *it[1:]) for it in rows])
        self._folded_until_us = max(self._folded_until_us, until_us)

    def _drop_ended_meshes(self, before_us: int) -> None:
        """What failed stays, with its mesh and proc, to say what it was."""
        db = self._db
        failed = "actors WHERE id IN (SELECT actor_id FROM failures)"
        members = db.execute(
            f"""SELECT id FROM actors WHERE mesh_id IN (SELECT id FROM meshes WHERE ended_us < ?)
            AND id NOT IN (SELECT id FROM {failed} UNION SELECT proc_id FROM {failed})""",
            (before_us,),
        ).fetchall()
        for table in ("actor_status_events", "timings"):
            db.executemany(f"DELETE FROM {table} WHERE actor_id = ?", members)
        for table in ("procs", "actors"):
            db.executemany(f"DELETE FROM {table} WHERE id = ?", members)
        is_empty = "NOT EXISTS (SELECT 1 FROM actors WHERE mesh_id = meshes.id)"
        db.execute(f"DELETE FROM meshes WHERE ended_us < ? AND {is_empty}", (before_us,))

    def shrink(self, bytes_max: float, now_us: int) -> bool:
        """Gives up what matters least until it fits. True if it had to."""
        if self._size() <= bytes_max:
            return False
        goal = bytes_max * _SHRINK_TO
        with self._db as db:
            while self._size() > goal and self._drop_oldest(BULK):
                pass
            if self._size() > goal:
                self._drop_ended_meshes(now_us)
            if self._size() > goal:
                db.execute(
                    "UPDATE failures SET detail = '' WHERE id < ?", (self._middle_failure(),)
                )
            while self._size() > bytes_max and self._drop_oldest(SUMS):
                pass
        return True

    def _middle_failure(self) -> float:
        middle = self._db.execute("SELECT avg(id) FROM failures WHERE detail != ''").fetchone()[0]
        return float(middle or 0)

    def _drop_oldest(self, tables: Iterable[str]) -> int:
        """Drops the first eighth of the time that they span. Returns how many rows that was."""
        firsts: list[int] = []
        lasts: list[int] = []
        for table in tables:
            for order, times in (("ASC", firsts), ("DESC", lasts)):
                sql = f"SELECT timestamp_us FROM {table} ORDER BY rowid {order} LIMIT 1"
                times += [row[0] for row in self._db.execute(sql)]
        if not firsts:
            return 0
        until_us = min(firsts) + max(0, max(lasts) - min(firsts)) // 8
        return sum(self._drop_before(table, until_us + 1) for table in tables)

    def _drop_before(self, table: str, time_us: int, condition: str = "") -> int:
        """By the order of the rows, which is nearly that of time and needs no index."""
        first = f"SELECT rowid FROM {table} WHERE timestamp_us >= ? ORDER BY rowid LIMIT 1"
        sql = f"DELETE FROM {table} WHERE rowid < coalesce(({first}), 9e18) {condition}"
        return self._db.execute(sql, (time_us,)).rowcount

    def _size(self) -> int:
        pages, free, size = (
            self._db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        return int((pages - free) * size)

    def close(self) -> None:
        """One in memory stays open, since that is all that keeps it."""
        self.is_closed = True
        if self.path is not None:
            with contextlib.suppress(sqlite3.Error):  # a reader still has it open
                self._db.execute("PRAGMA busy_timeout = 200")
                self._db.execute("PRAGMA journal_mode = DELETE")  # leaves one file, to copy
            self._db.close()
            self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            (path, descriptor), self._lock = self._lock, None
            with contextlib.suppress(OSError):
                path.unlink()
            os.close(descriptor)


def _encodable_rows(rows: Iterable[Row]) -> list[Row]:
    return [[encodable(it) if isinstance(it, str) else it for it in row] for row in rows]


def _make_way(path: Path, allocation: str | None) -> None:
    """Moves another job's history aside, and leaves a file that only this user can read."""
    if path.exists() and path.stat().st_size:
        try:
            version = _history.version_of(path)
        except ValueError as error:
            raise ValueError(f"{error}, so telemetry will not overwrite it") from None
        if version == VERSION and allocation is not None:
            with contextlib.suppress(_history.QueryError):
                last = "SELECT allocation FROM runs ORDER BY id DESC LIMIT 1"
                if _history.History(path).query(last)["rows"] == [{"allocation": allocation}]:
                    return
        previous = path.with_stem(f"{path.stem}.previous")
        for suffix in ("-wal", "-shm", ""):
            Path(f"{previous}{suffix}").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                os.replace(f"{path}{suffix}", f"{previous}{suffix}")
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))

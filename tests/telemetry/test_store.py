"""The history's bounds, its file, and what a query may do."""

import logging
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from monarch import telemetry
from monarch.actor import proc_mesh
from monarch.job import ProcessJob
from monarch.sim import Simulation
from monarch.telemetry import History, QueryError, TelemetryConfig, _schema, _store, _totals, _views
from telemetry.support import Trainer, samples, table

TESTS = Path(__file__).parents[1]
FIXTURE = TESTS / "fixtures" / "telemetry_v1.sqlite"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


@pytest.fixture
def saved(tmp_path):
    return Path(shutil.copy(FIXTURE, tmp_path / "saved ?#%.sqlite"))


def test_a_history_of_version_1_opens_and_has_todays_tables(saved):
    history = History(saved)
    with Simulation():
        schema = "SELECT sql FROM sqlite_master ORDER BY name"
        assert table(telemetry.start(), schema) == table(history, schema), "raise its VERSION"
    with history._reading() as db:
        [incident] = _views.overview(db)["incidents"]
    assert (incident["who"], incident["state"]) == ("trainers[1]", "recovered")


def test_the_manual_lists_each_table_and_metric(saved):
    page = (TESTS.parent / "docs" / "telemetry.md").read_text()
    for name in _schema.TABLES:
        [listed] = re.findall(rf"^\| `{name}` \| .* \| (.*) \|$", page, re.MULTILINE)
        columns = table(History(saved), "SELECT name FROM pragma_table_info(?)", name)
        assert {*re.findall(r"\w+", listed), "timestamp_us"} == {it for (it,) in columns}
    assert all(f"`monarch_{name}" in page for name in (*_totals.COUNTERS, *_totals.GAUGES))


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("DELETE FROM failures", "read-only"),
        ("WITH x AS (SELECT 1) UPDATE actors SET rank = 9", "read-only"),
        ("CREATE TEMP TABLE t (x)", "read-only"),
        ("ATTACH 'other.sqlite' AS other", "read-only"),
        ("VACUUM INTO 'other.sqlite'", "read-only|transaction"),
        ("PRAGMA user_version = 9", "read-only"),
        ("SELECT 1; DROP TABLE actors", "one statement"),
        ("SELECT load_extension('other')", "read-only"),
        ("SELECT * FROM actor", "no such table: actor. The tables are runs, meshes"),
        ("SELECT zeroblob(1e9)", "too big"),
        (f"{ENDLESS} SELECT count(*) FROM n", "took more than 0.05 s"),
        ("", "empty"),
        ("SELECT '\ud800'", "surrogates"),
    ],
)
def test_a_query_changes_nothing_and_ends(saved, sql, complaint):
    with Simulation(), pytest.raises(QueryError, match=complaint):  # whose clocks stand still
        History(saved).query(sql, timeout=0.05)
    assert saved.read_bytes() == FIXTURE.read_bytes()
    assert os.listdir() == [saved.name]


def test_a_result_is_bounded_and_loses_no_column(saved):
    with pytest.raises(QueryError, match="too large"):
        History(saved).query(f"{ENDLESS} SELECT zeroblob(1e6) FROM n")
    assert History(saved).query("SELECT 1 AS id, :x AS id", {"x": 2}) == {
        "rows": [{"id": 1, "id:1": 2}]
    }


def test_what_is_not_a_history_is_neither_read_nor_overwritten(saved):
    Path("notes.txt").write_text("my notes " * 100)
    sqlite3.connect("theirs.db").executescript("CREATE TABLE t (x)").connection.close()
    for name in ("notes.txt", "theirs.db"):
        before = Path(name).read_bytes()
        with pytest.raises(ValueError, match="not a history"):
            History(name)
        with Simulation(), pytest.raises(ValueError, match="will not overwrite"):
            telemetry.start(TelemetryConfig(path=name))
        assert Path(name).read_bytes() == before
    sqlite3.connect(saved).executescript("PRAGMA user_version = 2").connection.close()
    with pytest.raises(ValueError, match="has version 2, and this Monarch reads 1"):
        History(saved)


@pytest.mark.parametrize(
    "options",
    [
        {"retention_secs": -1},
        {"retention_secs": float("nan")},
        {"snapshot_interval_secs": "30s"},
        {"dashboard_port": 70000},
        {"metrics_host": ""},
        {"max_bytes": 100},
        {"path": 3},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        TelemetryConfig(**options)


def test_a_default_path_that_is_of_no_use_does_not_stop_the_job(real_backend, capfd, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", os.getcwd())
    Path(".monarch").write_text("not a folder")
    job = telemetry.start()
    assert f"Its history is {job.path}" in capfd.readouterr().err
    assert table(job, "SELECT display_name FROM actors") == [("root[0]",)]


def test_two_writers_do_not_share_a_file_and_a_new_job_keeps_the_last_ones(saved, capfd):
    first = _store.Store(saved, "another job")
    second = _store.Store(saved, None)
    assert second.path != first.path and "another script is writing" in capfd.readouterr().err
    assert table(History(saved), "SELECT * FROM failures") == []
    assert saved.with_stem(f"{saved.stem}.previous").read_bytes() == FIXTURE.read_bytes()
    assert saved.stat().st_mode & 0o077 == 0
    first.close()
    second.close()


def fail_once_and_go_on(steps, step_s, **options):
    with Simulation():
        job = telemetry.start(TelemetryConfig(path="run.sqlite", **options))
        procs = proc_mesh(gpus=1)
        procs.spawn("brief", Trainer).stop().get()
        trainers = procs.spawn("trainers", Trainer)
        trainers.run.call_one(logging.getLogger("train").error, "last words").get()
        trainers.die.call_one().exception()
        trainers = trainers.replace_failed().get()
        for step in range(steps):
            with telemetry.span("step", note="x" * 4000):
                trainers.step.call(step_s).get()
            if step % 100 == 0:
                job.query("SELECT 1")
    assert table(job, "SELECT count(*) FROM failures") == [(2,)]
    assert table(job, "SELECT sum(count) FROM call_counts") == [(steps + 1,)]
    return job


def test_a_simulated_week_keeps_its_last_day_and_all_its_failures_and_counts():
    job = fail_once_and_go_on(7 * 24, 3600, retention_secs=86400)
    assert table(job, "SELECT count(*) FROM messages") == [(23,)]
    assert table(job, "SELECT fields_json ->> 'message' FROM events") == [("last words",)]
    assert table(job, "SELECT * FROM meshes WHERE given_name = 'brief'") == []
    with job._reading() as db:
        chart = _views.overview(db)["chart"]
    assert len(chart["bars"]) <= 121 and sum(calls for _, calls, _ in chart["bars"]) == 7 * 24 + 1


@pytest.mark.long
def test_the_size_limit_drops_the_oldest_samples_first(capfd):
    job = fail_once_and_go_on(500, 1, max_bytes=1 << 20)
    assert 1 << 19 < job.path.stat().st_size <= 1 << 20
    assert capfd.readouterr().err.count("has reached max_bytes") == 1
    [(first, last)] = table(job, "SELECT min(id), max(id) FROM messages")
    assert first > 100 and last == 502


def test_a_store_that_stalls_and_then_fails_does_not_touch_the_job(
    real_backend, monkeypatch, capfd
):
    job, stalled, go_on = telemetry.start(), threading.Event(), threading.Event()

    def write(store, changes):
        stalled.set()
        go_on.wait()
        raise sqlite3.OperationalError("database or disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(_store.Store, "write", write)
        assert stalled.wait(60)
        trainers = proc_mesh(gpus=2).spawn("trainers", Trainer)
        for _ in range(50):
            trainers.slice(gpus=0).step.call().get()
        trainers.slice(gpus=1).die.call_one().exception()
        go_on.set()
        assert samples(job.metrics())["monarch_calls_total", "step", "trainers", "returned"] == 50
        assert capfd.readouterr().err.count("(database or disk is full). It will try again") == 1
    assert table(job, "SELECT count(*) FROM failures") == [(2,)]
    assert table(job, "SELECT sum(count) FROM call_counts") == [(50,)]
    assert table(job, "SELECT sum(skipped) FROM sampling WHERE name = 'messages'")[0][0] >= 50


SCRIPT = """
import os, sys
from monarch.job import ProcessJob
from telemetry.support import Trainer

state = ProcessJob({"hosts": 1}).enable_telemetry().state()
state.hosts.spawn_procs({"gpus": 1}).spawn(sys.argv[1], Trainer).step.call().get()
if sys.argv[1] == "killed":
    state.query_engine_client.query("SELECT 1")
    os.kill(os.getpid(), 9)
"""


@pytest.mark.long
def test_the_history_survives_the_script_and_the_next_run_adds_to_it(real_backend, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{TESTS}:{TESTS.parent}")
    monkeypatch.setenv("MONARCH_TOKEN", "ab" * 32)
    try:
        assert (
            subprocess.run([sys.executable, "-c", SCRIPT, "killed"]).returncode == -signal.SIGKILL
        )
        assert table(History(), "SELECT mesh FROM call_counts") == [("killed",)]
        subprocess.run([sys.executable, "-c", SCRIPT, "second"], check=True)
    finally:
        job = ProcessJob({"hosts": 1})
        job.state()
        job.kill()
    assert table(
        History(),
        """SELECT given_name, status, runs.ended_us IS NOT NULL FROM actors
        JOIN meshes ON meshes.id = mesh_id JOIN runs ON runs.id = run_id
        WHERE class != 'Proc' ORDER BY run_id""",
    ) == [("killed", "Unknown", 0), ("second", "Stopped", 1)]

"""What the tables say of a job, on each backend."""

import asyncio
import json
import logging
import time

import pytest

from monarch import config, telemetry
from monarch.actor import Actor, SupervisionError, concurrent_endpoint, proc_mesh
from monarch.job import LocalJob, TelemetryConfig
from monarch.sim import Crash, Disconnect, FaultPlan, Simulation
from monarch.telemetry import TracingForwarder, _probe
from telemetry.support import HOSTILE, Relay, Trainer, samples, table

NAMED = "JOIN actors ON actors.id = actor_id"


def test_a_call_is_followed_from_its_sender_to_each_actor(backend):
    job, before_us = telemetry.start(), time.time() * 1e6
    trainers = backend.proc_mesh(gpus=2).spawn("trainers", Trainer)
    trainers.step.call().get()
    trainers.slice(gpus=1).fail.call_one(HOSTILE).exception()
    assert table(
        job,
        """SELECT mesh.class, procs.given_name, mesh.shape_json ->> 'sizes' FROM meshes AS mesh
        JOIN meshes AS procs ON procs.id = mesh.parent_mesh_id
        WHERE mesh.given_name = 'trainers'""",
    ) == [("telemetry.support.Trainer", "procs", "[1,2]")]
    calls = table(
        job,
        """SELECT sender.display_name, receiver.display_name, sent.endpoint,
        (SELECT group_concat(status) FROM message_status_events WHERE message_id = messages.id)
        FROM messages JOIN sent_messages AS sent ON sent.id = sent_message_id
        JOIN actors AS sender ON sender.id = from_actor_id AND sender.id = sender_actor_id
        JOIN actors AS receiver ON receiver.id = to_actor_id AND receiver.mesh_id = actor_mesh_id
        WHERE messages.timestamp_us BETWEEN ? AND ? ORDER BY 3, 2""",
        before_us,
        time.time() * 1e6,
    )
    assert calls == [
        ("root[0]", "trainers[1]", "fail", "queued,active,failed"),
        ("root[0]", "trainers[0]", "step", "queued,active,complete"),
        ("root[0]", "trainers[1]", "step", "queued,active,complete"),
    ]
    [(reason,)] = table(job, "SELECT reason FROM message_status_events WHERE status = 'failed'")
    assert reason == "ValueError: " + HOSTILE.partition("\n")[0]
    trainers.stop().get()
    changes = f"SELECT new_status FROM actor_status_events {NAMED} WHERE display_name = ?"
    assert table(job, changes, "trainers[0]") == [("Created",), ("Running",), ("Stopped",)]
    assert table(job, "SELECT * FROM failures") == []


def test_a_death_has_its_cause_and_its_recovery_and_adds_no_series(isolated_backend):
    job = telemetry.start()
    trainers = proc_mesh(gpus=2).spawn("trainers", Trainer, 0.05)
    series = []
    for _ in range(2):
        with pytest.raises(SupervisionError):
            trainers.slice(gpus=1).die.call_one().get()
        assert samples(job.metrics())["monarch_ranks", "actor", "trainers", "failed"] == 1
        trainers = trainers.replace_failed().get()
        trainers.step.call().get()
        metrics = samples(job.metrics())
        series.append({key for key in metrics if not key[0].startswith("monarch_resends")})
    assert series[0] == series[1]
    failures = f"""SELECT display_name, summary, recovered_us - failures.timestamp_us >= 50000
        FROM failures {NAMED} WHERE display_name LIKE 'trainers%'"""
    assert table(job, failures) == [("trainers[1]", "its process was killed by SIGKILL", 1)] * 2
    for kind, mesh in (("actor", "trainers"), ("proc", "procs")):
        assert metrics["monarch_failures_total", kind, mesh] == 2
        assert metrics["monarch_replacements_total", kind, mesh] == 2
        assert metrics["monarch_ranks", kind, mesh, "running"] == 2


def test_what_a_dead_proc_owned_has_failed_too(isolated_backend):
    job = telemetry.start()
    boss = proc_mesh(gpus=1).spawn("boss", Trainer)
    boss.hire.call_one().get()
    staff = "SELECT status FROM actors WHERE display_name = 'staff[0]'"
    assert table(job, staff) == [("Running",)]
    boss.die.call_one().exception()
    assert table(job, staff) == [("Failed",)]


def test_a_flood_is_sampled_and_says_so_while_counts_stay_exact(isolated_backend):
    job, calls = telemetry.start(), 2 * _probe.ROWS_BURST
    trainer = proc_mesh(gpus=1).spawn("trainers", Trainer)
    for _ in range(calls):
        trainer.step.broadcast()
    trainer.fail.call_one("the last").exception()
    metrics = samples(job.metrics())
    assert metrics["monarch_calls_total", "step", "trainers", "returned"] == calls
    assert metrics["monarch_calls_total", "fail", "trainers", "raised"] == 1
    assert metrics["monarch_call_duration_seconds_bucket", "step", "+Inf", "trainers"] == calls
    assert table(job, "SELECT sum(count), sum(raised) FROM call_counts") == [(calls + 1, 1)]
    for name in ("messages", "sent_messages"):
        [(kept,)] = table(job, f"SELECT count(*) FROM {name}")
        [(skipped,)] = table(job, "SELECT total(skipped) FROM sampling WHERE name = ?", name)
        assert kept + skipped == calls + 1
        assert skipped > 0 or isolated_backend.name != "sim"  # a busy machine may make none
    failed = "SELECT reason FROM message_status_events WHERE status = 'failed'"
    assert table(job, failed) == [("ValueError: the last",)]


def test_spans_join_one_trace_across_calls(isolated_backend):
    job = telemetry.start()
    relays = proc_mesh(gpus=2).spawn("relays", Relay)
    with telemetry.span("outer"):
        relays.slice(gpus=0).forward.call_one(relays.slice(gpus=1)).get()
    relays.slice(gpus=1).forward.call_one(None).get()
    chain = f"""WITH RECURSIVE chain(id, depth) AS (SELECT id, 0 FROM spans WHERE name = 'outer'
        UNION SELECT spans.id, depth + 1 FROM spans JOIN chain ON parent_id = chain.id)
        SELECT name, display_name, fields_json FROM chain JOIN spans USING (id) {NAMED}
        ORDER BY depth"""
    fields = json.dumps({"size": 3, "late": True})
    assert table(job, chain) == [
        ("outer", "root[0]", "{}"),
        ("forward", "relays[0]", "{}"),
        ("inner", "relays[0]", fields),
        ("forward", "relays[1]", "{}"),
        ("inner", "relays[1]", fields),
    ]
    assert table(job, "SELECT count(DISTINCT trace_id), count(*) FROM spans") == [(2, 7)]
    assert samples(job.metrics())["tokens_seen_total", "relays", "train"] == 15


def log_at_three_levels():
    logger, forwarder = logging.getLogger("telemetry.test"), TracingForwarder()
    logger.setLevel(logging.DEBUG)
    logger.debug("unheard")
    logger.addHandler(forwarder)
    logger.debug("forwarded %d", 1)
    logger.error("once", exc_info=KeyError("why"))
    logger.removeHandler(forwarder)


def test_log_records_are_kept_once_each(isolated_backend):
    job = telemetry.start()
    proc_mesh(gpus=1).spawn("trainers", Trainer).run.call_one(log_at_three_levels).get()
    assert table(job, f"SELECT display_name, level, fields_json FROM events {NAMED}") == [
        ("trainers[0]", "DEBUG", '{"message": "forwarded 1"}'),
        ("trainers[0]", "ERROR", '{"message": "once", "traceback": "KeyError: \'why\'\\n"}'),
    ]


def test_forwarded_output_is_kept_as_its_procs(isolated_backend, capfd):
    job, procs = telemetry.start(), proc_mesh(gpus=2)
    procs.logging_option(stream_to_client=True, aggregate_window_sec=None).get()
    procs.spawn("trainers", Trainer).slice(gpus=1).run.call_one(print, "loss 0.5").get()
    procs.stop().get()
    assert table(job, f"SELECT display_name, name, fields_json FROM events {NAMED}") == [
        ("procs[1]", "stdout", '{"message": "loss 0.5"}')
    ]
    assert "loss 0.5" in capfd.readouterr().out


def test_the_setting_turns_it_on_and_clearing_that_does_not_turn_it_off(backend, tmp_path):
    config.configure(telemetry=tmp_path / "run.sqlite")
    backend.proc_mesh(gpus=1)
    config.clear_runtime_config()
    backend.proc_mesh(gpus=1).spawn(HOSTILE, Trainer).step.call().get()
    metrics = samples(telemetry.start().metrics())
    name = HOSTILE.replace("\ud800", "\\ud800")
    assert metrics["monarch_calls_total", "step", name, "returned"] == 1
    history = telemetry.History(tmp_path / "run.sqlite")
    assert table(history, "SELECT mesh, count FROM call_counts") == [(name, 1)]


def test_a_job_gives_its_state_a_client(isolated_backend):
    assert LocalJob().state(None).query_engine_client is None
    state = LocalJob().enable_telemetry(TelemetryConfig(retention_secs=60)).state(None)
    trainers = state.hosts.spawn_procs({"gpus": 1}).spawn("trainers", Trainer)
    assert trainers.run.call_one(lambda it: it.query_engine_client, state).get() is None
    assert state.query_engine_client.query("SELECT endpoint FROM messages") == {
        "rows": [{"endpoint": "run"}]
    }
    assert (state.dashboard_url, state.admin_url) == (None, None)
    assert (state.metrics_url is None) == (isolated_backend.name == "sim")


class Sleeper(Actor):
    @concurrent_endpoint
    async def sleep(self):
        await asyncio.sleep(1)


def test_turning_it_on_late_says_so_and_calls_from_earlier_procs_still_count():
    with Simulation():
        trainers = proc_mesh(gpus=1).spawn("trainers", Trainer)
        with pytest.warns(UserWarning, match="will lack the calls in procs"):
            job = telemetry.start()
        assert "in the controller" in str(trainers.run.call_one(telemetry.start).exception())
        sleeper = proc_mesh(gpus=1).spawn("sleeper", Sleeper)
        trainers.run.call_one(lambda: [sleeper.sleep.broadcast() for _ in range(3)]).get()
        time.sleep(2)
        assert table(job, "SELECT name, count FROM timings") == [("sleep", 3)]


def eventful_run(is_on, **options):
    plan = FaultPlan([Crash({"gpus": 3}, at=2.5)])
    with Simulation(seed=5, faults=plan, **options) as sim:
        job = telemetry.start() if is_on else None
        procs = proc_mesh(gpus=4)
        trainers, relays = procs.spawn("trainers", Trainer), procs.spawn("relays", Relay)
        for _ in range(5):
            with telemetry.span("round"):
                if trainers.step.call(0.5, 1, 1.0).exception():
                    trainers = trainers.replace_failed().get()
                relays.slice(gpus=0).forward.call_one(relays.slice(gpus=1)).get()
            if job:
                job.query("SELECT * FROM actors")
    tables = job and [table(job, f"SELECT * FROM {it}") for it in ("messages", "spans", "failures")]
    return sim.trace.digest(), tables


@pytest.mark.parametrize("isolation", ["none", pytest.param("process", marks=pytest.mark.long)])
def test_a_simulation_is_the_same_with_it_and_its_tables_replay(isolation):
    digest, tables = eventful_run(True, isolation=isolation)
    assert all(tables)
    assert eventful_run(False, isolation=isolation) == (digest, None)
    assert eventful_run(True, isolation=isolation) == (digest, tables)


def test_a_simulation_that_fails_leaves_its_history(tmp_path):
    with pytest.raises(SupervisionError), Simulation():
        telemetry.start(TelemetryConfig(path="run.sqlite"))
        proc_mesh(gpus=1).spawn("trainers", Trainer).die.call_one().get()
    assert [path.name for path in tmp_path.iterdir()] == ["run.sqlite"]
    history = telemetry.History("run.sqlite")
    assert table(history, "SELECT last_seen_in FROM failures") == [("die",), (None,)]
    assert table(history, "SELECT status FROM actors WHERE display_name = 'root[0]'") == [
        ("Stopped",)
    ]


def test_rdma_queues_bytes_and_resends_are_counted():
    from monarch.rdma import RDMABuffer

    with Simulation() as sim:
        job = telemetry.start()
        procs = proc_mesh(gpus=1)
        trainers = procs.spawn("trainers", Trainer)
        buffer = RDMABuffer(bytearray(100_000))
        trainers.run.call_one(lambda: buffer.read_into(bytearray(100_000)).get()).get()
        for _ in range(4):
            trainers.step.broadcast(10)
        sim.inject(Disconnect({}))
        sim.sleep(1)
        metrics = samples(job.metrics())
    assert metrics["monarch_rdma_bytes_total", "procs", "read", "tcp"] == 100_000
    assert metrics["monarch_queued_calls", "trainers"] == 3
    assert 100_000 < metrics["monarch_sent_bytes_total", "root"] < 120_000
    assert metrics["monarch_resends_total", "root"] >= 4

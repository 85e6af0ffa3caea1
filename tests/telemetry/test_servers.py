"""The listeners, their guards, and the commands."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from click.testing import CliRunner

from monarch import telemetry
from monarch.actor import proc_mesh, shutdown_context
from monarch.cli import main
from monarch.job import LocalJob
from monarch.telemetry import TelemetryConfig
from telemetry.support import HOSTILE, Relay, Trainer, eventually, fetch, samples, table
from telemetry.test_store import FIXTURE

SQL = json.dumps({"sql": "SELECT given_name FROM meshes WHERE class != 'Proc'"})


def test_a_jobs_listeners_answer_those_who_may_ask(real_backend, capfd):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = LocalJob().enable_telemetry(include_dashboard=True, dashboard_port=port)
        state = job.state(None)
    url, printed = state.dashboard_url, capfd.readouterr().err
    assert f"port {port} is taken" in printed and f"the dashboard is at {url}" in printed
    assert job.state(None).dashboard_url == url
    trainers = state.hosts.spawn_procs({"gpus": 1}).spawn("trainers", Trainer)
    trainers.step.call().get()
    state.query_engine_client.query("SELECT 1")

    assert "<title>Monarch" in fetch(url)[1]
    assert json.loads(fetch(f"{url}query", SQL)[1]) == {"rows": [{"given_name": "trainers"}]}
    for body in ("[", "[]", '{"sql": 1}', '{"sql": "DELETE FROM actors"}'):
        assert fetch(f"{url}query", body)[0] == 400
    assert fetch(f"{url}actor?mesh=1&rank=x")[0] == fetch(f"{url}actor?mesh=1&rank=0")[0] == 400
    hosts = json.loads(fetch(state.admin_url)[1])["hosts"]
    assert [it["name"] for proc in hosts[0]["procs"] for it in proc["actors"]] == ["trainers"]
    metrics = samples(fetch(state.metrics_url)[1])
    assert metrics["monarch_calls_total", "step", "trainers", "returned"] == 1

    parts = urlsplit(url)
    assert parts.hostname == urlsplit(state.metrics_url).hostname == "127.0.0.1"
    assert len(parts.path) > 30
    for wrong in ("/", f"/{'x' * (len(parts.path) - 2)}/", parts.path[:-2] + "/"):
        for route, body in (("", None), ("overview", None), ("tree", None), ("query", SQL)):
            assert fetch(f"http://{parts.netloc}{wrong}{route}", body)[0] == 403
    for host in ("example.test", f"localhost.example.test:{parts.port}", "", "[::"):
        assert fetch(url, Host=host)[0] == fetch(f"{url}query", SQL, Host=host)[0] == 403
        assert fetch(state.metrics_url, Host=host)[0] == 403
    assert fetch(url, Host="localhost:9999")[0] == 200  # as through a tunnel


def test_enable_admin_gives_only_the_tree(real_backend):
    state = LocalJob().enable_admin().state(None)
    assert (state.query_engine_client, state.dashboard_url, state.metrics_url) == (None,) * 3
    assert json.loads(fetch(state.admin_url)[1])["hosts"][0]["state"] == "up"
    assert fetch(state.admin_url.replace("tree", "query"), SQL)[0] == 404
    assert not Path(".monarch").exists()


@pytest.mark.long
def test_the_dashboard_command_reaches_a_running_scripts_stacks(real_backend):
    job = telemetry.start()
    trainers = proc_mesh(gpus=2).spawn("trainers", Trainer)
    command = [sys.executable, "-m", "monarch", "dashboard", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()
            trainers.step.broadcast(0, 1, 1.5)
            eventually(lambda: table(job, "SELECT * FROM events"))
            mesh = json.loads(fetch(f"{url}overview")[1])["meshes"][0]["id"]

            def stack():
                trainers.step.broadcast(0, 1, 0.2)
                return "read_from_a_slow_disk" in fetch(f"{url}stacks?mesh={mesh}&rank=1")[1]

            eventually(stack)
            shutdown_context().get()
            assert fetch(f"{url}stacks?mesh={mesh}&rank=1")[0] == 503
            actor = json.loads(fetch(f"{url}actor?mesh={mesh}&rank=1")[1])
        finally:
            server.kill()
    assert actor["status"] == "Stopped" and actor["memory_bytes"] > 1e6
    assert "the disk is slow" in actor["logs"][0]["fields_json"]


def run(*arguments):
    return CliRunner().invoke(main, [*arguments, "--history", str(FIXTURE)])


def test_the_query_command_prints_three_ways():
    sql = "SELECT kind, count(*) AS n, char(27) AS odd FROM failures"
    assert run("query", sql).output.split()[-3:] == ["died", "2", "\\x1b"]
    assert run("query", sql, "--format", "csv").output == "kind,n,odd\ndied,2,\\x1b\n"
    assert json.loads(run("query", sql, "--format", "json").output)["rows"][0]["n"] == 2
    refused = run("query", "DROP TABLE actors")
    assert refused.exit_code == 1 and "read-only" in refused.output
    assert "there is no history at" in CliRunner().invoke(main, ["query", "SELECT 1"]).output


def test_the_profile_command_writes_calls_spans_and_failures():
    assert run("profile", "out.json").exit_code == run("profile", "out.html").exit_code == 0
    entries = json.loads(Path("out.json").read_text())["traceEvents"]
    steps = [it for it in entries if it["name"] == "step" and it["ph"] == "X"]
    assert [(round(it["dur"] / 1e6), it["args"]["caller"]) for it in steps] == [(1, "root")] * 4
    assert {"round", "its process was killed by SIGKILL"} <= {it["name"] for it in entries}
    run("profile", "late.json", "--last", "1.5")
    assert Path("late.json").read_text().count('"cat":"call","name":"step"') == 2
    assert "must end in .html" in run("profile", "out.txt").output


OWN_EXPORTER = """
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from monarch import telemetry
from monarch.actor import Actor, endpoint, get_meter, this_host, traced

tokens = get_meter().create_counter("tokens")

def set_up():
    provider = TracerProvider()
    provider.spans, provider.reader = InMemorySpanExporter(), InMemoryMetricReader()
    provider.add_span_processor(SimpleSpanProcessor(provider.spans))
    trace.set_tracer_provider(provider)
    metrics.set_meter_provider(MeterProvider([provider.reader]))

class Trainer(Actor):
    @endpoint
    @traced(name="train")
    def step(self):
        tokens.add(7)

    @endpoint
    def exported(self):
        provider = trace.get_tracer_provider()
        [span] = provider.spans.get_finished_spans()
        [metric] = provider.reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
        [point] = metric.data.data_points
        return span.name, span.context.span_id, span.parent.span_id, point.value

set_up()
job = telemetry.start()
trainer = this_host().spawn_procs({"gpus": 1}, bootstrap=set_up).spawn("trainers", Trainer)
with trace.get_tracer("mine").start_as_current_span("outer") as outer:
    trainer.step.call_one().get()
name, id, parent, seen = trainer.exported.call_one().get()
assert (name, parent, seen) == ("train", outer.get_span_context().span_id, 7)
assert job.query("SELECT id FROM spans")["rows"] == [{"id": f"{id:016x}"}]
"""

WITHOUT_THE_EXTRA = """
import sys, urllib.request
sys.modules.update(opentelemetry=None, prometheus_client=None)
from monarch.actor import Actor, endpoint, proc_mesh

class Trainer(Actor):
    @endpoint
    def loaded(self):
        return [name for name in sys.modules if "telemetry" in name and sys.modules[name]]

procs = proc_mesh(gpus=1)
assert procs.spawn("off", Trainer).loaded.call_one().get() == Trainer.loaded._method(None) == []
procs.stop().get()

from monarch import telemetry
job = telemetry.start()
proc_mesh(gpus=1).spawn("on", Trainer).loaded.call_one().get()
assert job.query("SELECT mesh FROM call_counts")["rows"] == [{"mesh": "on"}]
for use in (job.metrics, telemetry.get_meter, lambda: telemetry.span("x")):
    try:
        use()
    except ModuleNotFoundError as error:
        assert "pip install '.[telemetry]'" in str(error), error
    else:
        sys.exit("it did not raise")
"""


@pytest.mark.long
@pytest.mark.parametrize("code", [OWN_EXPORTER, WITHOUT_THE_EXTRA], ids=["sdk", "no extra"])
def test_a_script_with_its_own_exporter_or_without_the_extra(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("wrong", ["a name", Trainer.step, lambda: (yield)])
def test_traced_refuses_what_it_could_not_time(wrong):
    with pytest.raises(TypeError, match=r"takes a function|is a generator"):
        telemetry.traced(wrong)


@pytest.mark.long
def test_prometheus_scrapes_a_job_and_promtool_finds_no_fault(real_backend, tmp_path):
    job = telemetry.start(TelemetryConfig(snapshot_interval_secs=1))
    procs = proc_mesh(gpus=2)
    trainers = procs.spawn("trainers", Trainer)
    procs.spawn(HOSTILE, Relay).forward.call(None).get()
    telemetry.get_meter().create_histogram("batch-size").record(3, {"2 odd": HOSTILE})
    job.query("SELECT 1")  # a kill takes what its proc has not yet reported
    trainers.slice(gpus=1).die.call_one().exception()
    trainers = trainers.replace_failed().get()
    for _ in range(10):
        trainers.step.call(0.03).get()
    job.query("SELECT 1")
    text = fetch(job.metrics_url)[1]
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (check.returncode, check.stderr) == (0, b"")

    target = {
        "job_name": "monarch",
        "static_configs": [{"targets": [urlsplit(job.metrics_url)[1]]}],
    }
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [target]}
    Path("prometheus.yml").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = ["--config.file=prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]

    def value(expression):
        command = ["promtool", "query", "instant", "-o", "json", f"http://{address}", expression]
        found = json.loads(subprocess.run(command, capture_output=True).stdout or "[]")
        return float(found[0]["value"][1]) if found else time.sleep(0.5)

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}", *options]) as server:
        try:
            assert eventually(lambda: value('sum(monarch_calls_total{mesh="trainers"})')) == 20
            assert value('monarch_failures_total{mesh="trainers"}') == 1
            assert value('monarch_replacements_total{mesh="trainers"}') == 1
            buckets = 'monarch_call_duration_seconds_bucket{endpoint="step"}'
            assert value(f"histogram_quantile(0.5, {buckets})") > 0.025
            assert value('monarch_proc_memory_bytes{mesh="procs"}') > 1e7
            assert value('monarch_proc_cpu_seconds_total{mesh="procs"}') > 0
            assert (value("sum(tokens_seen_total)"), value("batch_size_sum")) == (10, 3)
        finally:
            server.kill()

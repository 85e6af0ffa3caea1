"""The `trace_file` setting."""

import json

import pytest
from lifecycle.actors import Worker
from lifecycle.support import lost, values

from monarch import config
from monarch.actor import proc_mesh, shutdown_context
from monarch.runtime.proc import context


def test_a_job_records_calls_across_hosts_and_a_death(isolated_backend, tmp_path):
    def die():
        import os

        os._exit(7)

    config.configure(trace_file=tmp_path / "trace.json")
    workers = proc_mesh(hosts=2, gpus=1).spawn("workers", Worker)
    values(workers.bump)
    assert workers.slice(hosts=0).boom.call_one().exception()
    lost(workers.slice(hosts=1).run.call_one(die))
    shutdown_context().get()

    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    swimlanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    calls = [
        (swimlanes[e["tid"]][-3:], e["name"], e["args"]["outcome"], e["args"]["caller"])
        for e in events
        if e.get("cat") == "call"
    ]
    assert sorted(calls) == [
        ("[0]", "boom", "raised", "root"),
        ("[0]", "bump", "returned", "root"),
        ("[1]", "bump", "returned", "root"),
        ("[1]", "run", "cut short", "root"),
    ]
    assert [e["name"] for e in events if e.get("cat") == "exit"] == ["exit code 7"]


def test_without_the_setting_nothing_observes(real_backend):
    def observer():
        return context.running().proc.backend.observer

    assert values(proc_mesh(gpus=1).spawn("workers", Worker).run, observer) == [None]
    assert observer() is None


def test_a_bad_name_is_refused_at_once():
    with pytest.raises(ValueError, match=r"setting trace_file: .* must end in \.html"):
        config.configure(trace_file="trace.txt")

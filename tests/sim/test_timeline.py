import itertools
import json
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.runtime.observe import timeline as _timeline
from monarch.runtime.observe.event import Event
from monarch.runtime.observe.timeline import model, page, perfetto
from monarch.runtime.settings import check_trace_path
from monarch.sim import Crash, InCall, Simulation

HANG = "Hang(on={'gpus': 0}, at=1.0, duration=5.0)"


def events(*rows):
    return [Event(*row, *[""] * (5 - len(row))) for row in rows]


def build(*rows, dropped=0):
    return model.build(events(*rows), dropped)


def calls_of(timeline, name):
    [swimlane] = [swimlane for swimlane in timeline.swimlanes if swimlane.name == name]
    return [(c.endpoint, c.start_ns / 1e9, c.end_ns / 1e9, c.outcome) for c in swimlane.calls]


def faults_of(timeline):
    return [
        (mark.time_ns / 1e9, hit.end_ns / 1e9, [swimlane.name for swimlane in hit.swimlanes])
        for mark in timeline.marks
        for hit in mark.hits
        if mark.kind == "fault"
    ]


def entries(timeline, phase):
    return [e for e in json.loads(perfetto.render(timeline))["traceEvents"] if e["ph"] == phase]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.data = [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.data is None and self.tags and self.tags[-1][1].get("id") == "data":
            self.data = json.loads(data)


CAST = (
    (0, "spawn", "a[1]", "p1"),
    (0, "spawn", "a[0]", "p0"),
    (1, "send", "root", "a.step", "1"),
    (2, "deliver", "a[0]", "step", "1"),
    (2, "deliver", "a[1]", "step", "1"),
    (2, "call", "a[0]", "step", "1"),
    (3, "call", "a[1]", "step", "1"),
    (4, "return", "a[0]", "step", "1"),
    (5, "raise", "a[1]", "step", "1"),
    (6, "reply", "root", "a.step", "1"),
)


@pytest.mark.parametrize("name", ["trace.txt", "trace", "trace.json.gz"])
def test_other_suffixes_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"\.html .* \.json"):
        check_trace_path(name)
    with pytest.raises(ValueError, match=name):
        _timeline.save([], 0, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["empty.json", "empty.HTML"])
def test_an_empty_trace_saves(tmp_path, name):
    _timeline.save([], 0, tmp_path / name)
    assert "root" in (tmp_path / name).read_text(encoding="utf-8")


def test_a_cast_is_a_call_and_two_messages_for_each_rank():
    timeline = build(*CAST)
    assert [swimlane.name for swimlane in timeline.swimlanes] == ["root", "a[0]", "a[1]"]
    assert calls_of(timeline, "a[0]") == [("step", 2, 4, "returned")]
    assert calls_of(timeline, "a[1]") == [("step", 3, 5, "raised")]
    assert [(m.source.name, m.target.name) for m in timeline.messages] == [
        ("root", "a[0]"),
        ("root", "a[1]"),
        ("a[0]", "root"),
        ("a[1]", "root"),
    ]


def test_an_exit_cuts_short_the_calls_of_its_proc_only():
    timeline = build(*CAST[:7], (4, "exit", "p1", "-9"), *CAST[8:])
    assert calls_of(timeline, "a[0]") == [("step", 2, 6, "unfinished")]
    assert calls_of(timeline, "a[1]") == [("step", 3, 4, "cut short")]


def test_a_fault_marks_its_procs_actors_even_before_they_exist():
    timeline = build(
        (0, "spawn", "gone[0]", "p0"),
        (0, "end", "gone[0]", "stopped"),
        (1, "fault", "p0", HANG),
        (1, "fault", "bare", HANG),
        (7, "spawn", "a[0]", "p0"),
    )
    assert len(timeline.marks) == 1
    assert faults_of(timeline) == [(1, 6, ["a[0]"]), (1, 6, ["proc bare"])]


def test_each_heal_ends_the_right_fault():
    timeline = build(
        (0, "spawn", "a[0]", "p"),
        (0, "fault", "p", "Partition(on={})"),
        (1, "fault", "p", HANG),
        (2, "fault", "p", "Slow(on={}, factor=2)"),
        (6, "heal", "p"),
        (8, "heal", "p"),
        (9, "failure", "root", "Deadlock"),
    )
    assert [span[:2] for span in faults_of(timeline)] == [(0, 8), (1, 6), (2, 9)]


def test_a_dropped_start_is_noted_and_clips_calls():
    timeline = build(CAST[0], *CAST[7:], dropped=6)
    assert calls_of(timeline, "a[1]") == [("step", 4, 5, "raised")]
    assert Page(page.render(timeline)).data["dropped"] == 6
    assert json.loads(perfetto.render(timeline))["otherData"] == {"dropped_events": 6}


def test_every_flow_starts_and_ends_on_a_slice():
    timeline = build(*CAST, (7, "send", "root", "a.go", "2"), (8, "deliver", "a[0]", "go", "2"))
    starts, ends, slices = (entries(timeline, phase) for phase in "sfX")
    assert sorted(e["id"] for e in starts) == sorted(e["id"] for e in ends) == [1, 2, 3, 4, 5]
    for flow in starts + ends:
        on_track = [s for s in slices if s["tid"] == flow["tid"]]
        assert any(s["ts"] <= flow["ts"] <= s["ts"] + s["dur"] for s in on_track)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(1, 20))))
def test_interleaved_calls_never_overlap_on_a_track(spans):
    rows = [
        (time, kind, "a[0]", "fetch", str(n))
        for n, (start, length) in enumerate(spans)
        for time, kind in [(start, "call"), (start + length, "return")]
    ]
    slices = sorted((e["tid"], e["ts"], e["dur"]) for e in entries(build(*sorted(rows)), "X"))
    assert sorted((start / 1e6, length / 1e6) for _, start, length in slices) == sorted(spans)
    for (track, start, length), (next_track, next_start, _) in itertools.pairwise(slices):
        assert track != next_track or start + length <= next_start


def test_users_text_stays_text(tmp_path):
    text = '</script><!--<script><img src=x> & "{{data}}" \u2028 \ud800 é'
    rows = [(0, "spawn", text, text), (1, "call", text, text, "1"), (2, "failure", "root", text)]
    _timeline.save(events(*rows), 0, tmp_path / "t.html")
    saved = Page((tmp_path / "t.html").read_text(encoding="utf-8"))
    assert saved.tags == Page(page.render(build())).tags
    assert saved.data["swimlanes"][1]["name"] == saved.data["marks"][0]["text"] == text


def test_the_page_fetches_nothing_and_writes_no_markup():
    assert not re.search(r"https?:|src=|href=|url\(|@import|innerHTML", page.render(build()))


class Trainer(Actor):
    @endpoint
    def step(self):
        pass


def test_a_real_run_with_a_crash(tmp_path):
    with Simulation(faults=[Crash({"gpus": 1}, InCall("step", 2))]) as sim:
        trainers = proc_mesh(gpus=2).spawn("trainer", Trainer)
        trainers.step.call().get()
        with pytest.raises(SupervisionError):
            trainers.step.call().get()
    sim.trace.save(tmp_path / "run.html")
    sim.trace.save(tmp_path / "run.json")

    data = Page((tmp_path / "run.html").read_text(encoding="utf-8")).data
    [fault] = [mark for mark in data["marks"] if mark["kind"] == "fault"]
    [victim] = [data["swimlanes"][swimlane] for swimlane, _ in fault["hits"]]
    assert re.fullmatch(r"trainer.*\[1\]", victim["name"])
    assert [data["texts"][call[3]] for call in victim["calls"]] == ["returned", "cut short"]

    trace = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in trace if e["name"] == "thread_name"}
    assert [tracks[e["tid"]] for e in trace if e.get("cat") == "fault"] == [victim["name"]]

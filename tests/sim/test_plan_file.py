import json
import os
import queue
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch.faults import kinds
from monarch.faults.kinds import (
    KINDS,
    AtMessage,
    Crash,
    Disconnect,
    Hang,
    HostLoss,
    InCall,
    Partition,
    Raise,
    RandomFailures,
    Slow,
)
from monarch.faults.plan import FaultPlan
from monarch.sim import BadGradient, DiskError, Preempt

# Users have stored files like this one. Never edit it: a new version gets a new fixture.
V1_FILE = Path(__file__).parents[1] / "fixtures" / "fault_plan_v1.json"
V1_PLAN = FaultPlan(
    [
        Crash({}),
        Crash({"gpus": 1}, InCall("step", 1, 0)),
        Crash({"hosts": 0, "gpus": 3}, InCall("save", 2, after=1), mesh="entraîneurs"),
        HostLoss({"hosts": 1}, 120.0, duration=90.0, mesh=0),
        Hang({"gpus": 0}, AtMessage(40), duration=30.0),
        Hang({"gpus": 2}),
        Partition({"hosts": 1}, 12.5, duration=45.0, one_way=True),
        Partition({"hosts": 0}, 3600.0, duration=None, one_way=False),
        Disconnect({"gpus": 2}, 0.5),
        Slow({"gpus": 3}, 0.0, factor=2.5, duration=60.0),
        Raise({"gpus": 0}, 1.0),
        Raise({"gpus": 0}, 2.0, ValueError("bad batch")),
        Raise({"gpus": 0}, 3.0, OSError(28, "No space left on device")),
        Raise({"gpus": 0}, 4.0, queue.Full()),
        RandomFailures(600.0, kinds=(Crash,)),
        RandomFailures(86400.0, kinds=(HostLoss, Hang)),
    ],
    seed=7,
    schedule=[(3, 0.25), (17, 2.0)],
)

seconds = st.floats(0, 1e9)
counts = st.integers(1, 10**6)
errors = st.one_of(
    st.builds(ValueError, st.text()),
    st.builds(KeyError, st.integers() | st.lists(st.none() | st.booleans())),
    st.builds(RuntimeError, st.text(), st.dictionaries(st.text(), seconds, max_size=2)),
    st.builds(OSError, st.integers(1, 40), st.text()),
    st.builds(queue.Full),
)
triggers = st.one_of(
    st.none(),
    seconds,
    st.builds(InCall, st.sampled_from(["step", "größe"]), counts, st.integers(0, 9)),
    st.builds(AtMessage, counts),
)
common = {
    "on": st.dictionaries(st.text(), st.integers(0, 99), max_size=3),
    "at": triggers,
    "mesh": st.none() | st.text() | st.integers(0, 9),
}
lasting = {**common, "duration": st.none() | seconds}
faults = st.one_of(
    st.builds(Crash, **common),
    st.builds(HostLoss, **lasting),
    st.builds(Hang, **lasting),
    st.builds(Partition, **lasting, one_way=st.booleans()),
    st.builds(Disconnect, **common),
    st.builds(Slow, **lasting, factor=counts | st.floats(1, 1e6)),
    st.builds(Raise, **common, error=st.none() | errors),
    st.builds(Preempt, **common, grace=seconds),
    st.builds(DiskError, **common, error=st.none() | errors),
    st.builds(BadGradient, **common),
    st.builds(RandomFailures, st.floats(1e-6, 1e9), st.lists(st.sampled_from(KINDS), min_size=1)),
)
plans = st.builds(
    FaultPlan,
    st.lists(faults, max_size=6),
    st.none() | st.integers(),
    st.lists(st.tuples(counts, seconds), max_size=3),
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "plan.json"


def test_version_1_still_opens():
    assert FaultPlan.load(V1_FILE) == V1_PLAN


def test_the_fixtures_have_every_kind():
    later = FaultPlan.load(V1_FILE.with_name("fault_plan_v2_kinds.json"))
    assert {type(fault) for fault in (*V1_PLAN, *later)} == {*KINDS, RandomFailures}


@given(plans)
def test_round_trip(tmp_path_factory, plan):
    path = tmp_path_factory.getbasetemp() / "round_trip.json"
    plan.save(path)
    assert FaultPlan.load(path) == plan


@given(plans)
def test_repr_can_be_pasted(plan):
    assert eval(repr(plan), {**vars(kinds), "FaultPlan": FaultPlan, "Full": queue.Full}) == plan


def test_an_os_error_keeps_its_file_name(path):
    FaultPlan([Raise({}, error=OSError(2, "No such file", "step-3.pt"))]).save(path)
    assert FaultPlan.load(path)[0].error.filename == "step-3.pt"


def test_writes_a_fault_a_line_without_defaults(path):
    FaultPlan([Crash({"gpus": 1}, InCall("step", 3)), Hang({}, 2, mesh="é")], 7).save(path)
    assert path.read_text(encoding="utf-8").splitlines() == [
        "{",
        '  "version": 1,',
        '  "seed": 7,',
        '  "faults": [',
        '    {"kind": "Crash", "on": {"gpus": 1}, '
        '"at": {"kind": "InCall", "endpoint": "step", "n": 3}},',
        '    {"kind": "Hang", "on": {}, "at": 2.0, "mesh": "é"}',
        "  ]",
        "}",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_reads_what_windows_editors_write(path, encoding, bom):
    text = bom + V1_FILE.read_text(encoding="utf-8").replace("\n", "\r\n")
    path.write_bytes(text.encode(encoding))
    assert FaultPlan.load(path) == V1_PLAN


def load_error(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError) as caught:
        FaultPlan.load(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value).removeprefix(f"{path}: ")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (" \n", "the file is empty"),
        (b'{\n"\xe9": 1}', "line 2: not UTF-8"),
        ('{\r\n"version": 1\r\n"faults": []}', "line 3, column 1: Expecting ','"),
        ('{"version": 1,\n"faults": [],\n}', "line 2, column 13: "),
        ("{\n// why\n}", "line 2, column 1: JSON allows no comments"),
        ("{'version': 1}", "line 1, column 2: JSON needs straight double quotes"),
        pytest.param("[" * 200_000, "not a fault plan", id="deep"),
        ("[]", 'expected an object such as {"version": 1'),
        ('{"faults": []}', 'missing field "version"; add "version": 1'),
        ('{"version": 3, "new": 1}', '"version" is 3, but this release reads up to 2'),
        ('{"version": "1"}', '"version" must be a whole number from 1 up, not "1"'),
        ('{"version": true}', '"version" must be a whole number from 1 up, not true'),
        ('{"version": 1}', 'missing field "faults"'),
        ('{"version": 1, "fault": []}', 'unknown field "fault"; did you mean "faults"?'),
        ('{"version": 1, "faults": [], "faults": []}', 'duplicate field "faults"'),
        ('{"version": 1, "faults": {}}', '"faults" must be a list, not {}'),
        ('{"version": 1, "faults": [], "seed": 1.5}', "seed must be a whole number"),
        ('{"version": 1, "faults": [], "schedule": 3}', '"schedule" must be a list'),
        ('{"version": 1, "faults": [], "schedule": [[1, 1], [0, 1]]}', "schedule[1] must be"),
    ],
)
def test_a_wrong_file_is_explained(path, content, expected):
    assert load_error(path, content).startswith(expected)


def crash(**fields):
    return {"kind": "Crash", "on": {}, **fields}


def raises(**error):
    return crash(kind="Raise", error=error)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        (3, "expected an object such as"),
        ({"on": {}}, 'missing field "kind"'),
        ({"knd": "Crash"}, 'missing field "kind"; is "knd" a typo?'),
        (crash(kind="host_loss"), '"kind" cannot be "host_loss"; did you mean "HostLoss"?'),
        (crash(kind=5), '"kind" cannot be 5; expected one of Crash, HostLoss'),
        ({"kind": "Crash"}, 'missing field "on"'),
        (crash(kind="Slow"), 'missing field "factor"'),
        (crash(kind="Hang", durration=1), 'unknown field "durration"; did you mean "duration"?'),
        (crash(duration=1), 'unknown field "duration"; expected one of kind, on, at, mesh'),
        ('{"kind": "Crash", "on": {}, "at": 1, "at": 2}', 'duplicate field "at"'),
        ('{"kind": "Crash", "on": {"gpus": 1, "gpus": 2}}', 'on: duplicate field "gpus"'),
        (crash(on={"gpus": "1"}), '"on" must be coordinates'),
        (crash(at="soon"), '"at" must be seconds'),
        (crash(at=-1), '"at" must be seconds'),
        (crash(at=float("nan")), '"at" must be seconds'),
        (crash(at=10**400), '"at" must be seconds'),
        (crash(at={"kind": "OnCall"}), 'at: "kind" cannot be "OnCall"; did you mean "InCall"?'),
        (crash(at={"kind": "InCall"}), 'at: missing field "endpoint"'),
        (crash(at={"kind": "AtMessage", "n": 0}), 'at: "n" must be a whole number from 1 up'),
        (crash(mesh=[]), '"mesh" must be'),
        (crash(kind="Partition", one_way="yes"), '"one_way" must be true or false'),
        ({"kind": "RandomFailures", "mtbf": 0}, '"mtbf" must be above 0'),
        ({"kind": "RandomFailures", "mtbf": 1, "kinds": "Hang"}, '"kinds" must be a list'),
        ({"kind": "RandomFailures", "mtbf": 1, "kinds": []}, '"kinds" must be'),
        ({"kind": "RandomFailures", "mtbf": 1, "kinds": ["Hung"]}, '"kinds" cannot be "Hung"'),
        (crash(kind="Raise", error="ValueError"), 'error: expected an object such as {"type"'),
        (raises(), 'error: missing field "type"'),
        (raises(type=1), 'error: "type" must be the name of an exception'),
        (raises(type="KeyEror"), 'error: "type" is "KeyEror", which is not built in; did you'),
        (raises(type="queue.Gone"), 'error: "type" is "queue.Gone", which cannot be found'),
        (raises(type="os.getcwd"), 'error: "type" is "os.getcwd", which is not a subclass'),
        (raises(type="SystemExit"), 'error: "type" is "SystemExit", which is not a subclass'),
        (raises(type="__main__.Oops"), 'error: "type" is __main__.Oops, which another process'),
        (raises(type="KeyError", message=1), 'error: "message" must be text'),
        (raises(type="KeyError", message="", args=[]), 'error: give "message" or "args"'),
        (raises(type="UnicodeEncodeError"), "error: UnicodeEncodeError cannot be made from"),
    ],
)
def test_a_wrong_entry_is_named_with_its_field(path, entry, expected):
    text = entry if isinstance(entry, str) else json.dumps(entry)
    content = f'{{"version": 1, "faults": [{json.dumps(crash())}, {text}]}}'
    assert load_error(path, content).startswith(f"faults[1]: {expected}")


class RewordsItself(Exception):
    def __init__(self, step):
        super().__init__(f"failed at step {step}")


def local_error():
    class Local(Exception):
        pass

    return Local()


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (local_error(), "another process cannot import"),
        (ValueError(b"bytes"), "JSON cannot hold"),
        (RewordsItself(3), "would load as"),
    ],
)
def test_refuses_to_save_what_would_not_load(path, error, expected):
    with pytest.raises(ValueError, match=rf"cannot save .*plan.json: faults\[0\]: .*{expected}"):
        FaultPlan([Raise({}, error=error)]).save(path)
    assert not path.exists()


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    V1_PLAN.save(path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"plan\.json"):
        FaultPlan().save(path)
    assert FaultPlan.load(path) == V1_PLAN
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_links_and_permissions(path):
    path.touch(0o640)
    link = path.with_name("link.json")
    link.symlink_to(path)
    V1_PLAN.save(link)
    assert FaultPlan.load(path) == V1_PLAN
    assert path.stat().st_mode & 0o777 == 0o640

"""Cases that must be code of `__main__`. test_script_module.py runs this file on each backend."""

import copy
import dataclasses
import enum
import functools
import inspect
import logging.handlers
import operator
import os
import pathlib
import pickle
import sys
import threading
import traceback
import typing

from monarch.actor import Actor, ActorError, endpoint, local_proc_mesh, proc_mesh, this_host
from monarch.sim import Simulation


class Runner(Actor):
    @endpoint
    def run(self, function, *args):
        return function(*args)


def spawn(procs=None):
    """Gives a function that runs another on a new actor."""
    actor = (PROCS if procs is None else procs).spawn("runner", Runner)
    return lambda function, *args: actor.run.call_one(function, *args).get()


REGISTRY = {}
STEPS = 0


def fill_registry():
    REGISTRY["tokenizer"] = "ready"


def step():
    global STEPS
    STEPS += 1
    return STEPS


def case_bootstrap_fills_a_global():
    procs = HOST.spawn_procs(bootstrap=fill_registry)
    assert spawn(procs)(lambda: REGISTRY) == {"tokenizer": "ready"}
    assert REGISTRY == {}


def case_a_global_is_replaced_only_when_it_changes():
    global STEPS
    run = spawn()
    assert [run(step), run(lambda: step()), spawn()(step)] == [1, 2, 3]
    STEPS = 10
    assert [run(step), run(step)] == [11, 12]
    assert STEPS == 10


SETTINGS = {"lr": 1}


def case_a_change_in_place_counts_and_disturbs_no_other_name():
    run = spawn()
    before = run(step)
    for lr in (2, 3):
        SETTINGS["lr"] = lr
        assert run(lambda: (SETTINGS["lr"], step())) == (lr, before + lr - 1)


def helper():
    return "old"


class Caller(Actor):
    count = 0

    @endpoint
    def ask(self):
        Caller.count += 1
        return helper(), Caller.count


def case_a_redefined_function_reaches_a_running_actor():
    caller = PROCS.spawn("caller", Caller)
    assert caller.ask.call_one().get() == ("old", 1)
    exec("def helper(): return 'new'", globals())
    PROCS.spawn("second", Caller).get()
    assert caller.ask.call_one().get() == ("new", 2)


MISSING = object()
LAYERS = {"first": [0.0]}


def is_missing(value=MISSING):
    return value is MISSING


def case_globals_that_arrive_apart_stay_tied():
    global OPTIMIZER
    run = spawn()
    run(lambda: MISSING and LAYERS["first"].append(1.0))
    OPTIMIZER = {"parameters": [LAYERS["first"]]}
    assert run(lambda: is_missing())
    assert run(lambda: OPTIMIZER["parameters"][0] is LAYERS["first"] and LAYERS["first"]) == [0, 1]


RANK = None
CONNECTION = None


@dataclasses.dataclass
class Batch:
    size: int

    def where(self):
        return RANK, CONNECTION is not None


def set_up(rank):
    global RANK, CONNECTION
    RANK, CONNECTION = rank, threading.Lock()
    return Batch(rank)


def case_peers_and_replies_leave_each_others_globals_alone():
    actors = make_procs(gpus=2).spawn("peers", Runner).slice(hosts=0)
    first, second = actors.slice(gpus=0).run, actors.slice(gpus=1).run
    assert [it.call_one(set_up, n).get() for n, it in enumerate((first, second))] == [
        Batch(0),
        Batch(1),
    ]
    for _ in range(2):
        assert first.call_one(lambda: second.call_one(Batch.where, Batch(9)).get()).get() == (
            1,
            True,
        )
        first.call_one(set_up, 5).get()
    assert Batch(0).where() == (None, False)


def drive_a_child():
    run = spawn(this_host().spawn_procs())
    return [(step(), run(lambda: STEPS)) for _ in range(2)]


def case_an_actors_changes_reach_the_procs_that_it_launched():
    assert all(ours == theirs for ours, theirs in spawn()(drive_a_child))


@dataclasses.dataclass
class NeverSent:
    lr: float

    @dataclasses.dataclass
    class Inner:
        depth: int


def case_stock_pickle_finds_the_scripts_code():
    run, saved = spawn(), [Batch(3), step, NeverSent.Inner(2)]
    assert run(pickle.loads, pickle.dumps(NeverSent(0.5))) == NeverSent(0.5)
    assert pickle.loads(run(pickle.dumps, saved)) == saved
    assert run(lambda: hasattr(sys.modules["__main__"], "nonesuch")) is False


UserId = typing.NewType("UserId", int)


@functools.lru_cache(maxsize=50)
def fibonacci(n: UserId):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@functools.singledispatch
def describe(value):
    return "thing"


describe.register(int, lambda value: "number")


class Wrapped:
    @functools.cached_property
    def table(self):
        return []

    @functools.cache  # noqa: B019
    def rows(self):
        return []

    @functools.singledispatchmethod
    def kind(self, value):
        return "thing"

    @kind.register
    def _(self, value: int):
        return "number"

    def check(self):
        return self.table is self.table, self.rows() is self.rows(), self.kind(1), self.kind("")


def case_the_standard_wrappers_travel():
    run = spawn()
    assert run(fibonacci, 20) == 6765
    assert run(lambda: fibonacci.cache_info()[2:]) == (50, 21)
    assert run(lambda: (describe(1), describe(""), describe.__name__)) == (
        "number",
        "thing",
        "describe",
    )
    assert run(Wrapped.check, Wrapped()) == (True, True, "number", "thing")
    assert pickle.loads(run(pickle.dumps, [fibonacci, describe])) == [fibonacci, describe]


def fail():
    raise ValueError("on purpose")


def case_source_lines_arrive_without_the_file():
    run, expected = spawn(), (inspect.getsource(fail), inspect.getsource(Batch))
    if sys.argv[1] == "real":  # no other proc can be on a machine that lacks the file
        os.unlink(__file__)
    assert run(lambda: (inspect.getsource(fail), inspect.getsource(Batch))) == expected
    try:
        run(fail)
    except ActorError as error:
        assert 'raise ValueError("on purpose")' in error.remote_traceback
    else:
        raise AssertionError("no error")


LOCK = threading.Lock()


def case_a_global_that_cannot_travel_is_named():
    try:
        spawn()(lambda: LOCK)
    except TypeError as error:
        assert "global 'LOCK'" in "".join(error.__notes__)
    else:
        raise AssertionError("no error")


class ByName:
    def __reduce__(self):
        return "BY_NAME"


BY_NAME = ByName()


def case_what_only_the_script_has_is_missing_on_every_backend():
    error = PROCS.spawn("runner", Runner).run.call_one(id, BY_NAME).exception()
    assert "BY_NAME" in str(error)


RATE = 0.1


class Rated(Actor):
    @endpoint
    def rate(self):
        return RATE

    @endpoint
    def quit(self):
        sys.exit()


def case_an_old_message_rewinds_nothing():
    global RATE
    procs = make_procs(gpus=1)
    old = procs.spawn("old", Rated).get()
    RATE = 0.001
    new = procs.spawn("new", Rated).get()
    assert new.rate.call_one().get() == 0.001
    assert old.quit.call_one().exception()
    assert old.replace_failed().get().rate.call_one().get() == 0.001
    assert new.rate.call_one().get() == 0.001


def remember(key):
    CACHE[key] = True
    return list(CACHE)


def case_an_equal_new_object_is_a_change():
    global CACHE
    run, CACHE = spawn(), {}
    assert [run(remember, 1), run(remember, 2)] == [[1], [1, 2]]
    for _ in range(2):  # the last may get the address of the first
        CACHE = {}
    assert run(remember, 3) == [3]


MEAN = 0


def fit(mean):
    global MEAN
    MEAN = mean
    return lambda x: x - MEAN


def case_a_function_that_an_actor_made_keeps_that_actors_globals():
    fitter, peer = spawn(), make_procs(gpus=1).spawn("peer", Runner).run
    peer.call_one(fit, 100).get()
    centre = fitter(fit, 15)
    assert (centre(15), MEAN, peer.call_one(centre, 15).get()) == (0, 0, 0)
    assert fitter(lambda: peer.call_one(fit(7), 7).get()) == 0


TABLE = b"the script's"
LOG = None


class Row:
    def describe(self):
        return len(TABLE), LOG


def load_and_send(peer):
    global TABLE, LOG
    TABLE, LOG = bytes(1 << 20), threading.Lock()
    return peer.call_one(Row.describe, Row()).get()


def case_a_peer_gets_what_is_large_or_cannot_travel_from_the_script():
    sender, peer = spawn(make_procs(gpus=1)), make_procs(gpus=1).spawn("peer", Runner).run
    assert sender(load_and_send, peer) == (len(TABLE), None)


OPTIONS = {"epoch": 0}
UNTOUCHED = {"epoch": 0, "names": ["a", "b"]}


def case_losing_a_procs_changes_is_a_warning():
    def watch():
        logging.getLogger("monarch").addHandler(logging.handlers.BufferingHandler(100))

    def warnings():
        logger = logging.getLogger("monarch")
        return OPTIONS, UNTOUCHED, [it.getMessage() for it in logger.handlers.pop().buffer]

    run = spawn()
    run(watch)
    run(lambda: UNTOUCHED and OPTIONS.update(rank=3))
    OPTIONS["epoch"] = UNTOUCHED["epoch"] = 1
    options, _, [warning] = run(warnings)
    assert options == {"epoch": 1}
    assert "global 'OPTIONS' in place" in warning


class Move(enum.Enum):
    UP = (0, 1)

    def __init__(self, dx, dy):
        self.dy = dy


@dataclasses.dataclass
class Annotated:
    path: "pathlib.Path | Move"


FACTOR = 1


class Mood(enum.Enum):
    GOOD = 1


@dataclasses.dataclass
class Inner:
    LIMIT: typing.ClassVar[int] = 1


@dataclasses.dataclass
class Rollout:
    value: int = 1
    tags: list[str] = dataclasses.field(default_factory=list)
    TABLE: typing.ClassVar[dict] = {"offset": 0}

    def score(self, bonus=0):
        return self.value * FACTOR * Inner.LIMIT + self.TABLE["offset"] + bonus


class Pair(typing.NamedTuple):
    mood: Mood
    rollout: Rollout


def factor():
    return FACTOR


def case_a_class_of_the_script_travels_once_to_each_proc():
    procs = HOST.spawn_procs({"gpus": 2})
    mesh, sizes = procs.spawn("runner", Runner), []
    serializer, pair = mesh._home.serializer, Pair(Mood.GOOD, Rollout(3))
    dumps = serializer.dumps_arguments

    def measured(*args):
        sizes.append(len(payload := dumps(*args)))
        return payload

    serializer.dumps_arguments = measured
    try:
        for receivers in (mesh.slice(gpus=1), mesh.slice(gpus=1), mesh, mesh, mesh.slice(gpus=0)):
            echoed = receivers.run.call(copy.copy, pair).get().values()
            assert echoed == [pair] * len(echoed) and type(echoed[0].rollout) is Rollout
    finally:
        del serializer.dumps_arguments
    assert [size < 1000 for size in sizes] == [False, True, False, True, True], sizes


def case_each_change_to_a_class_that_a_proc_holds_reaches_it():
    global FACTOR
    run, score = spawn(HOST.spawn_procs()), operator.methodcaller("score")

    def check():
        assert [run(score, Rollout()) for _ in range(3)] == [Rollout().score()] * 3

    check()
    FACTOR = 2
    check()
    Rollout.TABLE["offset"] = 10
    check()
    Inner.LIMIT = 3
    check()
    Rollout.score.__defaults__ = (100,)
    check()
    # The proc hears of these two by other messages, and then they are as they were.
    FACTOR = 5
    assert run(factor) == 5
    FACTOR = 2
    check()
    Inner.LIMIT = 7
    assert run(operator.attrgetter("LIMIT"), Inner()) == 7
    Inner.LIMIT = 3
    check()
    Rollout.score = lambda self: -1
    check()


SHARED = []
SHARER = {"list": SHARED}
UNSET = object()


class Adds:
    def add(self):
        SHARED.append(1)


class Counts:
    def count(self):
        return len(SHARER["list"])


@dataclasses.dataclass
class Defaulted:
    value: object = UNSET

    def is_unset(self):
        return self.value is UNSET


class Keeper(Runner):
    @endpoint
    def keep(self, *kept):
        self.adds, self.counts = kept

    @endpoint
    def add_and_count(self):
        self.adds.add()
        return self.counts.count()


def case_objects_that_are_one_in_a_message_of_instances_arrive_as_one():
    actor = HOST.spawn_procs().spawn("keeper", Keeper)
    actor.keep.call_one(Adds(), Counts()).get()
    assert actor.add_and_count.call_one().get() == 1
    assert actor.run.call_one(operator.methodcaller("is_unset"), Defaulted()).get()


class Weighted:
    WEIGHTS = bytearray(1)  # it can change with no reference changing


def case_a_class_that_changes_unseen_is_pickled_each_time():
    run = spawn()
    for weight in range(3):
        Weighted.WEIGHTS[0] = weight
        assert run(operator.attrgetter("WEIGHTS"), Weighted()) == bytearray([weight])


def case_enums_and_annotations_arrive_whole():
    run = spawn(make_procs(gpus=1))
    assert run(typing.get_type_hints, Annotated) == {"path": pathlib.Path | Move}
    assert run(getattr, Move.UP, "dy") == 1


def run_cases():
    global HOST, PROCS
    PROCS = make_procs(gpus=1)
    HOST = PROCS.host_mesh
    for name, case in list(globals().items()):
        if name.startswith("case_"):
            try:
                case()
                print(f"{name}: holds")
            except Exception:
                print(f"{name}: {traceback.format_exc()!r}")


if __name__ == "__main__":
    make_procs = local_proc_mesh if sys.argv[1] == "in-process" else proc_mesh
    Simulation().run(run_cases) if sys.argv[1] == "sim" else run_cases()

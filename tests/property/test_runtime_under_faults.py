"""The runtime's promises under every kind of fault, and the proof that these tests can fail."""

from collections import Counter

import pytest
import traffic
import trees
from hypothesis import Phase, given, settings

from monarch.runtime import ids
from monarch.runtime.nodes import agent
from monarch.runtime.proc.future import resolved
from monarch.runtime.proc.owning import owned_actors
from monarch.runtime.proc.serving import cell
from monarch.runtime.routing import router
from monarch.runtime.transport import link
from monarch.runtime.util import recent
from monarch.sim import AtMessage, Deadlock, Disconnect, FaultPlan, Hang, InCall, _network

# A tree's meshes are random too, so its faults can only aim at the newest, and some miss.
pytestmark = pytest.mark.filterwarnings("ignore:get.. blocks", "ignore:fault_plans drew a fault")


@pytest.mark.parametrize(
    "remembered", [recent.ENTRIES_MAX, pytest.param(2, marks=pytest.mark.long)]
)
@pytest.mark.parametrize(
    "suite",
    [pytest.param(traffic, marks=pytest.mark.long), trees],
    ids=lambda suite: suite.__name__,
)
def test_promises_hold(suite, remembered, monkeypatch):
    monkeypatch.setattr(recent, "ENTRIES_MAX", remembered)
    fired = Counter()

    @settings(max_examples=3 * settings().max_examples)
    @given(suite.scenarios)
    def run(scenario):
        fired.update(type(fault) for _, fault in suite.check(scenario).fired)

    run()
    assert fired.keys() == set(traffic.KINDS)


def test_a_freeze_does_not_use_up_the_wait_for_a_spawn_that_is_being_sent_again():
    steps = [
        ("send", [("broadcast", {"hosts": 0}, False)]),
        ("stale", ("broadcast", {"hosts": 1}, False)),
        ("via", 4, [("broadcast", {"hosts": 0, "gpus": 1}, False), ("call", {}, False)]),
        ("via", 7, [("call", {"hosts": 0}, True)]),
    ]
    faults = [Disconnect({"hosts": 1}, AtMessage(4)), Hang({"hosts": 1}, InCall("forward"), 45)]
    for seed in (32, 56253):  # with which the freeze comes between a broadcast and its spawn
        assert len(traffic.check((steps, FaultPlan(faults, seed))).fired) == 2


def ignore(*_):
    pass


def skip_resending(self, connection, greeting, attach=link.Link.attach):
    if greeting[2] > 1:
        self._unacked = type(self._unacked)(
            link.wire.encode(link.wire.ACK, 0) for _ in self._unacked
        )
    attach(self, connection, greeting)


def deliver_unmerged(self, message):
    if message[0] != router.SWITCH:
        self._deliver(message)


def send_in_any_lane(self, envelope, lane, send=link.Link.send):
    send(self, envelope, object())


def forget_failures(self, rank, cause, rank_ended=owned_actors.OwnedActors.rank_ended):
    self.ended.pop(rank, None)
    return rank_ended(self, rank, cause)


def never_wait_for_children(self, stop=cell.Cell.stop_children):
    stop(self)
    return resolved(self.proc.backend, None)


def tell_only_the_owner(self, finish=cell.Cell.finish):
    self.callers = {self.owner_proc: None}
    finish(self)


def never_stop_children(self):
    return resolved(self.proc.backend, None)


SAFEGUARDS = {
    "duplicate suppression": (traffic, link.Link, "resume_from", ignore),
    "resending": (traffic, link.Link, "attach", skip_resending),
    "lanes": (traffic, link.Link, "send", send_in_any_lane),
    "route switching": (traffic, router.RouteMerger, "add", deliver_unmerged),
    "incarnation ids": (traffic, ids, "replacement_key", lambda key, _: key),
    "heartbeats": (traffic, _network.SilenceWatch, "review", ignore),
    "exit reports": (traffic, agent.HostAgent, "_on_exit", ignore),
    "one report per failure": (trees, owned_actors.OwnedActors, "rank_ended", forget_failures),
    "supervision": (trees, cell.Cell, "supervise", lambda *_: True),
    "children first": (trees, cell.Cell, "stop_children", never_wait_for_children),
    "stopping children": (trees, cell.Cell, "stop_children", never_stop_children),
    "word to every caller": (trees, cell.Cell, "finish", tell_only_the_owner),
    "killing orphans": (trees, agent.HostAgent, "_on_gone", ignore),
}


@pytest.mark.long
@pytest.mark.parametrize("name", SAFEGUARDS)
def test_the_removal_of_a_safeguard_is_caught(name, monkeypatch):
    suite, *removal = SAFEGUARDS[name]
    monkeypatch.setattr(*removal)

    @settings(max_examples=3000, phases=[Phase.generate], report_multiple_bugs=False)
    @given(suite.scenarios)
    def run(scenario):
        suite.check(scenario)

    with pytest.raises((AssertionError, Deadlock, TimeoutError)):
        run()

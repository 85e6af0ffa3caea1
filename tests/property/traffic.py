"""Random traffic among a controller and ten actors, checked against what was sent.

Simulated procs share this module, so they all write to one ledger.
"""

import itertools
from collections import defaultdict

from hypothesis import strategies as st

from monarch.actor import (
    Actor,
    ActorError,
    SupervisionError,
    current_actor_name,
    current_rank,
    endpoint,
    local_host_mesh,
    proc_mesh,
)
from monarch.faults import kinds
from monarch.faults.injector import WAIT_FOR
from monarch.sim import (
    AtMessage,
    Crash,
    Disconnect,
    FaultPlan,
    HostLoss,
    Partition,
    Preempt,
    Raise,
    Simulation,
)
from monarch.sim.strategies import fault_plans

KINDS = [kind for kind in kinds.KINDS if kind not in WAIT_FOR]  # nothing here writes or trains
HOSTS, GPUS = 2, 5  # more than a direct cast reaches, so both routes are in use
SPARES = 6
LARGE = bytes(300_000)
SENT = defaultdict(list)  # by sender, rank and generation
HANDLED = defaultdict(list)  # by sender, rank and the actor's own incarnation
STARTS = defaultdict(list)  # incarnations, by rank
NUMBERS = itertools.count()

selections = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"hosts": st.integers(0, HOSTS - 1)}),
    st.fixed_dictionaries({"hosts": st.integers(0, HOSTS - 1), "gpus": st.integers(0, GPUS - 1)}),
)
sends = st.tuples(st.sampled_from(["call", "broadcast"]), selections, st.booleans())
steps = st.one_of(
    st.tuples(st.just("send"), st.lists(sends, min_size=1, max_size=4)),
    st.tuples(st.just("via"), st.integers(0, HOSTS * GPUS - 1), st.lists(sends, max_size=4)),
    st.tuples(st.just("sleep"), st.sampled_from([1e-4, 0.01, 1.0, 40.0])),
    st.tuples(st.just("replace"), st.sampled_from([0.01, 0, 40.0])),
    st.tuples(st.just("stale"), sends),
)
# These strike while messages are in flight, which few plans of every kind do.
early = st.builds(AtMessage, st.integers(1, 20))
in_flight = st.one_of(
    st.builds(Disconnect, st.just({}), early),
    st.builds(Crash, st.just({"gpus": 0}), early),
    st.builds(HostLoss, st.just({"hosts": 1}), early),
)
scenarios = st.tuples(
    st.lists(steps, min_size=1, max_size=10),
    st.one_of(
        fault_plans(
            hosts=HOSTS, gpus=GPUS, within=10.0, kinds=KINDS, endpoints=["take", "forward"]
        ),
        st.builds(
            FaultPlan._drawn, st.lists(in_flight, min_size=1, max_size=3), st.integers(0, 99)
        ),
    ),
)


def send_all(mesh, generations, sends):
    """Returns the Futures, each with its number and how many should answer."""
    calls = []
    for adverb, selection, large in sends:
        number, me = next(NUMBERS), current_actor_name()
        ranks = [
            host * GPUS + gpu
            for host in range(HOSTS)
            for gpu in range(GPUS)
            if selection.items() <= {"hosts": host, "gpus": gpu}.items()
        ]
        for rank in ranks:
            SENT[me, rank, generations[rank]].append(number)
        try:
            future = getattr(mesh.slice(**selection).take, adverb)(
                me, number, LARGE if large else b""
            )
        except SupervisionError:
            continue
        if future is not None:
            calls.append((future, number, len(ranks)))
    return calls


async def outcomes(calls):
    errors = []
    for future, number, count in calls:
        try:
            assert (await future).values() == [number] * count
        except (SupervisionError, ActorError) as error:
            errors.append(str(error))
    return errors


class Recorder(Actor):
    def __init__(self):
        self.rank = current_rank().rank
        self.incarnation = current_actor_name()
        STARTS[self.rank].append(self.incarnation)

    @endpoint
    async def take(self, sender, number, ballast):
        assert ballast in (b"", LARGE)
        HANDLED[sender, self.rank, self.incarnation].append(number)
        return number

    @endpoint
    async def forward(self, mesh, generations, sends):
        return await outcomes(send_all(mesh, generations, sends))


async def drive(sim, steps):
    spares = local_host_mesh(SPARES)
    mesh = proc_mesh(hosts=HOSTS, gpus=GPUS).spawn("recorder", Recorder)
    first = mesh, (generations := actor_ids(mesh))
    calls, forwards, errors = [], [], []
    for verb, *arguments in steps:
        if verb == "send":
            calls += send_all(mesh, generations, arguments[0])
        elif verb == "stale":
            calls += send_all(*first, arguments)
        elif verb == "via":
            messenger = mesh.flatten("rank").slice(rank=arguments[0])
            forwards.append(messenger.forward.call_one(mesh, generations, arguments[1]))
        elif verb == "sleep":
            sim.sleep(arguments[0])
        else:
            sim.sleep(arguments[0])
            try:
                mesh = await mesh.replace_failed(spares)
                generations = actor_ids(mesh)
            except SupervisionError as error:
                errors.append(str(error))
    errors += await outcomes(calls)
    for future in forwards:
        try:
            errors += await future
        except (SupervisionError, ActorError) as error:
            assert "AssertionError" not in str(error)
            errors.append(str(error))
    return errors


def actor_ids(mesh):
    roster = mesh._target.roster
    return [f"{roster.address(rank)[1]}[{rank}]" for rank in range(HOSTS * GPUS)]


def check(scenario, **options):
    steps, plan = scenario
    for ledger in (SENT, HANDLED, STARTS):
        ledger.clear()
    with Simulation(faults=plan, max_time=5000, **options) as sim:
        sim._world.events_max = 200_000
        errors = sim.run(drive, sim, steps)  # so every Future resolved
        sim.sleep(700)
    fired = [fault for _, fault in sim.fired]
    raised = any(isinstance(fault, Raise) for fault in fired)
    cut_off_s = sum(fault.duration for fault in fired if isinstance(fault, Partition))
    lethal = (
        raised or cut_off_s >= 30 or any(isinstance(f, Crash | HostLoss | Preempt) for f in fired)
    )

    for incarnations in STARTS.values():
        assert len(set(incarnations)) == len(incarnations), "two incarnations share an id"
    for key, handled in HANDLED.items():
        # An injected error takes the place of one call; nothing else may leave a gap.
        expected = [n for n in SENT[key] if n in handled] if raised else SENT[key][: len(handled)]
        assert handled == expected, f"{key}: doubled, out of order, lost or not meant for it"
    if not lethal:
        assert errors == []
        assert {key: numbers for key, numbers in SENT.items() if numbers} == HANDLED
    return sim

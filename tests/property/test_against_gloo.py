"""Whatever real gloo does with a late or dying rank, some seed of the simulator does too."""

import multiprocessing

import pytest
from collective_programs import DIES_BEFORE, KINDS, LATE, MISHAPS, Program, outcome, run_rank
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from monarch.actor import Actor, SupervisionError, endpoint, proc_mesh
from monarch.sim import Network, Simulation

pytestmark = pytest.mark.long

SEEDS_MAX = 1000


@st.composite
def programs(draw):
    size = draw(st.sampled_from((4, 3, 2)))
    ranks = st.integers(0, size - 1)
    collectives = draw(st.lists(st.tuples(st.sampled_from(KINDS), ranks), min_size=1, max_size=3))
    at = draw(st.integers(0, len(collectives) - 1))
    return Program(size, collectives, draw(ranks), draw(st.sampled_from(MISHAPS)), at)


def on_gloo(program, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch.distributed"])
    ranks = [
        context.Process(target=run_rank, args=(program, rank, folder, f"file://{folder}/store"))
        for rank in range(program.size)
    ]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(300)
    finally:
        for rank in ranks:
            rank.kill()
    return outcome(program, folder)


class Rank(Actor):
    @endpoint
    def run(self, program, rank, folder):
        run_rank(program, rank, folder, "tcp://host1:29500")


def simulated(program, seed):
    # So slow that a rank which dies inside a collective does so before that ends.
    with Simulation(seed, network=Network(latency=1e-3)) as sim:
        ranks = proc_mesh(gpus=program.size, escalate=False).spawn("ranks", Rank)
        calls = [
            ranks.slice(gpus=rank).run.call_one(program, rank, sim.tmp_path)
            for rank in range(program.size)
        ]
        for call in calls:
            assert isinstance(call.exception(), SupervisionError)  # each rank ends its own process
        return outcome(program, sim.tmp_path)


def test_every_real_outcome_can_be_simulated(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    uneven = set()

    # Real outcomes are races, so a failure could not be shrunk.
    @settings(phases=[Phase.explicit, Phase.generate])
    @given(programs())
    @example(Program(4, [("broadcast", 0)], 3, LATE, 0))
    @example(Program(4, [("broadcast", 0)], 3, DIES_BEFORE, 0))
    def check(program):
        real = got, before = on_gloo(program, tmp_path_factory.mktemp("gloo"))
        assert any(simulated(program, seed) == real for seed in range(SEEDS_MAX)), real
        counts = before or list(map(len, got))
        if len({n for rank, n in enumerate(counts) if rank != program.odd_rank}) > 1:
            uneven.add(program.mishap)

    check()
    assert uneven >= {LATE, DIES_BEFORE}, "gloo never left early, or never failed only some ranks"

"""The Hypothesis strategy of plans that aim at what a clean run was seen to do."""

import dataclasses
from collections.abc import Sequence
from functools import partial

from hypothesis import strategies as st

from monarch.faults.injector import WAIT_FOR
from monarch.faults.kinds import AtMessage, Fault, InCall, Trigger, make_fault
from monarch.faults.plan import FaultPlan
from monarch.sim._search.space import DELAYS_S, DURATIONS_S, FACTORS, Space
from monarch.sim._search.trial import Profile, Trials


def learned_plans(
    trials: Trials, kinds: Sequence[type[Fault]], max_faults: int
) -> st.SearchStrategy[FaultPlan]:
    if (error := trials.learn(0).error) is not None:
        error.add_note("fault_plans was running the program with no faults, to learn where to aim.")
        raise error
    assert trials.profile is not None
    space = Space(trials.profile, 0, tuple(kinds), max_faults)
    obstacles = {kind: space.obstacle(kind) for kind in kinds}
    possible = [kind for kind, why in obstacles.items() if why is None]
    if max_faults and not possible:
        reasons = "; ".join(dict.fromkeys(map(str, obstacles.values())))
        raise ValueError(f"fault_plans can place no fault in that program: {reasons}")
    numbers = st.integers(1, max(1, space.profile.messages))
    faults = st.one_of([_faults(space, kind) for kind in possible])
    return _plans(
        st.lists(faults, max_size=max_faults),
        st.dictionaries(numbers, st.sampled_from(DELAYS_S), max_size=4),
    )


@st.composite
def _plans(
    draw: st.DrawFn,
    faults: st.SearchStrategy[list[Fault]],
    delays: st.SearchStrategy[dict[int, float]],
) -> FaultPlan:
    return FaultPlan._drawn(
        draw(faults), draw(st.integers(0, 1 << 16)), sorted(draw(delays).items())
    )


@st.composite
def _faults(draw: st.DrawFn, space: Space, kind: type[Fault]) -> Fault:
    profile = space.profile
    if kind in WAIT_FOR:
        index, rank = draw(st.sampled_from(profile.exposed[kind.__name__]))
    else:
        meshes = [index for index, mesh in enumerate(profile.meshes) if mesh.can_meet(kind)]
        index = draw(st.sampled_from(meshes))
        rank = draw(st.integers(0, profile.meshes[index].extent.nelements - 1))
    at = draw(_triggers(profile, index, rank))
    duration_s, factor = draw(st.sampled_from(DURATIONS_S)), draw(st.sampled_from(FACTORS))
    on, one_way = profile.meshes[index].target(kind, rank), draw(st.booleans())
    return make_fault(kind, on, at, duration_s, factor, one_way, space.name_of(index))


def _triggers(profile: Profile, index: int, rank: int) -> st.SearchStrategy[Trigger]:
    """Each count may pass the clean run's by one, since recovery repeats work."""
    triggers: list[st.SearchStrategy[Trigger]] = [
        st.builds(
            InCall, st.just(key[2]), st.integers(1, it.calls + 1), st.integers(0, it.pauses_max)
        )
        for key, it in profile.calls.items()
        if key[:2] == (index, rank)
    ]
    triggers += [
        st.builds(partial(dataclasses.replace, last), n=st.integers(1, last.n + 1))
        for *who, last in profile.moments
        if who == [index, rank]
    ]
    triggers.append(st.builds(AtMessage, st.integers(1, max(1, profile.deliveries))))
    triggers.append(st.integers(0, 1000).map(lambda n: round(profile.seconds * n / 1000, 6)))
    return st.one_of(triggers)

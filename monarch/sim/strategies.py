"""Hypothesis strategies that draw fault plans. They need the `test` extra."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from monarch.faults.kinds import (
    WHOLE_HOST,
    AtMessage,
    Crash,
    Fault,
    InCall,
    Trigger,
    checked_kinds,
    make_fault,
)
from monarch.faults.plan import FaultPlan
from monarch.shape import Shape
from monarch.sim._search.learned import learned_plans
from monarch.sim._search.space import DEFAULT_KINDS, DELAYS_S, DURATIONS_S, FACTORS
from monarch.sim._search.trial import Trials

__all__ = ["fault_plans"]


@st.composite
def _plans(draw: st.DrawFn, *fields: st.SearchStrategy[object]) -> FaultPlan:
    plan = FaultPlan._drawn(*map(draw, fields))
    object.__setattr__(plan, "_is_blind", True)
    return plan


def _targets(
    hosts: int, gpus: int, meshes: Mapping[str | int, Mapping[str, int]] | None
) -> list[tuple[str | int | None, Mapping[str, int]]]:
    Shape.from_sizes({"hosts": hosts, "gpus": gpus})
    if meshes is None:
        # With one host, the mesh may have no such dimension.
        return [(None, {"hosts": hosts, "gpus": gpus} if hosts > 1 else {"gpus": gpus})]
    if (hosts, gpus) != (1, 1):
        raise ValueError("give meshes, or hosts and gpus, but not both")
    try:
        if not meshes:
            raise ValueError("it is empty")
        for mesh, sizes in meshes.items():
            Crash({}, mesh=mesh)
            Shape.from_sizes(dict(sizes))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            'meshes must be like {"servers": {"gpus": 2}, 1: {"hosts": 2, "gpus": 8}},'
            f" not {meshes!r}: {error}"
        ) from None
    return [(mesh, dict(sizes)) for mesh, sizes in meshes.items()]


def fault_plans(
    program: Callable[[], object] | None = None,
    *,
    hosts: int = 1,
    gpus: int = 1,
    within: float = 60.0,
    kinds: Iterable[type[Fault]] | None = None,
    max_faults: int = 5,
    endpoints: Sequence[str] = (),
    meshes: Mapping[str | int, Mapping[str, int]] | None = None,
    **options: Any,
) -> st.SearchStrategy[FaultPlan]:
    """Returns a Hypothesis strategy of `FaultPlan`s, which shrink to the fewest and mildest faults.

    Given a `program`, it learns where to aim from one run with no faults, as `explore` does.
    Otherwise it knows only what it is told here. Faults strike at set times, as calls are
    delivered, and inside calls. Hangs, partitions and slowdowns always end.

    Args:
        program: A function of no arguments, sync or async, in place of `hosts`, `gpus`, `within`,
            `endpoints` and `meshes`. It is simulated when the first plan is needed.
        hosts: The size of the "hosts" dimension of the newest proc mesh, which is the target.
        gpus: The size of its "gpus" dimension.
        within: The latest time at which a timed fault strikes, in virtual seconds.
        kinds: The classes of fault to draw; by default, those that `explore` tries.
        max_faults: The most faults in one plan.
        endpoints: The names of the endpoints inside whose calls faults may strike.
        meshes: For several proc meshes or other dimensions, in place of `hosts` and `gpus`: the
            sizes of each, by its name or creation index, such as `{"workers": {"replicas": 4}}`.
        **options: Arguments for the `Simulation` in which `program` is learned.

    Raises:
        ValueError: An argument is malformed, `meshes` is given with `hosts` or `gpus`, or no fault
            of those kinds can strike the program.
    """
    targets = _targets(hosts, gpus, meshes)
    if not isinstance(within, int | float) or not 0 < within < math.inf:
        raise ValueError(f"within must be a number of seconds above 0, not {within!r}")
    if not isinstance(max_faults, int) or max_faults < 0:
        raise ValueError(f"max_faults must be a whole number from 0 up, not {max_faults!r}")
    if isinstance(endpoints, str):
        raise ValueError(f"endpoints must be a sequence of names, such as [{endpoints!r}]")
    chosen = DEFAULT_KINDS if kinds is None else checked_kinds(kinds)
    mildest_first = sorted(chosen, key=(*DEFAULT_KINDS, *chosen).index)
    if program is not None:
        if not callable(program):
            raise ValueError(f"program must be a function of no arguments, not {program!r}")
        if (hosts, gpus, within, tuple(endpoints), meshes) != (1, 1, 60.0, (), None):
            raise ValueError("give a program, or describe its meshes and endpoints, but not both")
        trials = Trials(program, options)
        return st.deferred(lambda: learned_plans(trials, mildest_first, max_faults))
    if options:
        raise TypeError(f"fault_plans takes {', '.join(options)} only together with a program")

    # Programs are of any length, so each scale is as likely as the next.
    counts = st.sampled_from((4, 16, 64, 512)).flatmap(lambda most: st.integers(1, most))
    times = st.tuples(st.integers(0, 1000), st.sampled_from((1, 1, 30, 1000)))
    triggers: list[st.SearchStrategy[Trigger]] = [
        st.builds(InCall, st.just(endpoint), counts, st.integers(0, 3)) for endpoint in endpoints
    ]
    triggers.append(st.builds(AtMessage, counts))
    triggers.append(times.map(lambda pair: round(within * pair[0] / 1000 / pair[1], 6)))

    @st.composite
    def faults(draw: st.DrawFn) -> Fault:
        kind = draw(st.sampled_from(mildest_first))
        mesh, sizes = draw(st.sampled_from(targets)) if len(targets) > 1 else targets[0]
        on = {
            label: draw(st.integers(0, size - 1))
            for label, size in sizes.items()
            if label == "hosts" or kind not in WHOLE_HOST
        }
        at = draw(st.one_of(triggers))
        duration_s, factor = draw(st.sampled_from(DURATIONS_S)), draw(st.sampled_from(FACTORS))
        return make_fault(kind, on, at, duration_s, factor, draw(st.booleans()), mesh)

    delays = st.dictionaries(counts, st.sampled_from(DELAYS_S), max_size=4)
    # Not `builds`, whose way of showing a plan would name our private constructor.
    return _plans(
        st.lists(faults(), max_size=max_faults),
        st.integers(0, 1 << 16),
        delays.map(lambda by_number: sorted(by_number.items())),
    )

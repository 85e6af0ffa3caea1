"""Makes a failing plan plain: the fewest, mildest faults, and no special schedule.

The search is greedy. It tries the plans that are one step simpler than the current one, moves to
the first that still fails, and starts again. Steps that remove the most come first: dropping
faults, then message delays, then lowering the seed, and last making one fault milder or earlier.

The result always fails, since it is the given plan or one that `still_fails` accepted. No plan is
run twice. Unless the attempts run out, no single step from the result still fails; a smaller plan
that is several steps away may exist.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Final

from monarch.faults.kinds import (
    WHOLE_HOST,
    AtMessage,
    AtWrite,
    Fault,
    InCall,
    Moment,
    Preempt,
    make_fault,
)
from monarch.faults.plan import FaultPlan
from monarch.sim._search.space import DEFAULT_KINDS, DURATIONS_S, FACTORS, Space

_ATTEMPTS_MAX: Final = 400
_PLAIN_SEEDS: Final = 3


def shrink(plan: FaultPlan, space: Space, still_fails: Callable[[FaultPlan], bool]) -> FaultPlan:
    """Every candidate is strictly simpler than its parent, so this ends."""
    tried = {plan}
    while len(tried) < _ATTEMPTS_MAX:
        for candidate in _simpler_plans(plan, space):
            if candidate not in tried:
                tried.add(candidate)
                if still_fails(candidate):
                    plan = candidate
                    break
        else:
            break
    return plan


def _simpler_plans(plan: FaultPlan, space: Space) -> Iterator[FaultPlan]:
    faults, seed, schedule = plan.faults, plan.seed, plan.schedule
    if len(faults) > 1:
        yield from (FaultPlan([fault], seed, schedule) for fault in faults)
    for index in range(len(faults)):
        yield FaultPlan(faults[:index] + faults[index + 1 :], seed, schedule)
    if schedule:
        yield FaultPlan(faults, seed)
    for index in range(len(schedule)):
        yield FaultPlan(faults, seed, schedule[:index] + schedule[index + 1 :])
    for plain in range(min(seed or 0, _PLAIN_SEEDS)):
        yield FaultPlan(faults, plain, schedule)
    for index, fault in enumerate(faults):
        assert isinstance(fault, Fault)
        for milder in _milder_faults(fault, space):
            yield FaultPlan([*faults[:index], milder, *faults[index + 1 :]], seed, schedule)


def _milder_faults(fault: Fault, space: Space) -> Iterator[Fault]:
    def changed(**fields: Any) -> Fault:
        return dataclasses.replace(fault, **fields)

    duration_s: float | None = getattr(fault, "duration", None)
    if type(fault) in DEFAULT_KINDS:
        for kind in DEFAULT_KINDS[: DEFAULT_KINDS.index(type(fault))]:
            if kind in space.kinds:
                lasting_s = duration_s or DURATIONS_S[-1]
                yield make_fault(kind, fault.on, fault.at, lasting_s, mesh=fault.mesh)
    if not isinstance(fault.at, AtWrite):
        # Any other moment leaves it to a race how much of a file has been written.
        yield from (changed(on=on, at=write) for on, write in space.first_writes(fault))
    if fault.mesh is not None:
        yield changed(mesh=None)
    if isinstance(fault, Preempt) and fault.grace != Preempt.grace:
        yield changed(grace=Preempt.grace)
    if getattr(fault, "one_way", False):
        yield changed(one_way=False)
    yield from (changed(duration=s) for s in DURATIONS_S if s < (duration_s or 0))
    yield from (changed(factor=f) for f in FACTORS if f < getattr(fault, "factor", 0))
    for label, index in fault.on.items():
        yield from (changed(on={**fault.on, label: lower}) for lower in _lower(index, 0))
    if not isinstance(fault, WHOLE_HOST):
        for label in [label for label in space.dimensions(fault) if label not in fault.on]:
            yield changed(on={**fault.on, label: 0})
    trigger = fault.at
    if not isinstance(trigger, InCall | Moment if space.profile.is_script else InCall):
        # Easier to read, and the same moment on real processes.
        yield from (changed(at=call) for call in space.first_calls(fault))
    if isinstance(trigger, InCall | AtMessage | Moment):
        yield from (changed(at=dataclasses.replace(trigger, n=n)) for n in _lower(trigger.n, 1))
    if isinstance(trigger, InCall):
        for after in _lower(trigger.after, 0):
            yield changed(at=dataclasses.replace(trigger, after=after))
    if isinstance(trigger, float) and trigger:
        rounder = (0.0, *(round(trigger, digits) for digits in range(-2, 6)))
        yield from (
            changed(at=s) for s in rounder if (len(repr(s)), s) < (len(repr(trigger)), trigger)
        )


def _lower(number: int, least: int) -> list[int]:
    return sorted(n for n in {least, least + 1, number // 2, number - 1} if least <= n < number)

"""Chooses each run's plan from what the earlier runs did.

A run is news if it reached a line, a `sometimes` or an order of two events that no run had. About
half of the plans are variations on those of such runs. An added fault then aims at what that run
did, so it can land in recovery, which a clean run never shows. Of a few candidates, the one whose
faults have been tried least is taken.
"""

import dataclasses
import random
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Final

from monarch.faults.kinds import Fault, InCall, Moment
from monarch.faults.plan import FaultPlan
from monarch.sim._search.space import Space
from monarch.sim._search.trial import Outcome, Profile

_CANDIDATES: Final = 4
_VARIED_SHARE: Final = 0.5
_NEW_LINE_WEIGHT: Final = 8.0  # against 1 for a new order


@dataclasses.dataclass
class _Lead:
    plan: FaultPlan
    profile: Profile
    weight: float
    uses: int = 0


class Guide:
    def __init__(self, space: Space, steers: bool) -> None:
        self._space = space
        self._steers = steers
        self._seen: set[Hashable] = set()
        self._leads: list[_Lead] = []
        self._tried: Counter[Hashable] = Counter()

    def learn(self, plan: FaultPlan, outcome: Outcome) -> None:
        places = {line for line, is_import in outcome.lines if not is_import}
        marks = {name for name, is_reached in outcome.marks.items() if is_reached}
        weight = _NEW_LINE_WEIGHT * self._is_news([*places, *marks]) + self._is_news(outcome.orders)
        if weight and outcome.fired:
            assert outcome.profile is not None
            struck = FaultPlan([it for it in plan if it in outcome.fired], plan.seed, plan.schedule)
            self._leads.append(_Lead(struck, outcome.profile, weight))

    def plan(self, run: int) -> FaultPlan:
        chance = random.Random(f"{self._space.seed} {run}")
        if not self._steers:
            return self._space.plan(chance)
        if self._leads and chance.random() < _VARIED_SHARE:
            [lead] = chance.choices(self._leads, [it.weight / (1 + it.uses) for it in self._leads])
            lead.uses += 1
            plans = [self._space.vary(lead.plan, lead.profile, chance) for _ in range(_CANDIDATES)]
        else:
            plans = [self._space.plan(chance) for _ in range(_CANDIDATES)]
        # One with no faults stays as likely as it was, unless none has been tried yet.
        is_kept = not plans[0] and self._tried
        plan = (
            plans[0] if is_kept else min([it for it in plans if it] or plans, key=self._staleness)
        )
        self._tried.update(map(_aim, plan))
        return plan

    def _staleness(self, plan: FaultPlan) -> int:
        return self._tried[_aim(plan[-1])] if plan else 0

    def _is_news(self, facts: Iterable[Hashable]) -> bool:
        known = len(self._seen)
        self._seen.update(facts)
        return len(self._seen) > known


def _aim(fault: object) -> tuple[object, ...]:
    assert isinstance(fault, Fault)
    moment = fault.at if isinstance(fault.at, InCall | Moment) else type(fault.at)
    return type(fault), fault.mesh, fault.on, moment

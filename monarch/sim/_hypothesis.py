"""Hypothesis settings and a state machine base, for simulations."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import hypothesis
from hypothesis import stateful
from hypothesis import strategies as st

from monarch._public import public
from monarch.faults.kinds import WHOLE_HOST, Fault, checked_kinds, make_fault
from monarch.sim._errors import raise_as_exception
from monarch.sim._search.space import DEFAULT_KINDS, DURATIONS_S, FACTORS
from monarch.sim._simulation import Simulation


def settings(test: Any = None, /, **changes: Any) -> Any:
    """Makes `hypothesis.settings` that suit simulations, with no deadline and no health check for
    slowness. Use it as `@settings` or `@settings(max_examples=10)`.

    Args:
        test: The test, when this is used as a bare decorator.
        **changes: More arguments for `hypothesis.settings`.
    """
    suppressed = {*hypothesis.settings().suppress_health_check, hypothesis.HealthCheck.too_slow}
    chosen = hypothesis.settings(
        **{"deadline": None, "suppress_health_check": list(suppressed), **changes}
    )
    return chosen if test is None else chosen(test)


@public("monarch.sim")
class SimulationMachine(stateful.RuleBasedStateMachine):
    """A base class for Hypothesis state machines, which runs each example in a new `Simulation` and
    injects faults between your rules.

    Rules and invariants may be async. If you override them, call `super().__init__(**options)`
    first and `super().teardown()` last.

    Attributes:
        sim: This example's Simulation, which has been entered.
        fault_kinds: The classes of fault to inject; by default, those that `explore` tries. Set it
            on the class.
        max_faults: The number of fired faults after which it injects no more. Set it on the class.
    """

    fault_kinds: ClassVar[tuple[type[Fault], ...]] = DEFAULT_KINDS
    max_faults: ClassVar[int] = 3

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.fault_kinds:
            checked_kinds(cls.fault_kinds)
        for member in vars(cls).values():
            for name, marker in getattr(member, "__dict__", {}).items():
                function = getattr(marker, "function", None)
                if name.startswith("hypothesis_stateful") and inspect.iscoroutinefunction(function):
                    object.__setattr__(marker, "function", _on_the_virtual_clock(function))
        if "__init__" in vars(cls):
            cls.__init__ = _leaving_on_error(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, **options: Any) -> None:
        """Makes and enters the example's Simulation, with `options` as its arguments."""
        super().__init__()
        self.sim = Simulation(**options).__enter__()
        # One loop for all rules, so that a task outlives the rule that started it.
        self._runner = asyncio.Runner(loop_factory=self.sim._world.controller.new_event_loop)

    def teardown(self) -> None:
        """Ends the example's Simulation. An override must call this last."""
        try:
            if sys.exception() is None:
                self._runner.close()
        finally:
            self.sim.__exit__(*sys.exc_info())

    @stateful.rule(seconds=st.sampled_from((0.001, *DURATIONS_S)))
    def let_time_pass(self, seconds: float) -> None:
        """Lets virtual time pass. This is a rule, which Hypothesis calls.

        Args:
            seconds: How much, from a millisecond to two minutes.
        """
        self.sim.sleep(seconds)

    @stateful.precondition(lambda self: self._can_strike())
    @stateful.rule(data=st.data())
    def inject_fault(self, data: st.DataObject) -> None:
        """Strikes a running proc with one of `fault_kinds`. This is a rule, which Hypothesis calls.

        Args:
            data: The source from which the proc and the fault are drawn.
        """
        world = self.sim._world
        mesh, proc = data.draw(
            st.sampled_from(range(len(victims := world.injector.victims()))).map(
                victims.__getitem__
            )
        )
        shares_host = world.controller.host.id in mesh.roster.hosts
        if kinds := [k for k in self.fault_kinds if not (shares_host and k in WHOLE_HOST)]:
            kind, duration_s, factor = data.draw(
                st.tuples(*map(st.sampled_from, (kinds, DURATIONS_S, FACTORS)))
            )
            fault = make_fault(
                kind, dict(mesh.point(proc)), None, duration_s, factor, mesh=mesh.index
            )
            hypothesis.note(f"state.sim.inject({fault})")
            self.sim.inject(fault)

    def _can_strike(self) -> bool:
        allowed = self.fault_kinds and len(self.sim.fired) < self.max_faults
        return bool(allowed and self.sim._world.injector.victims())


def _on_the_virtual_clock(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def run(machine: SimulationMachine, **arguments: Any) -> Any:
        try:
            return machine._runner.run(function(machine, **arguments))
        except BaseException as error:
            raise_as_exception(error)
            raise

    return run


def _leaving_on_error(init: Callable[..., None]) -> Callable[..., None]:
    """Hypothesis calls no `teardown` for a machine that it could not make."""

    @functools.wraps(init)
    def guarded(machine: SimulationMachine, *args: Any, **kwargs: Any) -> None:
        try:
            init(machine, *args, **kwargs)
        except BaseException:
            if "sim" in vars(machine):
                SimulationMachine.teardown(machine)
            raise

    return guarded

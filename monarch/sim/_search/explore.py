"""`explore`: learn a program from a clean run, then look for faults that break it.

A search has three stages. The first run has no faults, and yields a profile of the program's
meshes, calls and length (`trial`). Each later run follows a plan that is drawn from that profile
(`space`), or from an earlier run that did something new (`guide`). The first plan that fails is
then made as simple as it can be (`shrink`). If none does, `report` says what was covered.

A plan is chosen a fixed number of runs ahead of the outcomes, which are read in order. So a search
finds the same plan whatever the number of `jobs`.

A drawn plan that fails is run again in this process before it is shrunk. If it does not fail in the
same way, the search raises `Nondeterminism`, and does not report a plan that will not replay.
"""

import contextlib
import dataclasses
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import Any, Final

from monarch._public import public
from monarch.faults.kinds import Fault, checked_kinds
from monarch.faults.plan import FaultPlan
from monarch.runtime.errors import safe_str
from monarch.runtime.util import printable
from monarch.sim import _simulation
from monarch.sim._errors import Nondeterminism
from monarch.sim._lines import Lines
from monarch.sim._search.fresh import FreshInterpreter
from monarch.sim._search.guide import Guide
from monarch.sim._search.report import Inconclusive, Report, Tally
from monarch.sim._search.shrink import shrink
from monarch.sim._search.space import DEFAULT_KINDS, Space
from monarch.sim._search.trial import Outcome, Program, Trials

_OUTPUT_LINES_MAX: Final = 20
_AHEAD_MIN: Final = 8  # so this many jobs are always busy


@public("monarch.sim")
class Counterexample(AssertionError):
    """The error that `explore` raises when it has found a way to make the program fail.

    Attributes:
        plan: The simplest `FaultPlan` found that makes it fail.
        error: What the program raised under that plan.
        command: Code that replays the failure.
    """

    def __init__(
        self, plan: FaultPlan, error: BaseException, command: str, report: Report, output: str
    ) -> None:
        super().__init__(plan, error, command, report, output)
        self.plan = plan
        self.error = error
        self.command = command
        self.report = report
        self.output = output

    def __str__(self) -> str:
        return self._describe(f"{type(self.error).__name__}: {safe_str(self.error)}")

    def _describe(self, error: str) -> str:
        how = "under this plan" if self.plan.faults else "with no fault at all"
        text = (
            f"the program fails {how}:\n  {self.plan}\n{error}\n"
            f"The search took {self.report._headline()}.\nReplay it with:\n  {self.command}"
        )
        if lines := self.output.splitlines()[-_OUTPUT_LINES_MAX:]:
            text += "\nIts last output:\n" + "\n".join(f"  {line}" for line in lines)
        return printable(text)


class Progress:
    def ran(self) -> None:
        """One more run has passed."""

    def shrinking(self) -> None:
        """One more attempt at a simpler plan."""


def explore(
    program: Program,
    runs: int = 200,
    *,
    seed: int = 0,
    kinds: Iterable[type[Fault]] | None = None,
    max_faults: int = 3,
    jobs: int = 1,
    guided: bool = True,
    **options: Any,
) -> Report:
    """Simulates a program many times under different faults, in search of a run that fails.

    The first run has no faults, and the others aim faults at what it did. A run fails if it raises,
    deadlocks, or takes far longer than the first. The runs' output is hidden.

    Args:
        program: A function of no arguments, sync or async, that raises if something is wrong.
        runs: The most runs to try, including the first.
        seed: The seed of the search. Another seed tries other plans.
        kinds: The classes of fault to inject; by default, all but `Raise`, `DiskError` and
            `BadGradient`.
        max_faults: The most faults in one run.
        jobs: The number of processes that share the runs. Above 1, the program must be picklable.
        guided: Whether later runs build on those that reached new lines or orders of events.
        **options: More arguments for `Simulation`, other than `faults`.

    Returns:
        If every run passed, a report of what they covered: the faults by kind and place, and your
        recovery code that never ran. Print it.

    Raises:
        Counterexample: A run failed. It holds the plan, shrunk to the fewest and mildest faults.
        Inconclusive: No fault struck, or no run reached a state that `sometimes` marks.
        Nondeterminism: A run failed, but not in the same way when its plan was repeated.
    """
    trials = Trials(program, options)
    return search(trials, runs, seed, kinds, max_faults, jobs, Progress(), guided=guided)


def search(
    trials: Trials,
    runs: int,
    seed: int,
    kinds: Iterable[type[Fault]] | None,
    max_faults: int,
    jobs: int,
    progress: Progress,
    replay: Callable[[FaultPlan, dict[str, Any]], str] | None = None,
    guided: bool = True,
) -> Report:
    """`replay` makes the command, from the plan and the options that it needs."""
    _check(trials, runs=(runs, 1), max_faults=(max_faults, 0), jobs=(jobs, 1))
    chosen = DEFAULT_KINDS if kinds is None else checked_kinds(kinds)
    trials.lines = Lines()
    plan, outcome = FaultPlan(seed=seed), trials.learn(seed)
    assert trials.profile is not None
    space = Space(trials.profile, seed, chosen, max_faults)
    tally, guide = Tally(space), Guide(space, guided)
    tally.add(plan, outcome)
    if outcome.signature is None:
        guide.learn(plan, outcome)
        progress.ran()
        with contextlib.closing(_outcomes(trials, guide, runs, jobs)) as outcomes:
            for plan, outcome in outcomes:
                tally.add(plan, outcome)
                if outcome.signature is not None:
                    break
                progress.ran()
    if elsewhere := tally.written_elsewhere:
        warnings.warn(
            f"a run wrote to {elsewhere}, which the next run would see. Keep a run's files under"
            " tempfile.gettempdir(), or monarch.sim.current().tmp_path.",
            stacklevel=3,
        )
    report = tally.report()
    if outcome.signature is None:
        _require_coverage(report, space, tally.last_miss)
        return report
    if report.runs > 1:
        plan, outcome = _smallest(trials, plan, outcome, space, progress)
    assert outcome.error is not None
    options = dict(trials.options)
    if isinstance(outcome.error, TimeoutError) and "the simulation" in str(outcome.error):
        options["max_time"] = trials.max_time(plan)
    command = (replay or partial(_python_replay, trials.program))(plan, options)
    raise Counterexample(plan, outcome.error, command, report, outcome.output) from outcome.error


def _check(trials: Trials, **counts: tuple[object, int]) -> None:
    if not callable(trials.program):
        raise TypeError(f"explore needs a function that it can call again, not {trials.program!r}")
    if "faults" in trials.options:
        raise TypeError("explore chooses the faults itself; limit them with kinds= and max_faults=")
    _simulation.require_outside()
    for name, (count, least) in counts.items():
        if not isinstance(count, int) or count < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {count!r}")


def _require_coverage(report: Report, space: Space, last_miss: str | None) -> None:
    if report.runs > 1 and space.max_faults and not report.faults_fired:
        by_reason = defaultdict(list)
        for kind in space.kinds:
            by_reason[space.obstacle(kind) or last_miss or "too few runs"].append(kind.__name__)
        reasons = "".join(f"\n  {', '.join(kinds)}: {why}" for why, kinds in by_reason.items())
        hint = "To search only orders of events, allow no faults, with max_faults=0."
        raise Inconclusive(f"no fault could be placed:{reasons}\n{hint}", report)
    if unreached := [name for name, runs in report.sometimes.items() if not runs]:
        marks = ", ".join(f"sometimes({name!r})" for name in unreached)
        raise Inconclusive(f"no run reached {marks}. Try more runs, or other faults.", report)


def _outcomes(
    trials: Trials, guide: Guide, runs: int, jobs: int
) -> Generator[tuple[FaultPlan, Outcome], None, None]:
    """Of runs 1 and up, in order."""
    plans: deque[FaultPlan] = deque()  # from the run whose outcome is next
    with contextlib.ExitStack() as stack:
        work = partial(_try, dataclasses.replace(trials, lines=Lines()))
        helpers = [
            stack.enter_context(contextlib.closing(FreshInterpreter(work, {})))
            for _ in range(min(jobs, runs - 1) if jobs > 1 else 0)
        ]
        sent = 1
        for run in range(1, runs):
            while len(plans) < min(max(_AHEAD_MIN, run // _AHEAD_MIN), runs - run):
                plans.append(guide.plan(run + len(plans)))
            # Only a few at a time, or both pipes could fill.
            while helpers and sent - run < min(len(plans), 2 * len(helpers)):
                helpers[sent % len(helpers)].send(plans[sent - run])
                sent += 1
            plan = plans.popleft()
            outcome = helpers[run % len(helpers)].receive() if helpers else _try(trials, plan)
            guide.learn(plan, outcome)
            yield plan, outcome


def _try(trials: Trials, plan: FaultPlan) -> Outcome:
    return dataclasses.replace(trials.run(plan, studied=True), error=None, output="")


def _smallest(
    trials: Trials,
    plan: FaultPlan,
    found: Outcome,
    space: Space,
    progress: Progress,
) -> tuple[FaultPlan, Outcome]:
    failures: dict[FaultPlan, Outcome] = {}

    def still_fails(candidate: FaultPlan) -> bool:
        progress.shrinking()
        outcome = trials.run(candidate)
        if outcome.signature == found.signature:
            failures[candidate] = outcome
        return candidate in failures

    if not still_fails(plan):
        assert found.signature is not None
        raise Nondeterminism(
            "{} at {}:{} did not come again under the same plan, {}. Something carries over"
            " between runs, or escapes the simulator.".format(*found.signature, plan)
        )
    plan = shrink(plan, space, still_fails)
    return plan, failures[plan]


def _python_replay(program: Program, plan: FaultPlan, options: dict[str, Any]) -> str:
    name = getattr(program, "__name__", "")
    arguments = "".join(f", {key}={value!r}" for key, value in options.items())
    return f"Simulation(faults={plan}{arguments}).run({name if name.isidentifier() else 'program'})"

"""`explore`: learn a program from a clean run, then look for faults that break it.

A search has three stages. The first run has no faults, and yields a profile of the program's
meshes, calls and length (`trial`). Each later run follows a plan that is drawn from that profile
(`space`). The first plan that fails is then made as simple as it can be (`shrink`).

A plan depends only on the profile, the search's arguments and the run's number, and outcomes are
read in order of number. So a search finds the same plan whatever the number of `jobs`.

A drawn plan that fails is run again in this process before it is shrunk. If it does not fail in the
same way, the search raises `Nondeterminism`, and does not report a plan that will not replay.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Final, NamedTuple

from monarch._public import public
from monarch.faults.kinds import Fault, checked_kinds
from monarch.faults.plan import FaultPlan
from monarch.runtime.errors import safe_str
from monarch.runtime.util import printable
from monarch.sim import _simulation
from monarch.sim._errors import Nondeterminism
from monarch.sim._search.fresh import FreshInterpreter
from monarch.sim._search.shrink import shrink
from monarch.sim._search.space import DEFAULT_KINDS, Space
from monarch.sim._search.trial import Outcome, Program, Trials

_OUTPUT_LINES_MAX: Final = 20


class Report(NamedTuple):
    """A summary of a search, as `explore` returns it. If few faults fired, it showed little.

    Attributes:
        runs: The number of runs, including the first, which has no faults.
        faults_planned: The number of faults in all their plans.
        faults_fired: The number that struck. A fault misses if its moment never comes.
    """

    runs: int
    faults_planned: int
    faults_fired: int

    @property
    def fired_share(self) -> float:
        """The fraction of the planned faults that struck, or 0 if none were planned."""
        return self.faults_fired / self.faults_planned if self.faults_planned else 0.0

    def __str__(self) -> str:
        fired = (
            f"{self.faults_fired} of {self.faults_planned} faults fired ({self.fired_share:.0%})"
        )
        return f"{self.runs} run{'s' * (self.runs != 1)}; {fired}"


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
            f"The search took {self.report}.\nReplay it with:\n  {self.command}"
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
    **options: Any,
) -> Report:
    """Simulates a program many times under different faults, in search of a run that fails.

    The first run has no faults, and the others aim faults at what it did. A run fails if it raises,
    deadlocks, or takes far longer than the first. The runs' output is hidden.

    Args:
        program: A function of no arguments, sync or async, that raises if something is wrong.
        runs: The most runs to try, including the first.
        seed: The seed of the search. Another seed tries other plans.
        kinds: The classes of fault to inject; by default, all but `Raise`.
        max_faults: The most faults in one run.
        jobs: The number of processes that share the runs. Above 1, the program must be picklable.
        **options: More arguments for `Simulation`, other than `faults`.

    Returns:
        If every run passed, a report of `runs`, `faults_planned` and `faults_fired`.

    Raises:
        Counterexample: A run failed. It holds the plan, shrunk to the fewest and mildest faults.
        Nondeterminism: A run failed, but not in the same way when its plan was repeated.
    """
    return search(Trials(program, options), runs, seed, kinds, max_faults, jobs, Progress())


def search(
    trials: Trials,
    runs: int,
    seed: int,
    kinds: Iterable[type[Fault]] | None,
    max_faults: int,
    jobs: int,
    progress: Progress,
    replay: Callable[[FaultPlan, dict[str, Any]], str] | None = None,
) -> Report:
    """`replay` makes the command, from the plan and the options that it needs."""
    _check(trials, runs=(runs, 1), max_faults=(max_faults, 0), jobs=(jobs, 1))
    chosen = DEFAULT_KINDS if kinds is None else checked_kinds(kinds)
    plan, outcome = FaultPlan(seed=seed), trials.learn(seed)
    assert trials.profile is not None
    space = Space(trials.profile, seed, chosen, max_faults)
    report, elsewhere = Report(1, 0, 0), outcome.written_elsewhere
    if outcome.signature is None:
        progress.ran()
        with contextlib.closing(_outcomes(trials, space, runs, jobs)) as outcomes:  # type: ignore[type-var]
            for run, outcome in enumerate(outcomes, 1):
                plan, elsewhere = space.plan(run), elsewhere or outcome.written_elsewhere
                planned, fired = report.faults_planned + len(plan), report.faults_fired
                report = Report(run + 1, planned, fired + outcome.fired)
                if outcome.signature is not None:
                    break
                progress.ran()
    if elsewhere:
        warnings.warn(
            f"a run wrote to {elsewhere}, which the next run would see. Keep a run's files under"
            " tempfile.gettempdir(), or monarch.sim.current().tmp_path.",
            stacklevel=3,
        )
    if outcome.signature is None:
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


def _outcomes(trials: Trials, space: Space, runs: int, jobs: int) -> Iterator[Outcome]:
    """Of runs 1 and up, in order."""
    if jobs == 1:
        yield from _share(trials, space, range(1, runs))
        return
    with contextlib.ExitStack() as stack:
        helpers = []
        for job in range(min(jobs, runs - 1)):
            work = partial(_share, trials, space, range(1 + job, runs, jobs))
            helpers.append(stack.enter_context(contextlib.closing(FreshInterpreter(work, {}))))
        for run in range(runs - 1):
            yield next(helpers[run % jobs])


def _share(trials: Trials, space: Space, runs: range) -> Iterator[Outcome]:
    for run in runs:
        yield dataclasses.replace(trials.run(space.plan(run)), error=None, output="")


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

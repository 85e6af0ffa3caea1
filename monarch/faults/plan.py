"""A whole run's worth of faults."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, overload

from monarch._public import public
from monarch.faults.kinds import AnyFault, Fault, FaultWithError, RandomFailures
from monarch.runtime.settings import parse_seconds


@public("monarch.sim")
@dataclass(frozen=True, init=False, repr=False)
class FaultPlan(Sequence[AnyFault]):
    """A sequence of faults for one run, with the seed and message delays that reproduce it.

    Pass it to `Simulation` as `faults`, or `save` it for the command line's `--faults`. Its `repr`
    can be pasted into a test.

    Args:
        faults: The faults, such as `[Crash({"gpus": 1}, at=5)]`.
        seed: A seed that overrides the Simulation's own.
        schedule: Pairs `(n, seconds)`, each of which delays the nth message that crosses the
            simulated network. A search writes these.

    Raises:
        TypeError: An item of `faults` is not a fault.
        ValueError: The seed or the schedule is malformed.
    """

    faults: tuple[AnyFault, ...]
    seed: int | None
    schedule: tuple[tuple[int, float], ...]
    _may_miss = False
    _is_blind = False  # drawn without a look at the program

    def __init__(
        self,
        faults: Iterable[AnyFault] = (),
        seed: int | None = None,
        schedule: Iterable[tuple[int, float]] = (),
    ) -> None:
        if not isinstance(faults, Iterable) or isinstance(faults, str | bytes):
            hint = (
                "; FaultPlan.load(path) reads a file"
                if isinstance(faults, str | os.PathLike)
                else ""
            )
            raise TypeError(f"faults must be a sequence of faults, not {faults!r}{hint}")
        object.__setattr__(self, "faults", tuple(faults))
        for index, fault in enumerate(self.faults):
            if not isinstance(fault, Fault | RandomFailures) or type(fault) in (
                Fault,
                FaultWithError,
            ):
                raise TypeError(f"faults[{index}] is {fault!r}, not a fault such as Crash(...)")
        if seed is not None and (not isinstance(seed, int) or isinstance(seed, bool)):
            raise ValueError(f"seed must be a whole number, not {seed!r}")
        object.__setattr__(self, "seed", seed)
        object.__setattr__(self, "schedule", tuple(map(_delay, enumerate(schedule))))

    @classmethod
    def _drawn(cls, *fields: Any) -> "FaultPlan":
        """One that a search made up, some of whose faults are bound to miss."""
        plan = cls(*fields)
        object.__setattr__(plan, "_may_miss", True)
        return plan

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan as JSON that every later release can load. See docs/fault-plans.md.

        Args:
            path: The file, which is replaced atomically.

        Raises:
            ValueError: A fault holds an error that would not load again as the same.
            OSError: The file cannot be written.
        """
        from monarch.faults import plan_file

        plan_file.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "FaultPlan":
        """Reads a plan from a JSON file.

        Load only what you trust: this imports and calls the error classes that the plan names.

        Args:
            path: The file.

        Raises:
            ValueError: It is not a valid plan. The text names the line or the field.
            OSError: The file cannot be read.
        """
        from monarch.faults import plan_file

        return plan_file.load(path)

    @overload
    def __getitem__(self, index: int) -> AnyFault: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[AnyFault]: ...

    def __getitem__(self, index: int | slice) -> Any:
        return self.faults[index]

    def __len__(self) -> int:
        return len(self.faults)

    def __repr__(self) -> str:
        seed = "" if self.seed is None else f", seed={self.seed}"
        schedule = f", schedule={list(self.schedule)}" if self.schedule else ""
        return f"FaultPlan({list(self.faults)}{seed}{schedule})"


def _delay(numbered: tuple[int, Any]) -> tuple[int, float]:
    index, entry = numbered
    try:
        n, seconds = entry
        if type(n) is int and n >= 1:
            return n, float(parse_seconds(seconds))
    except (TypeError, ValueError):
        pass
    raise ValueError(f"schedule[{index}] must be a message number and seconds, not {entry!r}")

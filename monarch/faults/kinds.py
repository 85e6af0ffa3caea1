"""The faults and their triggers. Each `repr` can be pasted into a test."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from pathlib import PurePath
from typing import Any

from monarch._public import public
from monarch.runtime.settings import parse_seconds


class Coordinates(Mapping[str, int]):
    """A frozen dict."""

    def __init__(self, coordinates: Mapping[str, int]) -> None:
        self._coordinates = dict(coordinates)

    def __getitem__(self, label: str) -> int:
        return self._coordinates[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._coordinates)

    def __len__(self) -> int:
        return len(self._coordinates)

    def __hash__(self) -> int:
        return hash(frozenset(self.items()))

    def __repr__(self) -> str:
        return repr(self._coordinates)


class FieldError(ValueError):
    def __init__(self, owner: object, name: str, problem: str) -> None:
        super().__init__(f"{type(owner).__name__}: {name} {problem}")
        self.field = name
        self.problem = problem


class _Value:
    def __repr__(self) -> str:
        shown = [
            f"{f.name}={self._show(f.name)}"
            for f in sorted(dataclasses.fields(self), key=lambda f: f.kw_only is True)  # type: ignore[arg-type]
            if f.init and getattr(self, f.name) != f.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _show(self, name: str) -> str:
        return repr(getattr(self, name))

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise FieldError(self, name, f"must be {expected}, not {getattr(self, name)!r}")

    def _require_count(self, name: str, least: int) -> None:
        self._require(
            name, _is_count(getattr(self, name), least), f"a whole number from {least} up"
        )

    def _to_seconds(self, name: str, expected: str = 'seconds, such as 1.5 or "2m"') -> None:
        if (value := getattr(self, name)) is not None:
            try:
                object.__setattr__(self, name, float(parse_seconds(value)))
            except ValueError:
                self._require(name, False, expected)


def _is_count(value: object, least: int = 0) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class InCall(_Value):
    """A trigger for a fault's `at`: the fault strikes while its target is inside a call of one
    endpoint.

    It strikes where the call pauses: at a sleep, a wait, or a file operation under the temporary
    folder. If the call gets to its end first, the fault strikes there, before the reply.

    Args:
        endpoint: The endpoint's name.
        n: Which of the target's calls of it, from 1. The count goes on across replacements.
        after: How many of the call's pauses to let pass first.
    """

    endpoint: str
    n: int = 1
    after: int = 0

    def __post_init__(self) -> None:
        named = isinstance(self.endpoint, str) and self.endpoint.isidentifier()
        self._require("endpoint", named, "an endpoint's name")
        self._require_count("n", 1)
        self._require_count("after", 0)


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class AtMessage(_Value):
    """A trigger for a fault's `at`: the fault strikes as the run's `n`th call reaches an actor.

    Args:
        n: Which call, from 1, counting those to every actor.
    """

    n: int

    def __post_init__(self) -> None:
        self._require_count("n", 1)


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class AtStep(_Value):
    """A trigger for a fault's `at`: the fault strikes as its target ends a torch optimizer's step.

    Args:
        n: Which of the target's steps, from 1. The count goes on across restarts.
    """

    n: int

    def __post_init__(self) -> None:
        self._require_count("n", 1)


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class AtCollective(_Value):
    """A trigger for a fault's `at`: the fault strikes as its target calls a collective function of
    `torch.distributed`, such as `all_reduce` or `barrier`, and before it takes part.

    Args:
        n: Which of the target's calls of them, from 1. The count goes on across restarts.
    """

    n: int

    def __post_init__(self) -> None:
        self._require_count("n", 1)


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class AtWrite(_Value):
    """A trigger for a fault's `at`: the fault strikes just before its target changes a file in the
    temporary or scratch folder.

    Each write that leaves Python's buffer is a change, or two if it is over 4 KiB. So is a rename,
    a removal, a `mkdir` or an `fsync`.

    Args:
        pattern: A glob that the end of the path must match, such as "*.pt" or "step-*/model.pt".
        n: Which of the target's changes to such paths, from 1. The count goes on across restarts.
    """

    pattern: str
    n: int = 1

    def __post_init__(self) -> None:
        valid = isinstance(self.pattern, str) and bool(PurePath(self.pattern).parts)
        self._require("pattern", valid, 'a glob, such as "*.pt"')
        self._require_count("n", 1)


Moment = AtStep | AtCollective | AtWrite
Trigger = float | InCall | AtMessage | Moment | None


@dataclass(frozen=True, repr=False)
class Fault(_Value):
    """The base class of faults, which says whom a fault strikes and when.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """

    on: Mapping[str, int]
    at: Trigger = None
    _: KW_ONLY
    mesh: str | int | None = None

    def __post_init__(self) -> None:
        valid = isinstance(self.on, Mapping) and all(
            isinstance(label, str) and _is_count(index) for label, index in self.on.items()
        )
        self._require("on", valid, 'coordinates, such as {"gpus": 1}')
        object.__setattr__(self, "on", Coordinates(self.on))
        if not isinstance(self.at, InCall | AtMessage | Moment):
            self._to_seconds("at", 'seconds (such as 1.5 or "2m") or a trigger such as InCall')
        named = self.mesh is None or isinstance(self.mesh, str) or _is_count(self.mesh)
        self._require("mesh", named, "a proc mesh's name or creation index")
        if hasattr(self, "duration"):
            self._to_seconds("duration")


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Crash(Fault):
    """A fault that kills procs, as SIGKILL does. Their deaths are noticed at once.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class HostLoss(Fault):
    """A fault that makes the hosts of some procs vanish without a word, as in a power cut.

    The loss is noticed within the `host_liveness_timeout` setting. It cannot strike the
    controller's own host.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        duration: The seconds after which the machines answer again, with nothing running on them.
            None is never.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """

    duration: float | None = None


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Hang(Fault):
    """A fault that freezes procs, as SIGSTOP does. Calls to them wait, and nothing fails.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        duration: How many seconds it lasts. None is for ever.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """

    duration: float | None = None


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Partition(Fault):
    """A fault that cuts the hosts of some procs off from the rest of the network.

    Traffic is held until it ends. If it outlasts the `host_liveness_timeout` setting, those hosts
    are declared lost. It cannot strike the controller's own host.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        duration: How many seconds it lasts. None is for ever.
        one_way: Whether only what those hosts send is held.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """

    duration: float | None = None
    one_way: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("one_way", isinstance(self.one_way, bool), "true or false")


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Disconnect(Fault):
    """A fault that resets the connections of some procs, with data in flight.

    The runtime reconnects and resends, so a program should see only a delay.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Slow(Fault):
    """A fault that makes some procs stragglers, whose calls take `factor` times as long.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        factor: A number of at least 1, which must be given. In a simulation it multiplies
            `call_time` and the procs' sleeps.
        duration: How many seconds it lasts. None is for ever.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """

    factor: float = None  # type: ignore[assignment]  # required, though it follows a default
    duration: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        valid = isinstance(self.factor, int | float) and 1 <= self.factor < math.inf
        self._require("factor", valid and self.factor is not True, "a number of at least 1")


@dataclass(frozen=True, repr=False)
class FaultWithError(Fault):
    error: Exception | None = field(default=None, compare=False)
    _error_key: object = field(default=None, init=False)  # exceptions compare by identity

    def __post_init__(self) -> None:
        super().__post_init__()
        error: Any = self.error
        if isinstance(error, type) and issubclass(error, Exception):
            object.__setattr__(self, "error", error := error())
        self._require("error", error is None or isinstance(error, Exception), "an Exception")
        object.__setattr__(self, "_error_key", error and (type(error), str(error)))


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Raise(FaultWithError):
    """A fault that makes the next call on each of some procs raise an exception.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        error: The exception, or its class. By default it is an error for running out of GPU memory.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class Preempt(Fault):
    """A fault that gives procs notice, as a scheduler does: SIGTERM, and SIGKILL after a while.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        grace: The seconds between the two signals.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """

    grace: float = 30.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("grace", self.grace is not None, 'seconds, such as 1.5 or "2m"')
        self._to_seconds("grace")


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class DiskError(FaultWithError):
    """A fault that fails the next write by each of some procs, in the temporary or scratch folder.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        error: The exception, or its class. By default it is the `OSError` of a full disk.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class BadGradient(Fault):
    """A fault that leaves a NaN in a gradient of the next backward pass on each of some procs.

    It appears as the gradient is computed, so DDP and FSDP pass it on to the other ranks.

    Args:
        on: The coordinates of the procs to strike, such as `{"gpus": 1}`. A dimension that is left
            out means all of it.
        at: When to strike: seconds from the start (or text such as "2m"), or a trigger such as
            `InCall` or `AtStep`. None is at once.
        mesh: The proc mesh's name, or its index in order of creation. By default it is the newest
            running one that has those coordinates.
    """


KINDS: tuple[type[Fault], ...] = (
    *(Crash, HostLoss, Hang, Partition, Disconnect, Slow, Raise),
    *(Preempt, DiskError, BadGradient),
)
WHOLE_HOST = (HostLoss, Partition)


def checked_kinds(kinds: Iterable[type[Fault]]) -> tuple[type[Fault], ...]:
    chosen = tuple(kinds) if isinstance(kinds, Iterable) else ()
    if not chosen or not all(kind in KINDS for kind in chosen):
        names = ", ".join(kind.__name__ for kind in KINDS)
        raise ValueError(f"kinds must be a sequence of one or more of {names}; got {kinds!r}")
    return tuple(kind for kind in KINDS if kind in chosen)


@public("monarch.sim")
@dataclass(frozen=True, repr=False)
class RandomFailures(_Value):
    """A source of faults that strike at random times throughout a run, each on one running proc.

    Args:
        mtbf: The mean time between failures over the whole job, in seconds or as text like "24h".
        kinds: The classes of fault to choose among.
    """

    mtbf: float
    kinds: tuple[type[Fault], ...] = (Crash,)

    def __post_init__(self) -> None:
        self._to_seconds("mtbf")
        self._require("mtbf", bool(self.mtbf), "above 0")
        try:
            object.__setattr__(self, "kinds", checked_kinds(self.kinds))
        except ValueError as error:
            raise FieldError(self, "kinds", str(error).removeprefix("kinds ")) from None

    def _show(self, name: str) -> str:
        if name == "kinds":
            return f"({', '.join(kind.__name__ for kind in self.kinds)},)"
        return super()._show(name)


AnyFault = Fault | RandomFailures


def make_fault(
    kind: type[Fault],
    on: Mapping[str, int],
    at: Trigger,
    duration: float,
    factor: float = 10.0,
    one_way: bool = False,
    mesh: str | int | None = None,
) -> Fault:
    """A fault of any kind, from whichever of these it takes. All end but HostLoss."""
    takes = {f.name for f in dataclasses.fields(kind)} - (
        {"duration"} if kind is HostLoss else set()
    )
    options: dict[str, Any] = {"duration": duration, "factor": factor, "one_way": one_way}
    options["grace"] = duration
    return kind(on, at, mesh=mesh, **{name: options[name] for name in options if name in takes})

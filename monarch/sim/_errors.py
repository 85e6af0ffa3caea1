"""What a simulation raises in its controller."""

from typing import Any

from monarch._public import public
from monarch.runtime.errors import MeshFailure


@public("monarch.sim")
class Deadlock(Exception):
    """The error that a simulated controller gets when it is waiting and nothing can ever happen
    again. Its text says who waits for what.
    """


@public("monarch.sim")
class UnhandledFailure(BaseException):
    """The error that a simulated controller gets when a mesh that it owns fails and nothing handles
    that. A real controller would get KeyboardInterrupt.

    Like KeyboardInterrupt, it passes through `except Exception` in the program. Once it has left
    its Simulation, it is an Exception too.

    Attributes:
        failure: The `MeshFailure`, which says what failed and why.
    """

    def __init__(self, failure: MeshFailure) -> None:
        super().__init__(failure)
        self.failure = failure

    def __str__(self) -> str:
        return self.failure.report()


class Abandoned(BaseException):
    """Gets out of a controller that keeps swallowing `reason`, which then takes its place."""

    def __init__(self, reason: Exception) -> None:
        super().__init__(reason)
        self.reason = reason


@public("monarch.sim")
class Nondeterminism(AssertionError):
    """The error that `check_determinism` and `explore` raise when two runs with the same seed and
    faults differ.
    """


@public("monarch.sim")
class _UnhandledFailureError(UnhandledFailure, Exception):
    """An UnhandledFailure that has left its Simulation. It goes by the name of its base."""

    def __reduce__(self) -> tuple[Any, ...]:
        # By that name, pickle would find the base class and refuse.
        return _as_exception, (self.failure,), vars(self)


_UnhandledFailureError.__name__ = _UnhandledFailureError.__qualname__ = "UnhandledFailure"


def _as_exception(failure: MeshFailure) -> Exception:
    return _UnhandledFailureError(failure)


def raise_as_exception(error: BaseException | None) -> None:
    """Hypothesis, for one, shrinks only what is an Exception. Returns if `error` will do."""
    if isinstance(error, Abandoned):
        raise error.reason from None
    if isinstance(error, UnhandledFailure) and not isinstance(error, Exception):
        raise _as_exception(error.failure).with_traceback(error.__traceback__) from None

"""What a simulation raises in its controller."""

from monarch.runtime.errors import MeshFailure


class Deadlock(Exception):
    """The controller is waiting, and nothing can ever happen again."""


class UnhandledFailure(BaseException):
    """Raised where a real controller would get KeyboardInterrupt for an unhandled fault.

    Like that, it passes `except Exception`. Once out of its Simulation, it is an Exception too.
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


class Nondeterminism(AssertionError):
    """Two runs that should have been the same were not."""


class _UnhandledFailureError(UnhandledFailure, Exception):
    pass


_UnhandledFailureError.__name__ = "UnhandledFailure"


def raise_as_exception(error: BaseException | None) -> None:
    """Hypothesis, for one, shrinks only what is an Exception. Returns if `error` will do."""
    if isinstance(error, Abandoned):
        raise error.reason from None
    if isinstance(error, UnhandledFailure) and not isinstance(error, Exception):
        raise _UnhandledFailureError(error.failure).with_traceback(error.__traceback__) from None

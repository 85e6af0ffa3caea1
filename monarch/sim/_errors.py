"""What a simulation raises in its controller."""

from monarch.runtime.errors import MeshFailure


class Deadlock(Exception):
    """The controller is waiting, and nothing can ever happen again."""


class UnhandledFailure(Exception):
    """Raised where a real controller would get KeyboardInterrupt for an unhandled fault."""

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

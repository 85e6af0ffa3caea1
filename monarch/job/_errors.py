"""How jobs speak to their user."""

from monarch.runtime.util import report


class JobError(RuntimeError):
    """The error raised when a job cannot be started, reached, ended or loaded."""


def say(text: str) -> None:
    report(f"monarch: {text}")

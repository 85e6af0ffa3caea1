"""How jobs speak to their user."""

from monarch._public import public
from monarch.runtime.util import report


@public("monarch.job")
class JobError(RuntimeError):
    """The error raised when a job cannot be started, reached, ended or loaded."""


def say(text: str) -> None:
    report(f"monarch: {text}")

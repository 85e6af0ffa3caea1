"""How jobs speak to their user."""

from monarch.runtime.util import report


class JobError(RuntimeError):
    """A job could not be started, reached, ended or loaded. The text gives the reason."""


def say(text: str) -> None:
    report(f"monarch: {text}")

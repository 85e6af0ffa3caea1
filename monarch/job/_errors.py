"""How jobs speak to their user."""

from monarch._public import public
from monarch.runtime.util import printable, report


@public("monarch.job")
class JobError(RuntimeError):
    """The error raised when a job cannot be started, reached, ended or loaded."""

    def __str__(self) -> str:
        return printable(super().__str__())  # it quotes files, and the output of other programs


def say(text: str) -> None:
    report(f"monarch: {text}")

"""An argument that can be given under either of two names."""

from typing import TypeVar

T = TypeVar("T")


def either(function: str, **given: T | None) -> T:
    """The value of the one name in `given` that is not None."""
    values = [value for value in given.values() if value is not None]
    if len(values) != 1:
        ours, other = given
        problem = "got both" if values else "needs one of"
        raise TypeError(f"{function}() {problem} {ours} and {other}, which name one argument")
    return values[0]

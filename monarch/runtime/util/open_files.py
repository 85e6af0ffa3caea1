"""Words for running out of descriptors, which otherwise looks like the death of a peer."""

import contextlib
import errno
import os
import resource
from collections.abc import Iterator
from typing import Final

RAN_OUT: Final = "ran out of open files"  # in every explanation, wherever it is passed on to
SYSTEM_WIDE: Final = 0  # in place of a process's limit


def limit_met(error: BaseException) -> int | None:
    """None for any other error."""
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.EMFILE:
        return resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return SYSTEM_WIDE if code == errno.ENFILE else None


def explain(who: str, limit: int) -> str:
    if limit == SYSTEM_WIDE:
        return (
            f"{who} {RAN_OUT}, at the limit of its whole machine."
            " Raise that (sysctl fs.file-max), or run less there"
        )
    return (
        f"{who} {RAN_OUT}, at its limit of {limit}. Raise the limit before starting it"
        " (ulimit -n, or LimitNOFILE under systemd), or use fewer procs and files"
    )


def shortage(error: BaseException) -> str:
    """Empty for any other error."""
    limit = limit_met(error)
    if limit is None:
        return ""
    return explain(f"process {os.getpid()} on {os.uname().nodename}", limit)


def require(count: int) -> None:
    """OSError unless so many more can be opened. For a step that would not fail cleanly."""
    with contextlib.ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if why := shortage(error):
            raise OSError(error.errno, why).with_traceback(error.__traceback__) from None
        raise

"""The frames of a parked rank, as the debugger shows them."""

import dis
from types import FrameType

from monarch.runtime.util import author_of


def stack_of(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def first_of_users(frames: list[FrameType]) -> int:
    for index, frame in enumerate(frames):
        starts_the_process = index == 0 and frame.f_code.co_name == "<module>"
        if author_of(frame.f_code.co_filename).is_program and not starts_the_process:
            return index
    return len(frames)


def is_suspending(frame: FrameType) -> bool:
    """Tracing reports an `await` that waits as a return too."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")

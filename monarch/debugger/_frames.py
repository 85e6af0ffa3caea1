"""Which frames are the user's."""

import dis
import sysconfig
from pathlib import Path
from types import FrameType
from typing import Final

_OURS: Final = f"{Path(__file__).parent.parent}/"
_STANDARD_LIBRARY: Final = (f"{sysconfig.get_path('stdlib')}/", "<frozen")


def stack_of(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def first_of_users(frames: list[FrameType]) -> int:
    for index, frame in enumerate(frames):
        path = frame.f_code.co_filename
        is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
        starts_the_process = index == 0 and frame.f_code.co_name == "<module>"
        if not (is_standard or starts_the_process or path.startswith(_OURS)):
            return index
    return len(frames)


def is_suspending(frame: FrameType) -> bool:
    """Tracing reports an `await` that waits as a return too."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in ("YIELD_VALUE", "RESUME")

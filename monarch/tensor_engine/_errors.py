"""How an op or a rank fails, as the controller is told."""

import re
import traceback
from traceback import FrameSummary
from typing import Any

from monarch._public import public
from monarch.runtime.errors import headline, safe_str
from monarch.runtime.util import printable


@public("monarch")
class RemoteException(Exception):
    """Raised when you fetch a value that depends on an op that raised on some rank. The engine goes
    on, and other values are unharmed.

    Attributes:
        seq: The op's number, in the order of issue.
        exception: What the op raised.
        controller_frames: Where the script issued the op, outermost first.
        worker_frames: Where it raised on the rank, outermost first.
        source_actor_id: The id of the engine's actor on that rank.
        rank: The rank on which it raised.
        message: The first line of this error's text.
    """

    def __init__(
        self,
        seq: int,
        exception: BaseException,
        controller_frames: list[FrameSummary],
        worker_frames: list[FrameSummary],
        source_actor_id: str,
        rank: int,
    ) -> None:
        super().__init__(seq, exception, controller_frames, worker_frames, source_actor_id, rank)
        self.seq = seq
        self.exception = exception
        self.controller_frames = controller_frames
        self.worker_frames = worker_frames
        self.source_actor_id = source_actor_id
        self.rank = rank
        self.message = f"A remote function has failed asynchronously on rank {rank}."

    @property
    def worker_error_string(self) -> str:
        """The rank's traceback as text, which ends with the original exception and its notes."""
        headline = f"{type(self.exception).__name__}: {safe_str(self.exception)}"
        notes = getattr(self.exception, "__notes__", ())
        return "\n".join([_format(self.worker_frames) + headline, *notes])

    def __str__(self) -> str:
        return printable(
            f"{self.message}\nThe controller issued it here (most recent call last):\n"
            f"{_format(self.controller_frames)}On the worker (most recent call last):\n"
            f"{self.worker_error_string}"
        )


@public("monarch")
class DeviceException(Exception):
    """Raised when a worker of a tensor mesh has died, cannot be reached, could not take part in a
    collective, or had a GPU kernel fail. All Tensors of its engine are lost, and every later wait
    on it raises this too.

    Attributes:
        exception: The error that says how the worker ended.
        frames: Frames of the worker's stack, which may be empty.
        source_actor_id: The id of the engine's actor on that rank.
        message: The start of this error's text.
    """

    def __init__(
        self, exception: BaseException, frames: list[Any], source_actor_id: str, message: str
    ) -> None:
        super().__init__(exception, frames, source_actor_id, message)
        self.exception = exception
        self.frames = frames
        self.source_actor_id = source_actor_id
        self.message = message

    def __str__(self) -> str:
        return printable(f"{self.message}\n{_format(self.frames)}{safe_str(self.exception)}")


def describe_ruin(error: BaseException, seq: int) -> str:
    """Why a proc ends when a kernel has failed. `seq` is the command that met it, or else 0."""
    return (
        f"its GPU failed{f' by command {seq}' * bool(seq)}, and its process cannot use it again:"
        f" {headline(error)}. An index out of range is the usual cause. CUDA reports errors late,"
        " so to find the op, start the procs with CUDA_LAUNCH_BLOCKING=1 in their environment"
    )


def seq_of_ruin(summary: str) -> int:
    found = re.match(r"its GPU failed by command (\d+)", summary)
    return int(found[1]) if found else 0


def _format(frames: list[FrameSummary]) -> str:
    return "".join(traceback.format_list(frames))

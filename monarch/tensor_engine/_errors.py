"""How an op or a worker fails, as the controller is told."""

import traceback
from traceback import FrameSummary
from typing import Any

from monarch.runtime.errors import safe_str
from monarch.runtime.util import printable


class RemoteException(Exception):
    """An op raised `exception` on some rank, and the value fetched depends on that op."""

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
        headline = f"{type(self.exception).__name__}: {safe_str(self.exception)}"
        notes = getattr(self.exception, "__notes__", ())
        return "\n".join([_format(self.worker_frames) + headline, *notes])

    def __str__(self) -> str:
        return printable(
            f"{self.message}\nThe controller issued it here (most recent call last):\n"
            f"{_format(self.controller_frames)}On the worker (most recent call last):\n"
            f"{self.worker_error_string}"
        )


class DeviceException(Exception):
    """A worker has crashed or cannot be reached, and so its engine can do no more."""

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


def _format(frames: list[FrameSummary]) -> str:
    return "".join(traceback.format_list(frames))

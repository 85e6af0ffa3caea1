"""Several transfers as one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from monarch._public import public
from monarch.rdma._buffer import DEFAULT_TIMEOUT_S, RDMABuffer
from monarch.rdma._regions import memory_of
from monarch.rdma._transfers import check_timeout
from monarch.runtime.proc import Future, Mapped, all_done, context, resolved

T = TypeVar("T")


def together(
    started: Sequence[tuple[RDMABuffer, Future[Any]]], result: Callable[[list[Any]], T]
) -> Future[T]:
    """Waits for all, so that none still touches memory, and then raises the first error."""
    if not started:
        return resolved(context.threads(), result([]))
    proc = context.speaker(started[0][0]._home).proc
    futures = [future for _, future in started]
    with proc.mailbox.lock:
        done = all_done(proc.backend, f"{len(futures)} RDMA transfers", futures)

    def finish(_: object) -> T:
        for future in futures:
            future.exception()  # a staged read is stored as it is waited on
        return result([future.get() for future in futures])

    return Mapped(done, finish)


@public("monarch.rdma")
class RDMAAction:
    """A batch of reads and writes of `RDMABuffer`s, which `submit` starts together.

    Each step is checked as it is added. The steps run in no set order, and the batch can be
    submitted many times.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[RDMABuffer, Callable[[float | None], Future[Any]]]] = []

    def read_remote(self, dst: object, src: RDMABuffer) -> Self:
        """Adds a step that does `src.read_into(dst)`, and returns this batch.

        Args:
            dst: The local tensor, array or buffer to fill.
            src: The buffer to read.

        Raises:
            ValueError: `dst` is read-only or not contiguous, or `src` is of another job than the
                earlier steps.
        """
        plan = self._accept(src)._plan_read(memory_of(dst, "dst"), None)
        self._steps.append((src, partial(src._read, *plan)))
        return self

    def write_remote(self, dst: RDMABuffer, src: object) -> Self:
        """Adds a step that does `dst.write_from(src)`, and returns this batch.

        Args:
            dst: The buffer to write to.
            src: The local tensor, array or buffer to copy.

        Raises:
            ValueError: `src` does not fit or is not contiguous, or `dst` is read-only or of another
                job than the earlier steps.
        """
        plan = self._accept(dst)._plan_write(memory_of(src, "src"), 0)
        self._steps.append((dst, partial(dst._write, *plan)))
        return self

    def submit(self, *, timeout: float | None = DEFAULT_TIMEOUT_S) -> Future[None]:
        """Starts every step of the batch.

        Args:
            timeout: The most seconds that each step may take, or None for no limit.

        Returns:
            A Future that resolves when every step is over, and only then raises the first error.
        """
        check_timeout(timeout)
        return together([(buffer, step(timeout)) for buffer, step in self._steps], lambda _: None)

    def _accept(self, buffer: RDMABuffer) -> RDMABuffer:
        if not isinstance(buffer, RDMABuffer):
            raise TypeError(f"expected an RDMABuffer, not {type(buffer).__name__}")
        if self._steps and buffer._home.job != self._steps[0][0]._home.job:
            raise ValueError("the buffers of one RDMAAction must belong to one job")
        return buffer

"""`RDMABuffer`: a picklable handle to live memory."""

import operator
from typing import Any

from monarch._public import public
from monarch.actor import _backend_choice
from monarch.rdma._regions import Memory, memory_of
from monarch.rdma._requests import Handle, dropped_error
from monarch.rdma._transfers import Transfers, check_timeout
from monarch.runtime.proc import Future, Proc, context, failed

DEFAULT_TIMEOUT_S = 60.0


@public("monarch.rdma")
class RDMABuffer:
    """A handle to memory of the actor that makes it, its owner. Send it to other actors, and they
    can read and write that memory while the owner is busy.

    The memory stays alive until `drop()`, or until the owner ends. Nothing locks it.

    A transfer copies raw bytes and starts at once; leave its local memory alone until its Future
    resolves. That Future raises `RuntimeError` if the buffer was dropped, `SupervisionError` if the
    owner has ended, and `TimeoutError` if a transfer by the "tcp" route ran out of time. A timeout
    does not interrupt the other routes. See docs/rdma.md.

    Args:
        data: A contiguous tensor, numpy array or other buffer, of any shape and dtype. A CPU
            tensor's storage may move to shared memory, and can no longer be resized.

    Raises:
        ValueError: It is not contiguous, holds Python objects, or is a sparse, meta or quantized
            tensor.
    """

    _dropped: Future[None] | None = None

    def __init__(self, data: object) -> None:
        self._lend(memory_of(data, "an RDMABuffer's data"))

    @property
    def owner(self) -> str:
        """The id of the actor whose memory this is."""
        return self._handle.owner

    @property
    def backend(self) -> str:
        """The route that the caller's transfers take to this buffer.

        It is "shm" (shared memory), "cma" (the kernel copies between processes) or "tcp"
        (messages).
        """
        return self._transfers().route(self._handle)

    def size(self) -> int:
        """Returns the size of the buffer in bytes."""
        return self._handle.size

    def read_into(
        self, dst: object, offset: int | None = None, timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> Future[int]:
        """Copies bytes from the buffer into local memory.

        Args:
            dst: The contiguous tensor, array or buffer to fill.
            offset: The byte of the buffer at which to begin. With None it begins at 0, and `dst`
                may be larger than the buffer, in which case only its start is filled.
            timeout: The most seconds that it may take, or None for no limit.

        Returns:
            A Future of the number of bytes read.

        Raises:
            ValueError: `dst` is read-only or not contiguous, or the range is outside the buffer.
        """
        return self._read(*self._plan_read(memory_of(dst, "dst"), offset), timeout)

    def write_from(
        self, src: object, offset: int = 0, timeout: float | None = DEFAULT_TIMEOUT_S
    ) -> Future[None]:
        """Copies local memory into the buffer. `write` is another name for this method.

        Args:
            src: The contiguous tensor, array or buffer to copy, all of which must fit.
            offset: The byte of the buffer at which to begin.
            timeout: The most seconds that it may take, or None for no limit.

        Returns:
            A Future that resolves when the bytes are in the owner's memory.

        Raises:
            ValueError: The buffer is read-only, `src` is not contiguous, or it does not fit.
        """
        return self._write(*self._plan_write(memory_of(src, "src"), offset), timeout)

    write = write_from

    def drop(self) -> Future[None]:
        """Releases the memory, so that transfers through any copy of this handle fail.

        Returns:
            A Future. Once it has resolved, no transfer touches the memory.
        """
        if self._dropped is None:
            self._dropped = self._transfers().drop(self._handle)
        return self._dropped

    def __repr__(self) -> str:
        return f"<RDMABuffer of {self._handle.size} bytes owned by {self._handle.description}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._home.job, self._handle)

    def _lend(self, memory: Memory) -> None:
        owner = _backend_choice.latest()
        self._home: Proc = owner.proc
        self._handle: Handle = self._transfers().lend(owner, memory)

    def _transfers(self) -> Transfers:
        return context.speaker(self._home).proc.feature(Transfers)

    def _plan_read(self, dst: Memory, offset: int | None) -> tuple[Memory, int, int]:
        if not dst.writable:
            raise ValueError("dst is read-only")
        size = min(dst.size, self._handle.size) if offset is None else dst.size
        return dst, self._checked(0 if offset is None else offset, size), size

    def _plan_write(self, src: Memory, offset: int) -> tuple[Memory, int]:
        if not self._handle.writable:
            raise ValueError(f"{self._handle} is read-only")
        return src, self._checked(offset, src.size)

    def _checked(self, offset: int, size: int) -> int:
        if not hasattr(offset, "__index__"):
            raise TypeError(f"offset must be a whole number of bytes, not {offset!r}")
        offset = operator.index(offset)
        if offset < 0:
            raise ValueError(f"offset must not be negative; got {offset}")
        if offset + size > self._handle.size:
            raise ValueError(f"{size} bytes at offset {offset} do not fit in {self._handle}")
        return offset

    def _read(self, dst: Memory, offset: int, size: int, timeout: float | None) -> Future[int]:
        check_timeout(timeout)
        if self._dropped is not None:
            return failed(self._home.backend, dropped_error(self._handle))
        return self._transfers().read(self._handle, offset, size, dst, timeout)

    def _write(self, src: Memory, offset: int, timeout: float | None) -> Future[None]:
        check_timeout(timeout)
        if self._dropped is not None:
            return failed(self._home.backend, dropped_error(self._handle))
        return self._transfers().write(self._handle, offset, src, timeout)


def lend(memory: Memory) -> RDMABuffer:
    buffer = RDMABuffer.__new__(RDMABuffer)
    buffer._lend(memory)
    return buffer


def _receive(job: str, handle: Handle) -> RDMABuffer:
    buffer = RDMABuffer.__new__(RDMABuffer)
    buffer._home, buffer._handle = context.receiving_proc(job, str(handle), [handle.proc]), handle
    return buffer

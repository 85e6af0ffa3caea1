"""A user's tensor, array or buffer, seen as bytes."""

import contextlib
import os
import re
import resource
import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from monarch.runtime.util import Buffer, address_of, linux, view_of


class Memory(ABC):
    size: int
    writable = True
    staged = False
    on_gpu = False

    @abstractmethod
    def load(self, offset: int, size: int) -> memoryview:
        """The live bytes; or, if `staged`, a copy."""

    def store(self, offset: int, data: Buffer) -> None:
        self.load(offset, len(data))[:] = data

    def share(self) -> tuple[int, int] | None:
        return None

    @abstractmethod
    def pin(self) -> int | None: ...

    def hold_in_place(self) -> None:  # noqa: B027
        """Others now know its address."""


class _Exported(Memory):
    """Anything with the buffer protocol. While it is exported, it cannot be resized."""

    def __init__(self, view: memoryview) -> None:
        self._view = view.cast("B") if view.nbytes else memoryview(bytearray())
        self.size = view.nbytes
        self.writable = not view.readonly

    def load(self, offset: int, size: int) -> memoryview:
        return self._view[offset : offset + size]

    def pin(self) -> int:
        return address_of(self._view)


class _HostTensor(Memory):
    """Holds the storage, whose address can change, so it is looked up at each use."""

    def __init__(self, tensor: Any) -> None:
        self._storage = tensor.untyped_storage()
        self._start = tensor.storage_offset() * tensor.element_size()
        self._is_exported = tensor._use_count() > 1  # through DLPack, perhaps
        self.size = tensor.nbytes

    def load(self, offset: int, size: int) -> memoryview:
        assert 0 <= offset <= self.size - size
        if not size:
            return memoryview(bytearray())
        if self._storage.nbytes() < self._start + self.size:
            raise RuntimeError("the tensor's storage has been freed or made smaller")
        return view_of(self._storage.data_ptr() + self._start + offset, size, self._storage)

    def share(self) -> tuple[int, int] | None:
        storage = self._storage
        if not storage.is_shared() and not self._is_exported and self._can_move():
            self._move()
        if storage.is_shared() and self.pin() is not None:
            with contextlib.suppress(RuntimeError):  # it is shared, but by name
                if (descriptor := storage._get_shared_fd()) >= 0:
                    return descriptor, self._start
        return None

    def pin(self) -> int | None:
        if self._storage.resizable():
            # Torch's only way to forbid a resize is to have lent the storage to numpy.
            with contextlib.suppress(RuntimeError):
                self._as_bytes().numpy()
        return None if self._storage.resizable() else address_of(self.load(0, self.size))

    def hold_in_place(self) -> None:
        holders = vars(self._storage).setdefault("_monarch_holders", weakref.WeakSet())
        holders.add(self)
        # Even a pinned storage moves for `share_memory_()`.
        for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
            setattr(
                self._storage, name, partial(_share_unless_held, weakref.ref(self._storage), name)
            )

    def _as_bytes(self) -> Any:
        torch = sys.modules["torch"]
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage)

    def _can_move(self) -> bool:
        # One that is not resizable has an alias that torch could not take along.
        storage = self._storage
        return (
            hasattr(storage, "_swap_data_ptr_") and storage.resizable() and not storage.is_pinned()
        )

    def _move(self) -> None:
        """In place, so that all its views follow. Without room, it stays where it is."""
        storage = self._storage
        with contextlib.suppress(OSError, RuntimeError):
            descriptor = linux.memfd_create("monarch-tensor")
            try:
                # Each segment holds a descriptor, and the user's files must not run short.
                if descriptor < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
                    os.posix_fallocate(descriptor, 0, storage.nbytes())  # or a SIGBUS comes later
                    shared = type(storage)._new_shared_fd_cpu(descriptor, storage.nbytes())
                    storage._swap_data_ptr_(shared.copy_(storage))
            finally:
                os.close(descriptor)


def _share_unless_held(reference: Callable[[], Any], name: str, *args: Any) -> Any:
    storage = reference()
    if storage._monarch_holders and not storage.is_shared():
        raise RuntimeError(
            "this tensor cannot move to shared memory until its RDMABuffer is dropped"
        )
    return getattr(type(storage), name)(storage, *args)


class _StagedTensor(Memory):
    """On a GPU, or with gaps: its bytes are those of a contiguous copy on the host."""

    staged = True

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor.detach()
        self.size = tensor.nbytes
        self.on_gpu = not tensor.is_cpu
        self.writable = all(s or n <= 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True))

    def load(self, offset: int, size: int) -> memoryview:
        return _HostTensor(self._bytes()[offset : offset + size].cpu()).load(0, size)

    def store(self, offset: int, data: Buffer) -> None:
        if not data:
            return
        torch = sys.modules["torch"]
        with torch.inference_mode(self._tensor.is_inference()):
            whole = self._bytes()
            source = torch.frombuffer(view_of(address_of(data), len(data), data), dtype=torch.uint8)
            whole[offset : offset + len(data)].copy_(source)
            if whole.data_ptr() != self._tensor.data_ptr():
                self._tensor.copy_(whole.view(self._tensor.dtype).view(self._tensor.shape))

    def pin(self) -> None:
        return None

    def _bytes(self) -> Any:
        dense = self._tensor.resolve_conj().resolve_neg().contiguous()
        return dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8)


def is_tensor(data: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def memory_of(data: Any, what: str, any_strides: bool = False) -> Memory:
    if is_tensor(data):
        return _of_tensor(data, what, any_strides)
    if hasattr(data, "__array_interface__") and hasattr(data, "flags"):
        if data.dtype.hasobject:
            raise ValueError(f"{what} holds Python objects, whose bytes mean nothing elsewhere")
        if data.flags.c_contiguous:
            data = data.reshape(-1).view("u1")  # some dtypes have no buffer format
    try:
        view = memoryview(data)
    except TypeError:
        kind = type(data).__name__
        raise ValueError(f"{what} must be a tensor, an array or a buffer, not {kind}") from None
    if not view.c_contiguous:
        raise ValueError(f"{what} must be contiguous; it has strides {view.strides}")
    if "O" in re.sub(":[^:]*:", "", view.format):  # less the names of fields
        raise ValueError(f"{what} holds Python objects, whose bytes mean nothing elsewhere")
    return _Exported(view)


def require_plain(tensor: Any, what: str) -> None:
    torch = sys.modules["torch"]
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested or wrapper:
        raise ValueError(f"{what} must be a dense tensor with data of its own")
    if tensor.is_quantized:
        raise ValueError(f"{what} is quantized, and its bytes alone are not its value")


def _of_tensor(tensor: Any, what: str, any_strides: bool) -> Memory:
    require_plain(tensor, what)
    contiguous = tensor.is_contiguous()
    if not contiguous and not any_strides:
        raise ValueError(
            f"{what} must be contiguous; it has shape {tuple(tensor.shape)} and strides"
            f" {tensor.stride()}. Use .contiguous(), or a TensorBuffer."
        )
    if contiguous and tensor.is_cpu and not (tensor.is_conj() or tensor.is_neg()):
        return _HostTensor(tensor)
    return _StagedTensor(tensor)

"""Gives the memory that a tensor arrived in to torch, without a copy.

Torch refuses to resize a storage that it did not allocate, and Python has no way to say otherwise.
So we set the two fields that its C++ constructor would have: a flag, and the allocator for the new
memory. A probe finds them, since their places differ between releases.
"""

import ctypes
from functools import cache
from typing import Any, Final

from monarch.runtime.util import Buffer

_PROBED_BYTES: Final = 88  # no more than a StorageImpl has
_WORD_BYTES: Final = ctypes.sizeof(ctypes.c_size_t)


def adopt(memory: Buffer) -> Any | None:
    """A resizable storage on that memory, or None if this torch's storages are not as we expect."""
    if (fields := _fields()) is None:
        return None
    flag_at, allocator_at, allocator = fields
    storage = _borrow(memory)
    ctypes.c_size_t.from_address(storage._cdata + allocator_at).value = allocator
    ctypes.c_bool.from_address(storage._cdata + flag_at).value = True
    return storage


def _borrow(memory: Buffer) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()


@cache
def _fields() -> tuple[int, int, int] | None:
    """The offsets of the flag and of the allocator, and the address of the CPU's allocator."""
    import torch

    storages = [torch.UntypedStorage(size, device="cpu") for size in (11, 12)]
    storages.append(_borrow(bytearray(13)))
    raw = [ctypes.string_at(each._cdata, _PROBED_BYTES) for each in storages]
    words = list(zip(*(memoryview(each).cast("P") for each in raw), strict=True))
    if (11, 12, 13) not in words[:-1]:
        return None
    flags = words.index((11, 12, 13)) + 1  # they follow the size, and ours is the second
    flag_at = flags * _WORD_BYTES + 1
    allocators = [
        (index * _WORD_BYTES, own)
        for index, (own, other, borrowed) in enumerate(words)
        if index > flags and own and own == other and not borrowed
    ]
    if [each[flag_at] for each in raw] != [1, 1, 0] or len(allocators) != 1:
        return None
    return flag_at, *allocators[0]

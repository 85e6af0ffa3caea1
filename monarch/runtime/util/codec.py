"""Plain data to bytes and back, with msgpack. Unlike unpickling, this runs no code."""

from collections.abc import Callable
from typing import Any

import msgpack

from monarch.runtime.util.buffers import Buffer


def unpack(data: Buffer) -> Any:
    # File names and environments may hold lone surrogates.
    return msgpack.unpackb(data, use_list=False, unicode_errors="surrogatepass")


def new_packer() -> Callable[[object], bytes]:
    """Not thread-safe."""
    pack: Callable[[object], bytes]
    pack = msgpack.Packer(unicode_errors="surrogatepass", buf_size=1024).pack
    return pack


def new_unpacker() -> Any:
    return msgpack.Unpacker(max_buffer_size=0, unicode_errors="surrogatepass")

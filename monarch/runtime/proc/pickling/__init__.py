"""Pickling: users' values to payloads and back.

`serialization` is the way in. `classes` and `tensors` handle what pickle alone would get wrong.

Threads: a value is pickled on its sender's thread and unpickled on its receiver's. The I/O thread
never unpickles one.

Lock: it must not be held, since pickling runs the user's code.
"""

from monarch.runtime.proc.pickling import serialization
from monarch.runtime.proc.pickling.serialization import INLINE_BYTES_MAX, NONE, Serializer

__all__ = ["INLINE_BYTES_MAX", "NONE", "Serializer", "serialization"]

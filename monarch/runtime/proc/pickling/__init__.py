"""Pickling: users' values to payloads and back.

`serialization` is the way in, and `pickler` does the work. The rest handle what pickle alone would
get wrong. For the user's script those are `script`, `definitions`, `editions`, `fingerprint`,
`sharing`, `source`, `children`, `bundles` and `witness`, and for other values they are `wrappers`,
`compiled`, `tensors`, `adopting` and `supplied_values`.

Threads: a value is pickled on its sender's thread and unpickled on its receiver's. The I/O thread
never unpickles one.

Lock: it must not be held, since pickling runs the user's code.
"""

from monarch.runtime.proc.pickling.bundles import Bundle
from monarch.runtime.proc.pickling.children import send_script_to_children
from monarch.runtime.proc.pickling.reducing import displaced
from monarch.runtime.proc.pickling.script import (
    MainModule,
    Scripts,
    outside_procs,
    share_main_between_procs,
)
from monarch.runtime.proc.pickling.serialization import INLINE_BYTES_MAX, NONE, Serializer
from monarch.runtime.proc.pickling.supplied_values import NeedsGate, Supplier, supplied, supplying
from monarch.runtime.proc.pickling.tensors import TorchReducer

__all__ = [
    "INLINE_BYTES_MAX",
    "NONE",
    "Bundle",
    "MainModule",
    "NeedsGate",
    "Scripts",
    "Serializer",
    "Supplier",
    "TorchReducer",
    "displaced",
    "outside_procs",
    "send_script_to_children",
    "share_main_between_procs",
    "supplied",
    "supplying",
]

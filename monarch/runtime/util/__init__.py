"""Helpers that know nothing of nodes, actors or messages.

Threads: any. `report` starts a short-lived thread, so that a blocked stderr stalls nobody.

Lock: nothing here needs it, and all but `script` may be used while it is held.
"""

from monarch.runtime.util import linux, open_files, proc_bind, script, standard_streams
from monarch.runtime.util.buffers import (
    ALIGNMENT_BYTES,
    HUGE_PAGE_BYTES,
    Buffer,
    Payload,
    address_of,
    allocate,
    allocate_bytes,
    size_of,
    view_of,
)
from monarch.runtime.util.codec import new_packer, new_unpacker, unpack
from monarch.runtime.util.critical import (
    OwnLock,
    guarding_locks,
    held_back,
    run_held_back,
    uninterrupted,
)
from monarch.runtime.util.forks import end_fork
from monarch.runtime.util.frames import MONARCH_FOLDER, PYTHON_FOLDER, Author, author_of
from monarch.runtime.util.gpu import chosen_gpu, use_gpu
from monarch.runtime.util.interpreter import python_command, set_attribute
from monarch.runtime.util.keywords import either
from monarch.runtime.util.proc_bind import parse_list
from monarch.runtime.util.recent import Recent
from monarch.runtime.util.reporting import report, warn
from monarch.runtime.util.running_loop import switch_loop, without_loop
from monarch.runtime.util.terminal import COLOUR, colours_only, one_line, printable

__all__ = [
    "ALIGNMENT_BYTES",
    "COLOUR",
    "HUGE_PAGE_BYTES",
    "MONARCH_FOLDER",
    "PYTHON_FOLDER",
    "Author",
    "Buffer",
    "OwnLock",
    "Payload",
    "Recent",
    "address_of",
    "allocate",
    "allocate_bytes",
    "author_of",
    "chosen_gpu",
    "colours_only",
    "either",
    "end_fork",
    "guarding_locks",
    "held_back",
    "linux",
    "new_packer",
    "new_unpacker",
    "one_line",
    "open_files",
    "parse_list",
    "printable",
    "proc_bind",
    "python_command",
    "report",
    "run_held_back",
    "script",
    "set_attribute",
    "size_of",
    "standard_streams",
    "switch_loop",
    "uninterrupted",
    "unpack",
    "use_gpu",
    "view_of",
    "warn",
    "without_loop",
]

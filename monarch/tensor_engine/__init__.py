"""One script's torch code on a whole mesh. See docs/tensors.md; its names are in `monarch`.

The controller knows each value's form but not its data. It predicts what an op will make, issues a
command, and goes on without waiting. Each package imports only those below it:

    _actors   actors' calls that are given Tensors; and `_mock`, an engine with no ranks
    _calls    remote functions, fetches, `coalescing` and `compile`
    _objects  DeviceMesh, Stream, Tensor and OpaqueRef
    _ops      from a torch function to commands
    _values   handles, and the rules for using them
    _sending  batches, pacing and failures
    _rank     the other end, on each proc, which needs only `_wire`
    _wire     the messages between the two ends

Threads: ops are issued on the threads of a user's code, and timed batches leave on the I/O thread.
A rank runs each stream on a thread of its own.

Lock: at both ends it is the mailbox's. Nobody waits, or runs an op, with it held.
"""

from functools import partial

from monarch import _aliases

__all__ = _aliases.names_in(__name__)
__getattr__ = partial(_aliases.look_up, __name__)

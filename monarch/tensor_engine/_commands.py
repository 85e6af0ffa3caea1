"""What a controller tells its workers.

A batch is a list of runs: (stream, shape, commands). A rank outside the shape skips the run, and
a shape of None means every rank. A run with no stream is for the worker itself.

A command is (kind, seq, inputs, outputs, *details). Inputs and outputs are refs, which are numbers
for the values that a stream holds. A failed value is simply absent, so its dependants find nothing
to run on.
"""

from typing import Any, Final, NamedTuple

from monarch.runtime.util import Payload
from monarch.shape import Shape
from monarch.tensor_engine._layout import Layout

Command = tuple[Any, ...]
Run = tuple[str | None, Shape | None, list[Command]]

KIND, SEQ, INPUTS, OUTPUTS = range(4)

OP: Final = 0  # kernel, scalars
FREE: Final = 1  # its inputs
ALIAS: Final = 2  # the outputs are the inputs
DATA: Final = 3  # layout, bytes
RANK: Final = 4  # shape, dims
CALL: Final = 5  # task, purpose, payload
GATE: Final = 6  # task, keeps the outcome, gate, the actor's key, other keys by rank
REDUCE: Final = 7  # shape, dims, reduction, scatter, input's layout, output's layout
TRANSFER: Final = 8  # route, layout, sends, receives
# Between the streams of a rank. The last input names a queue that both streams share.
GIVE: Final = 9
TAKE: Final = 10  # whether its first input fails if the giver's had
MARK: Final = 11  # this stream has come as far as seq
# Replies with its output. A rank's reply ends the wait for the rest if the call that makes that has
# failed and is to fail fast; or if an input has, and its peers may be stuck in a user's collective.
FENCE: Final = 12  # marks to wait for, whether to fail fast, the ranks that hold its inputs
ACK: Final = 13  # every stream gets one; the last to reach it replies
REPLAYING: Final = 14  # failures count against seq, until one with a seq of 0
DROP_GROUP: Final = 15  # its id
# For the worker itself.
RECORDING: Final = 16  # id, runs or None to forget them
REPLAY: Final = 17  # id

# Why a function is called.
KEEP: Final = 0  # its tensors stay as outputs
RETURN: Final = 1  # its result is the one output, for a FENCE to send
PROBE: Final = 2  # the same, but on copies, and with each tensor in it described

FETCH: Final = "fetch_shard"  # the name of the one function that is no op, and meets no fault


class Predicted(NamedTuple):
    """A value that a kernel or function will make."""

    layout: Layout | None  # None for an opaque value
    source: int  # the input whose storage it shares, or -1
    storage: int  # outputs that share fresh storage have the same number


class GroupSpec:
    def __init__(self, id: int, shape: Shape, dims: tuple[str, ...]) -> None:
        self.id = id
        self.shape = shape
        self.dims = dims

    def __eq__(self, other: object) -> bool:
        """Recordings that differ only in which of two like groups they use do the same."""
        return isinstance(other, GroupSpec) and (self.shape, self.dims) == (other.shape, other.dims)


class Task(NamedTuple):
    """A use of a user's code."""

    name: str
    inputs: tuple[Layout | None, ...]
    groups: tuple[GroupSpec, ...]
    outputs: tuple[Predicted, ...]
    mutated: tuple[int, ...]  # inputs


class Route(NamedTuple):
    source: Shape
    target: Shape
    streams: str


class Report(NamedTuple):
    """An exception on a worker."""

    seq: int
    original_seq: int  # differs in a replay
    rank: int
    actor: str
    error: bytes
    frames: list[tuple[str, int | None, str, str | None]]
    had_groups: bool


def detached(payload: Payload) -> Payload:
    """A form of it that can be pickled inside a command."""
    if isinstance(payload, bytes):
        return payload
    return [part if isinstance(part, bytes) else bytearray(part) for part in payload]

"""The messages between a controller and its engine's ranks.

The controller sends a `Batch` to every rank. It is a list of `Run`s, each of which has commands for
one stream. A batch that ends in a `Fence` or an `Acknowledge` gets a `Reply` from each rank.

Commands name values by *refs*, which are numbers for the values that a stream holds. A failed value
is simply absent, so its dependants find nothing to run on. A command's *seq* gives its place among
all that the controller has issued, and names it in an `ErrorReport`.

Each message is a record, except for the two that every op causes. Making, pickling and unpickling a
record takes three Python calls, so a `RunKernel` travels as a plain tuple of its fields, and the
freeing of one collected value as its bare ref.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

from monarch.runtime.util import Payload
from monarch.shape import Shape
from monarch.tensor_engine._wire.kernel import Kernel
from monarch.tensor_engine._wire.layout import Layout, Predicted

Refs = Sequence[int]

# Why a function is called.
KEEP: Final = 0  # its tensors stay as outputs
RETURN: Final = 1  # its result is the one output, for a Fence to send
PROBE: Final = 2  # the same, but on copies, and with each tensor in it described

FETCH: Final = "fetch_shard"  # the name of the one function that is no op, and meets no fault


class GroupSpec:
    def __init__(self, id: int, shape: Shape, dims: tuple[str, ...]) -> None:
        self.id = id
        self.shape = shape
        self.dims = dims

    def __eq__(self, other: object) -> bool:
        """Recordings that differ only in which of two like groups they use do the same."""
        return isinstance(other, GroupSpec) and (self.shape, self.dims) == (other.shape, other.dims)


class GroupSlot(NamedTuple):
    """Stands for one of a task's groups in its pickled arguments, as an int does for an input."""

    position: int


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
    sending: str  # the streams' names
    receiving: str


# Work for a stream. Each begins with the same three fields, and a recording can hold it.


class RunKernel(NamedTuple):
    """Runs an aten op. It is sent as a `PlainOp`."""

    seq: int
    inputs: Refs
    outputs: Refs
    kernel: Kernel
    scalars: Sequence[Any]


class Alias(NamedTuple):
    """Makes each output another name for its input."""

    seq: int
    inputs: Refs
    outputs: Refs


class Upload(NamedTuple):
    """Makes a tensor from data that the controller has."""

    seq: int
    inputs: Refs
    outputs: Refs
    layout: Layout
    data: bytes


class MakeCoordinate(NamedTuple):
    """Makes a scalar that holds the rank's coordinate along `dims`."""

    seq: int
    inputs: Refs
    outputs: Refs
    shape: Shape
    dims: tuple[str, ...]


class CallFunction(NamedTuple):
    """Calls a remote function."""

    seq: int
    inputs: Refs
    outputs: Refs
    task: Task
    purpose: int
    payload: Payload


class OpenGate(NamedTuple):
    """Gives the inputs to an actor's call that waits at a gate, and waits for it to return."""

    seq: int
    inputs: Refs
    outputs: Refs
    task: Task
    keeps_outcome: bool
    gate: str
    actor_key: str
    rekeyed: Mapping[int, str]  # by rank, the keys that differ from it


class Reduce(NamedTuple):
    """Reduces the first input, into the output or else into a second input."""

    seq: int
    inputs: Refs
    outputs: Refs
    shape: Shape
    dims: tuple[str, ...]
    reduction: str
    scatter: bool
    given: Layout
    made: Layout


class Transfer(NamedTuple):
    """Copies between meshes. Between two streams, a rank splits it into a send and a receive."""

    seq: int
    inputs: Refs
    outputs: Refs
    route: Route
    layout: Layout
    sends: bool = True
    receives: bool = True


class Give(NamedTuple):
    """Puts its input on a queue that the rank's streams share."""

    seq: int
    inputs: Refs
    outputs: Refs
    queue: int


class Take(NamedTuple):
    """Waits for a `Give`. It has an output as a borrow begins, and the lent input as one ends."""

    seq: int
    inputs: Refs
    outputs: Refs
    queue: int
    spoils: bool  # whether its input fails if the giver's had


# Other commands for a stream.


class Free(NamedTuple):
    refs: Refs


class AbandonGate(NamedTuple):
    """Drops the call that waits at a gate, or may yet come to it, unless that gate has opened."""

    gate: str
    actor_key: str
    rekeyed: Mapping[int, str]


class Mark(NamedTuple):
    """This stream has come as far as seq."""

    seq: int


class Fence(NamedTuple):
    """Makes each rank reply, with the value of `result` if it has one. It has a run to itself.

    One rank's reply ends the wait for the rest if the call that makes `result` has failed and is to
    fail fast; or if an input has, and its peers may be stuck in a user's collective.
    """

    seq: int
    result: int | None
    marks: dict[str, int]  # on other streams, to wait for first
    fails_fast: bool = False
    inputs: Refs = ()
    holders: Shape | None = None  # the ranks that should have the inputs


# Commands for a rank's actor.


class Acknowledge(NamedTuple):
    """Every stream gets it, and the last to reach it replies."""

    number: int
    is_last: bool  # the engine stops once all ranks have replied


class DropGroup(NamedTuple):
    id: int


class StoreRecording(NamedTuple):
    id: int
    runs: "list[Run]"


class ForgetRecording(NamedTuple):
    id: int


class Replay(NamedTuple):
    """Runs a stored recording. Its failures count against this seq."""

    seq: int
    recording: int


PlainOp = tuple[int, Refs, Refs, Kernel, Sequence[Any]]
Work = (
    RunKernel
    | Alias
    | Upload
    | MakeCoordinate
    | CallFunction
    | OpenGate
    | Reduce
    | Transfer
    | Give
    | Take
)
ActorCommand = Acknowledge | DropGroup | StoreRecording | ForgetRecording | Replay
Command = PlainOp | int | Work | Free | AbandonGate | Mark | Fence | ActorCommand


class Run(NamedTuple):
    stream: str | None  # None for the rank's actor
    ranks: Shape | None  # the others skip it; None for all
    commands: list[Command]


class Batch(NamedTuple):
    runs: list[Run]
    retired: int  # how many acknowledgements the controller has taken in
    number: int = 0  # by which a rank skips a batch that it has had; 0 if it is never sent twice


class ErrorFrame(NamedTuple):
    path: str
    line_number: int | None
    function: str
    text: str | None


class ErrorReport(NamedTuple):
    """An exception on a rank."""

    seq: int
    original_seq: int  # differs in a replay
    rank: int
    actor: str
    error: bytes
    frames: list[ErrorFrame]
    had_groups: bool


class Reply(NamedTuple):
    reports: list[ErrorReport]  # all that the controller may not have yet
    values: list[Any]  # a fence's result, if this rank has it


def detached(payload: Payload) -> Payload:
    """A form of it that can be pickled inside a command."""
    if isinstance(payload, bytes):
        return payload
    return [part if isinstance(part, bytes) else bytearray(part) for part in payload]

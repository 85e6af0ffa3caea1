"""Everything that one mailbox says to another.

On the wire a message is an *envelope*: a msgpack array that begins with a number, its kind. Most
messages are records. `Mailbox.send` makes a record into an envelope, and `Mailbox.on` gives its
handler the record again. Calls and replies are the exception. They stay bare tuples from end to
end, since making a record for each would slow every round trip.

A payload, where there is one, is the last field, and no other last field may be a list. Only
payloads are ever unpickled, and only on the thread of the actor or caller that they are meant for.

Any change here needs a new `PROTOCOL_VERSION`, so that a worker of another release is refused.
"""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeVar

from monarch.runtime.errors import Cause
from monarch.runtime.util import Payload

PROTOCOL_VERSION: Final = 2

Envelope = tuple[Any, ...]
M = TypeVar("M", bound=Envelope)

# Messages to actors

CALL: Final = 0
SPAWN: Final = 1  # its payload is the class, the args and the kwargs
PING: Final = 2  # answered once the receiver has started
STOP: Final = 3  # answered by `Ended`
SWITCH: Final = 4  # its sender's next calls take the other route; its detail is its number

PROC_KEY: Final = ""  # addresses a proc itself
NO_REPLY: Final = 0
INTERNAL: Final = "_monarch_"  # how the names of our own actors' endpoints begin

# Routes.
ONLY_ROUTE: Final = 0  # this receiver is never reached by relay, or order does not matter
DIRECT: Final = 1
RELAYED: Final = 2


class Addressed(NamedTuple):
    """A message of any of those five kinds, which relays treat alike. It is its own envelope."""

    kind: int
    key: str  # of the actor
    position: int  # the receiver's place in the slice that was addressed
    route: int
    origin: str  # the sender's proc
    sender: str
    port: int  # where in that proc the reply goes, or NO_REPLY
    detail: Any
    payload: Payload

    @property
    def lane(self) -> tuple[str, str] | None:
        """A stop has none, so that it need not wait behind a large call."""
        return None if self.kind == STOP else (self.sender, self.key)


class SpawnDetail(NamedTuple):
    roster: bytes
    interleave: bool
    gate: str | None


class StopDetail(NamedTuple):
    reason: str
    budget_s: float


# A call is a bare tuple with the fields of `Addressed`, at these places.
KIND, KEY, POSITION, ROUTE, ORIGIN, SENDER, PORT, DETAIL, PAYLOAD = range(len(Addressed._fields))
# So is its detail. TAG and BAGGAGE are the observers'. FLOOR is 0 unless its replies are pooled,
# and then it is the oldest port that the origin still awaits.
METHOD, EXTENT, REDIRECT, EXPLICIT_PORT, TAG, GATE, FLOOR, BAGGAGE = range(8)

# A reply is the bare tuple (REPLY, port, position, status, payload).
REPLY: Final = 5
VALUE: Final = 0
RAISED: Final = 1  # a packed exception, to be wrapped in ActorError
EXCEPTION: Final = 2  # a packed exception, to be raised as it is

# Records

KINDS: dict[type, int] = {}
# By kind: the record, and the places and types of its fields that are records themselves.
_RECORDS: dict[int, tuple[Any, list[tuple[int, type]]]] = {}


def _kind(number: int) -> Callable[[type[M]], type[M]]:
    def register(record: type[M]) -> type[M]:
        assert number > REPLY and number not in _RECORDS
        KINDS[record] = number
        fields = enumerate(record.__annotations__.values())
        _RECORDS[number] = record, [(place, it) for place, it in fields if hasattr(it, "_fields")]
        return record

    return register


def to_record(envelope: Envelope) -> Any:
    """The record in an envelope whose kind is above REPLY."""
    kind, *fields = envelope
    record, inner_records = _RECORDS[kind]
    for place, inner in inner_records:
        fields[place] = inner(*fields[place])
    return record(*fields)


@_kind(6)
class Ended(NamedTuple):
    """An actor has ended. This answers every call to it that is still open."""

    proc: str
    key: str
    cause: Cause
    bounced_sender: str | None = None  # whose one-way message it never got


def bounce(message: Addressed, proc: str, cause: Cause) -> Ended:
    """The answer to a message whose receiver on `proc` has ended."""
    one_way = message.kind == CALL and message.port == NO_REPLY
    return Ended(proc, message.key, cause, message.sender if one_way else None)


# Besides an actor's key or a port's number, a full queue can be one of these.
LINK_QUEUE: Final = "<link>"
RELAY_QUEUE: Final = "<relay>"


@_kind(7)
class Pause(NamedTuple):
    """That queue is full, so its senders should wait."""

    proc: str
    queue: str | int


@_kind(8)
class Resume(NamedTuple):
    proc: str
    queue: str | int


# Between an owner or a proc and a host agent


@_kind(9)
class Launch(NamedTuple):
    name: str
    ranks: Sequence[int]
    spec: Any  # a LaunchSpec
    options: Sequence[Any]  # the ProcOptions of each rank
    bootstrap: Payload


@_kind(10)
class StopLaunch(NamedTuple):
    launch: str
    reason: str
    budget_s: float


@_kind(30)
class Kill(NamedTuple):
    """Its owner has given that proc up, so it must not run on."""

    proc: str


class Audience(NamedTuple):
    """The ranks that a cast is for: a slice, less those that get it directly."""

    offset: int
    sizes: Sequence[int]
    strides: Sequence[int]
    skipped: Sequence[int] = ()


@_kind(11)
class Relay(NamedTuple):
    """Asks an agent to give a message to each of its procs that is in the audience."""

    launch_name: str
    audience: Audience
    header: Envelope  # an `Addressed` without its payload
    payload: Payload

    @staticmethod
    def of(launch_name: str, audience: Audience, message: Addressed) -> "Relay":
        return Relay(launch_name, audience, message[:PAYLOAD], message.payload)

    @property
    def message(self) -> Addressed:
        return Addressed._make((*self.header, self.payload))


@_kind(12)
class Listening(NamedTuple):
    """A new proc can be dialled."""

    address: str
    pid: int


@_kind(13)
class Dying(NamedTuple):
    """Why the sender is about to exit. The agent kills it if it has not within the budget."""

    cause: Cause
    budget_s: float


@_kind(14)
class Watch(NamedTuple):
    """Asks for `Found` and `Gone` about a proc, a launch or a host."""

    id: str
    host_liveness_timeout_s: float


@_kind(15)
class Found(NamedTuple):
    proc: str
    address: str


@_kind(16)
class Gone(NamedTuple):
    id: str
    cause: Cause


@_kind(24)
class GaveUp(NamedTuple):
    """One proc could not reach another. Their agents pass this on, and it arrives as `Gone`."""

    proc: str
    by: str
    cause: Cause


@_kind(40)
class CallBack(NamedTuple):
    """A node behind a gateway asks to be dialled by one that it cannot dial. Agents pass it on."""

    outsider: str
    insider: str


# RDMA, between procs. A request names a buffer by its number, and the actor that lent it.


@_kind(17)
class RdmaRead(NamedTuple):
    port: int
    number: int
    owner: str
    offset: int
    size: int


@_kind(18)
class RdmaWrite(NamedTuple):
    port: int
    number: int
    owner: str
    offset: int
    size: int
    payload: Any  # as it arrives, it may be the Placement that it was read into


@_kind(19)
class RdmaDrop(NamedTuple):
    port: int
    number: int


@_kind(20)
class RdmaDone(NamedTuple):
    port: int
    status: int
    payload: Any  # as for a write


@_kind(41)
class Parcel(NamedTuple):
    """The large payload of a cast, which an agent gives to several of its procs."""

    origin: str
    number: int
    procs: Sequence[str]
    payload: Payload


# Status, logs and traces. These payloads are msgpack.


@_kind(21)
class Question(NamedTuple):
    number: int
    topic: str
    arguments: Payload


@_kind(22)
class QuestionAnswered(NamedTuple):
    number: int
    value: Payload


@_kind(23)
class TraceBatch(NamedTuple):
    records: tuple[Any, ...]


# The tree of relays. A cast is known by its origin and an id, which is its port if it has one.


@_kind(25)
class Cast(NamedTuple):
    """A `Relay` for the first of `stops`, which passes it on to the rest."""

    id: int
    floor: int  # nothing need be kept for casts below this
    wants_ack: bool
    # Each is a host, the cast's number there or 0 if it has none, and how many there will reply.
    stops: Sequence[tuple[str, int, int]]
    launch_name: str
    audience: Audience
    header: Envelope
    payload: Payload

    @property
    def relay(self) -> Relay:
        return Relay(self.launch_name, self.audience, self.header, self.payload)


@_kind(26)
class CastAck(NamedTuple):
    """Every host below the sender has that cast."""

    origin: str
    id: int


@_kind(27)
class Pooled(NamedTuple):
    """Replies on their way up."""

    origin: str
    id: int
    replied: int  # how many, counting those that went directly
    replies: tuple[tuple[int, bytes], ...]  # positions and payloads


@_kind(28)
class Flatten(NamedTuple):
    """To the origin: the tree has failed this cast. To an agent: have your procs reply directly."""

    origin: str
    id: int
    launch_name: str = ""


@_kind(29)
class AnswerAgain(NamedTuple):
    origin: str
    id: int


# The kinds whose payload is a pickle.
PICKLED_KINDS: Final = frozenset(
    {CALL, SPAWN, REPLY, *(KINDS[it] for it in (Launch, Relay, Cast, Parcel))}
)

"""The envelopes that mailboxes exchange: msgpack arrays that begin with one of these kinds.

A payload, where there is one, comes last. Only payloads are ever unpickled, and only on the
thread of the actor or caller that they are meant for.
"""

from typing import Any, Final

Envelope = tuple[Any, ...]

# To an actor, or to a proc itself under PROC_KEY. All have the same fields:
#   kind, key, position, route, origin, sender, port, detail, payload
# `position` is the receiver's place in the slice addressed, `origin` the sender's proc, and
# `port` where in that proc the reply goes, or NO_REPLY.
CALL: Final = 0
SPAWN: Final = 1  # detail: packed roster, interleave, gate; payload: class, args, kwargs
PING: Final = 2  # answered once started
STOP: Final = 3  # detail: reason, budget_s; answered by ENDED
SWITCH: Final = 4  # detail: its number. This sender's next calls take the other route
KIND, KEY, POSITION, ROUTE, ORIGIN, SENDER, PORT, DETAIL, PAYLOAD = range(9)
# A CALL's detail. TAG is the observer's. FLOOR is 0 unless its replies are pooled, and then the
# oldest port that the origin still awaits.
METHOD, EXTENT, REDIRECT, EXPLICIT_PORT, TAG, GATE, FLOOR = range(7)
PROC_KEY: Final = ""
NO_REPLY: Final = 0
INTERNAL: Final = "_monarch_"  # how the names of our own actors' endpoints begin

# Besides an actor's key or a port's number, a full queue can be one of these.
LINK_QUEUE: Final = "<link>"
RELAY_QUEUE: Final = "<relay>"

# Routes.
ONLY_ROUTE: Final = 0  # this receiver is never reached by relay, or order does not matter
DIRECT: Final = 1
RELAYED: Final = 2

# Back to a caller, or to a port.
REPLY: Final = 5  # port, position, status, payload
ENDED: Final = 6  # proc, key, cause, the sender of a one-way message that bounced or None
PAUSE: Final = 7  # proc, queue: that queue is full
RESUME: Final = 8  # proc, queue

# Statuses of a reply.
VALUE: Final = 0
RAISED: Final = 1  # a packed exception, to be wrapped in ActorError
EXCEPTION: Final = 2  # a packed exception, to be raised as it is

# To a host agent.
LAUNCH: Final = 9  # launch, ranks, spec, options per rank, bootstrap payload
STOP_LAUNCH: Final = 10  # launch, reason, budget_s
RELAY: Final = 11  # launch, slice, ranks to skip, then an actor envelope
RELAY_ENVELOPE: Final = 4  # where that starts
LISTENING: Final = 12  # address, pid
DYING: Final = 13  # the cause of the exit that follows, budget_s
WATCH: Final = 14  # id, host_liveness_timeout

# From a host agent to those that watch.
FOUND: Final = 15  # proc, address
GONE: Final = 16  # id, cause

# RDMA, between procs. A request begins: port, buffer number.
RDMA_READ: Final = 17  # offset, size
RDMA_WRITE: Final = 18  # offset, size, payload
RDMA_DROP: Final = 19
RDMA_DONE: Final = 20  # port, status, payload

# Status, logs and traces. These payloads are msgpack.
ASK: Final = 21  # number, topic, payload
ANSWER: Final = 22  # number, payload
TRACE: Final = 23  # records

GAVE_UP: Final = 24  # proc, the proc that gave it up, cause: passed on by their agents

# The tree of relays. A cast is known by its origin and an id, which is its port if it has one.
CAST: Final = 25  # id, floor, wants an ack, stops, launch name, then as RELAY from its slice on
CAST_ENVELOPE: Final = 8  # where the actor envelope starts
CAST_ACK: Final = 26  # origin, id: every host below has it
POOLED: Final = 27  # origin, id, how many have replied, (position, payload) of those that are here
FLATTEN: Final = 28  # origin, id; and to an agent, the launch name
ANSWER_AGAIN: Final = 29  # origin, id


def bounce(message: Envelope, proc: str, cause: object) -> Envelope:
    """The answer to an actor envelope whose receiver on `proc` has ended."""
    one_way = message[KIND] == CALL and message[PORT] == NO_REPLY
    return (ENDED, proc, message[KEY], cause, message[SENDER] if one_way else None)

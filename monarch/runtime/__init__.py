"""The runtime that every backend shares. It is private; docs/architecture.md is its map.

It is divided into packages that we call rooms. Each room imports only from those below it, and
code outside a room uses only what the room's `__init__` exports.

    nodes      the three kinds of node: the controller, a host agent and a launched proc
    observe    status, logs and traces
    proc       all that lives in one proc: actors, calls, Futures, supervision and pickling
    routing    how a message reaches a slice of a mesh, in order
    transport  how an envelope reaches one peer exactly once: framing and resending
    seam       what the runtime needs from a backend
    util       helpers that know nothing of Monarch's protocol

Between `seam` and `util` lie five modules of plain data, which every room may use: `roster`,
`messages`, `errors`, `settings` and `ids`.
"""

"""The side of the engine that runs on each proc of the mesh. It imports none of the controller's.

`actor` receives batches, and deals their commands to a `stream` for each name. A stream runs ops
itself, and hands users' code to `calls` and communication to `collectives`, which use its process
`groups` and launch on the GPU in `turns`. `rank` is what the streams share, `tensors` makes results
match their predictions, and `ledger` records memory.

Threads: the actor's, and one for each stream. A stream's values belong to its own thread.

Lock: the mailbox's guards the queues between streams, the acknowledgements and the list of process
groups. No op runs with it held.
"""

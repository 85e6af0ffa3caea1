"""How commands reach an engine's ranks, and how their failures come back.

`engine` is the way in: it batches commands, paces the controller and fences. `client` carries its
batches as actor calls, and `history` works out which values a failure has reached. `bins` says
where a command goes, and holds those that free something. Nothing here knows of Tensors.

Threads: commands come on the threads of a user's code. Timed batches leave, and replies arrive, on
the I/O thread. A bin is added to by whichever thread collects a value.

Lock: `Engine.lock`, which is the mailbox's, guards the batch and the history. `Engine`'s public
methods take it, and waiting happens without it. Bins need none.
"""

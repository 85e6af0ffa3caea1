"""Users' own functions: running one on the ranks, or recording its ops.

`remote` is the way in for the first. `arguments` pickles a call, `propagation` predicts its result,
and `fetch` brings actual results back; `shards` does that for one rank's Tensors. `coalescing` and
`compile` hold a block's commands, to send them together or to replay them. `gradients` carries
autograd through a call, and `waiting` asks the ranks for what the script reads.

Threads: those of a user's code. A Future builds its result on the thread that asks for it.

Lock: the engine's is taken to read its history, and while a recording is submitted, so that no
other thread's commands come between. Pickling and waiting happen without it.
"""

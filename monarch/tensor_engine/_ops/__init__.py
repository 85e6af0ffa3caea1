"""How a call of a torch function becomes commands.

`functions` intercepts torch's Python API, with `special_cases` and `autocast` for what needs more.
`dispatch` gets each aten op that results, and issues it by what `predictions` has learnt of it.
`shortcuts` takes common arithmetic straight to `dispatch`. `reading` turns data into Python's
values, and `constants` keeps those of tiny tensors. Every op comes this way, so each Python call
here counts.

`attention` keeps that op whole, and `checkpoints` lets torch's accept cuda Tensors. `generators`
and `settings` pass seeds and process-wide settings on to the ranks, by the wrappers of `hooks`.

`corrections` mends the predictions of a few ops, `refusals` has what a Tensor cannot do, and
`copying` makes deep copies.

Threads: those of a user's code, including its backward passes. Torch's modes belong to a thread.

Lock: none. All threads share the predictions, and a race only makes one twice.
"""

from monarch.tensor_engine._ops import (  # noqa: F401  (registers them)
    attention,
    checkpoints,
    reading,
    refusals,
    special_cases,
)

"""The controller's record of the values on the ranks, and the rules for using them.

A `Handle` (`handles`) names one value, which lives at a `Site` (`sites`): a stream on a mesh.
`wrapping` puts a Tensor around one. `misuse` checks each use, and `borrows` lends a value to
another stream. `issuing` gives a command to the engine, or to the `recording` that `state` says is
in force.

Threads: those of a user's code. The active mesh, stream and recording belong to a thread. A handle
may be collected on any thread, and then only adds to a bin.

Lock: none guards handles, so threads that share a value must order their uses of it. The engine's
lock is taken to make a site and to submit a command.
"""

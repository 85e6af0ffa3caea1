"""The classes that users hold: `DeviceMesh`, `Stream`, `Tensor` and `OpaqueRef`.

`spawning` starts an engine and gives its mesh. `communication` issues reductions and copies between
meshes, and `over_trees` does so for each Tensor of a tree. `placed` is what Tensors and OpaqueRefs
share, and `forward_context` restores a mesh and stream for a backward pass.

Threads: those of a user's code. Activation applies to the calling thread.

Lock: `spawning` takes the mailbox's, to find or start an engine. The rest leaves that to the
engine.
"""

# Whoever has a mesh can make Tensors, so their class must exist whichever module is asked for.
from monarch.tensor_engine._objects import tensor  # noqa: F401

"""`coalescing`: hold a block's commands, and send them together."""

import contextlib
from collections.abc import Iterator

from monarch.tensor_engine._values.issuing import in_force
from monarch.tensor_engine._values.recording import Recording
from monarch.tensor_engine._values.state import state


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Holds the tensor ops of a `with` block, and sends them as one batch when the outermost such
    block ends. An exception discards them.

    Raises:
        NotImplementedError: The block fetches a value, or gives Tensors to an actor.
        ValueError: The block uses the engines of two proc meshes.
        RuntimeError: A borrow has only one of its ends inside the block.
    """
    if state.recording is not None:
        yield
        return
    recording = Recording()
    with in_force(recording):
        yield
    if engine := recording.engine:
        with engine.lock:
            for handle in recording.survivors():
                handle.bin = engine.bin
            recording.empty_bin()
            for step in recording.steps:
                engine.submit(*step)
            for crossing in recording.crossings:
                engine.cross(*crossing)
        engine.keep_pace()

"""Runs an autograd node where its forward ran, if that was on this thread."""

import contextlib
from collections.abc import Iterator

from monarch.tensor_engine._values.state import Activation, active_at, state


@contextlib.contextmanager
def restore(sequence_nr: int) -> Iterator[None]:
    mesh, stream = active_at(sequence_nr)
    if mesh is state.mesh and stream is state.stream:
        yield
    else:
        with Activation("mesh", mesh), Activation("stream", stream):
            yield

"""What is active on this thread: the mesh, the stream, the recording and the reader.

Activations nest, and the newest of each kind is in force. Torch's modes are pushed exactly while a
mesh is. Each change is kept with autograd's sequence number, so that a backward node can find where
its forward ran.
"""

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Protocol, Self

import torch

from monarch.tensor_engine._values.recording import Recording
from monarch.tensor_engine._values.sites import EngineMesh, Named

_CHANGES_KEPT_MAX: Final = 1 << 16


class Reader(Protocol):
    """Waits for the ranks, under `waiting_for_values`. Each method raises if they disagree."""

    def read(self, what: str, tensor: Any, convert: Callable[[Any], Any]) -> Any:
        """What `convert` makes of an ordinary copy of the Tensor."""

    def try_op(
        self,
        op: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        scalars: Sequence[Any],
        tensors: Sequence[Any],
        mutated: Sequence[int],
    ) -> tuple[Any, list[tuple[int, ...]]]:
        """The form of the op's result, and the shapes that it gives to what it writes.

        `args` and `kwargs` are templates. In the result, a new tensor is a `Layout` and a written
        one a `Slot`. Nothing is really written.
        """


class _State(threading.local):
    mesh: EngineMesh | None = None
    stream: Named  # the default is set where streams are defined
    placing: EngineMesh | None = None  # inside a torch function: the mesh of its first Tensor
    recording: Recording | None = None
    reader: Reader | None = None
    stack: Any = None  # inside a torch function: where it was called, for all of its ops
    arguments: Any = None  # those of the call that is being pickled
    misuse: TypeError | None = None  # the latest, since torch's operators swallow it

    def __init__(self) -> None:
        self.activations: list[Activation] = []
        # From which autograd sequence number on each mesh and stream was active.
        self.changes: list[tuple[int, EngineMesh | None, Named]] = []


state = _State()

# Pushes or removes the torch modes. It is set where they are defined.
on_mesh_change: list[Callable[[bool], None]] = []


@contextlib.contextmanager
def locally() -> Iterator[None]:
    """Torch as it is with no modes and no subclasses."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Activation:
    """In force from its making. It ends with its `with` block, or by `deactivate`."""

    def __init__(self, what: str, value: Any) -> None:
        self.what = what
        self.value = value
        self._active = True
        self._stack = state.activations
        self._stack.append(self)
        _apply(what)

    def __enter__(self) -> Any:
        return self.value

    def __exit__(self, *_: object) -> None:
        self.deactivate()

    def deactivate(self) -> None:
        """Also ends what was activated after it and never ended."""
        if self._active:
            later = self._stack[self._stack.index(self) :]
            for activation in [it for it in later if it.what == self.what]:
                activation._active = False
                self._stack.remove(activation)
            _apply(self.what)

    @classmethod
    def newest(cls, what: str, value: object) -> Self:
        for activation in reversed(state.activations):
            if activation.what == what and activation.value == value:
                return activation  # type: ignore[return-value]
        raise ValueError(f"{value or 'no_mesh'} is not active")


def _apply(what: str) -> None:
    newest = next((it for it in reversed(state.activations) if it.what == what), None)
    had_mesh = state.mesh is not None
    if newest is None:
        vars(state).pop(what, None)
    else:
        setattr(state, what, newest.value)
    if had_mesh != (state.mesh is not None):
        on_mesh_change[0](not had_mesh)
    changes, number = state.changes, torch._C._autograd._get_sequence_nr()
    if changes and changes[-1][0] == number:
        changes.pop()
    elif len(changes) >= _CHANGES_KEPT_MAX:
        del changes[: _CHANGES_KEPT_MAX // 2]
    changes.append((number, state.mesh, state.stream))


def active_at(sequence_nr: int) -> tuple[EngineMesh | None, Named]:
    """When this thread made that autograd node."""
    index = bisect.bisect_right(state.changes, sequence_nr, key=lambda change: change[0])
    return state.changes[index - 1][1:] if index else (None, _State.stream)

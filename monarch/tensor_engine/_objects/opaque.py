"""A reference to any Python value on the ranks."""

from typing import Any

from monarch._public import public
from monarch.runtime.proc import context
from monarch.tensor_engine._objects.placed import Placed
from monarch.tensor_engine._values.handles import Handle
from monarch.tensor_engine._values.state import state
from monarch.tensor_engine._wire.trees import Opaque


@public("monarch")
class OpaqueRef(Placed, Opaque):
    """A reference to any Python object that stays on the workers, one for each rank.

    Make one in a remote function and return it, and make an empty one in that function's
    propagator. It follows a Tensor's rules for mesh, stream, failure and lifetime.

    Args:
        value: This rank's object. A propagator's is ignored.

    Raises:
        RuntimeError: It is made in the script, outside a propagator.
    """

    def __init__(self, value: object = None) -> None:
        running = context.instance_var.get()
        if state.recording is not None and state.recording.is_dry and state.mesh is not None:
            self._handle = Handle(state.mesh._site(state.stream), None, state.recording)
        elif running is not None and running.creator is not None:
            self._value = value
        else:
            raise RuntimeError("an OpaqueRef is made in a remote function, or in its propagator")

    @property
    def value(self) -> Any:
        """This rank's object, which a remote function can read or replace.

        Raises:
            RuntimeError: It is used in the script.
        """
        self._require_rank()
        return self._value

    @value.setter
    def value(self, value: object) -> None:
        self._require_rank()
        self._value = value

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        if "_handle" not in vars(self):
            raise TypeError("an OpaqueRef stays on its worker; send its .value instead")
        return super().__reduce_ex__(protocol)

    def _require_rank(self) -> None:
        if "_handle" in vars(self):
            raise RuntimeError("an OpaqueRef's value is on the workers; use a remote function")


def wrap_opaque(handle: Handle) -> OpaqueRef:
    ref = OpaqueRef.__new__(OpaqueRef)
    ref._handle = handle
    return ref

"""The public members that a Tensor and an OpaqueRef have in common."""

from typing import cast

from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._values import borrows
from monarch.tensor_engine._values.wrapping import RemoteValue


class Placed(RemoteValue):
    @property
    def mesh(self) -> DeviceMesh:
        """The mesh whose ranks hold this value."""
        return cast(DeviceMesh, self._handle.storage.site.mesh)

    @property
    def stream(self) -> Stream:
        """The stream that this value belongs to. Any other must borrow it."""
        return cast(Stream, self._handle.storage.site.stream)

    @property
    def dropped(self) -> bool:
        """Whether this value has been dropped, and so cannot be used."""
        return self._handle.storage.dropped is not None

    def drop(self) -> None:
        """Frees this value's memory after the ops already issued, and ends its borrows.

        Using it again, or any alias of it, is a TypeError.
        """
        borrows.drop(self)

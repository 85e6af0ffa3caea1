"""The public members that a Tensor and an OpaqueRef have in common."""

from typing import cast

from monarch.tensor_engine._objects.mesh import DeviceMesh
from monarch.tensor_engine._objects.stream import Stream
from monarch.tensor_engine._values import borrows
from monarch.tensor_engine._values.wrapping import RemoteValue


class Placed(RemoteValue):
    @property
    def mesh(self) -> DeviceMesh:
        return cast(DeviceMesh, self._handle.storage.site.mesh)

    @property
    def stream(self) -> Stream:
        return cast(Stream, self._handle.storage.site.stream)

    @property
    def dropped(self) -> bool:
        return self._handle.storage.dropped is not None

    def drop(self) -> None:
        borrows.drop(self)

"""The geometry of meshes: which ranks a mesh holds and what its dimensions are called.

Two numberings meet here. A *rank* of an NDSlice or Shape is one of its elements, and slicing
keeps it. A *position* counts 0, 1, 2, ... through those elements in row-major order. An Extent
has no offset or strides, so the rank of a Point is a position.
"""

from monarch.shape.extent import Extent, UnknownLabelError
from monarch.shape.mesh import MeshTrait
from monarch.shape.ndslice import NDSlice, Slice
from monarch.shape.point import Point
from monarch.shape.region import Region
from monarch.shape.shape import Shape
from monarch.shape.table import rank_table

__all__ = [
    "Extent",
    "MeshTrait",
    "NDSlice",
    "Point",
    "Region",
    "Shape",
    "Slice",
    "UnknownLabelError",
    "rank_table",
]

"""Where a value lives and an op runs: on a stream, on some ranks of one engine."""

from collections.abc import Sequence
from typing import Protocol, Self

from monarch.shape import MeshTrait, Shape
from monarch.tensor_engine._sending.bins import Destination
from monarch.tensor_engine._sending.engine import Engine

Dims = str | Sequence[str]


class Named(Protocol):
    """A `Stream`, of which the engine needs only the name and the identity."""

    name: str


class EngineMesh(MeshTrait):
    """Some of an engine's ranks, with named dimensions. `DeviceMesh` adds what users call."""

    def __init__(self, engine: Engine, shape: Shape) -> None:
        self._engine = engine
        self._shape = shape
        ranks = shape.ndslice
        steps = [step * (size > 1) for size, step in zip(ranks.sizes, ranks.strides, strict=True)]
        self._key = (shape.extent, ranks.offset, *steps)
        self._sites: dict[Named, Site] = {}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, EngineMesh):
            return NotImplemented
        return self._engine is other._engine and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def _new_with_shape(self, shape: Shape) -> Self:
        return type(self)(self._engine, shape)

    def _includes(self, other: "EngineMesh") -> bool:
        return self._engine is other._engine and includes(self._shape, other._shape)

    def _dims(self, dims: Dims) -> tuple[str, ...]:
        dims = (dims,) if isinstance(dims, str) else tuple(dims)
        for dim in dims:
            if dim not in self._shape.extent:
                raise KeyError(f"{self} has no dimension {dim!r}")
        if len(set(dims)) < len(dims):
            raise ValueError(f"a dimension is repeated in {dims}")
        return dims

    def _site(self, stream: Named) -> "Site":
        if site := self._sites.get(stream):
            return site
        key, shared = (self._key, stream), self._engine.sites
        with self._engine.lock:
            if key not in shared:
                shared[key] = Site(self, stream)
            return self._sites.setdefault(stream, shared[key])


class Site(Destination):
    """A stream on a mesh. There is one of each, so they compare by identity."""

    mesh: EngineMesh

    def __init__(self, mesh: EngineMesh, stream: Named) -> None:
        self.engine: Engine = mesh._engine
        self.stream = stream
        ranks = None if len(mesh) == len(self.engine.client.procs.shape) else mesh._shape
        super().__init__(mesh, self.engine.name_for(stream, stream.name), ranks)


def includes(outer: Shape, inner: Shape) -> bool:
    return outer.ndslice == inner.ndslice or all(rank in outer.ndslice for rank in inner.ndslice)

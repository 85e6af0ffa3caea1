"""Monarch: meshes of actors, on real processes or in a simulator. Start at `monarch.actor`."""

from typing import TYPE_CHECKING, Any

from monarch import _aliases

if TYPE_CHECKING:
    from monarch.actor import ActorFuture
    from monarch.config import (
        clear_runtime_config,
        configure,
        configured,
        get_global_config,
        get_runtime_config,
    )
    from monarch.gradient import grad_function as grad_function
    from monarch.gradient import grad_generator as grad_generator
    from monarch.shape import Extent, NDSlice, Shape
    from monarch.simulator import Simulator as Simulator
    from monarch.simulator import set_meta as set_meta
    from monarch.tensor_engine._calls.coalescing import coalescing as coalescing
    from monarch.tensor_engine._calls.compile import compile as compile
    from monarch.tensor_engine._calls.fetch import Future as Future
    from monarch.tensor_engine._calls.remote import (
        call_on_shard_and_fetch as call_on_shard_and_fetch,
    )
    from monarch.tensor_engine._calls.remote import function_resolvers as function_resolvers
    from monarch.tensor_engine._calls.remote import remote as remote
    from monarch.tensor_engine._calls.shards import fetch_shard as fetch_shard
    from monarch.tensor_engine._calls.shards import inspect as inspect
    from monarch.tensor_engine._calls.shards import show as show
    from monarch.tensor_engine._calls.waiting import waiting_for_values as waiting_for_values
    from monarch.tensor_engine._errors import DeviceException as DeviceException
    from monarch.tensor_engine._errors import RemoteException as RemoteException
    from monarch.tensor_engine._objects.mesh import DeviceMesh as DeviceMesh
    from monarch.tensor_engine._objects.mesh import RemoteProcessGroup as RemoteProcessGroup
    from monarch.tensor_engine._objects.mesh import get_active_mesh as get_active_mesh
    from monarch.tensor_engine._objects.mesh import no_mesh as no_mesh
    from monarch.tensor_engine._objects.opaque import OpaqueRef as OpaqueRef
    from monarch.tensor_engine._objects.over_trees import reduce as reduce
    from monarch.tensor_engine._objects.over_trees import reduce_ as reduce_
    from monarch.tensor_engine._objects.over_trees import slice_mesh as slice_mesh
    from monarch.tensor_engine._objects.over_trees import to_mesh as to_mesh
    from monarch.tensor_engine._objects.spawning import spawn_tensor_engine as spawn_tensor_engine
    from monarch.tensor_engine._objects.stream import Stream as Stream
    from monarch.tensor_engine._objects.stream import get_active_stream as get_active_stream
    from monarch.tensor_engine._objects.tensor import Tensor as Tensor

# The tensor engine's names are left out: `import *` would load torch, and hide `compile`.
__all__ = [
    "ActorFuture",
    "Extent",
    "NDSlice",
    "Shape",
    "clear_runtime_config",
    "configure",
    "configured",
    "get_global_config",
    "get_runtime_config",
]

_aliases.install()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        return _aliases.look_up(__name__, name)

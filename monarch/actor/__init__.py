"""Actors, and the meshes of hosts and procs that they run on. See docs/actors.md."""

from functools import partial
from typing import TYPE_CHECKING

from monarch import _aliases
from monarch.actor import _script_lookup as _script_lookup
from monarch.actor._actor import Actor
from monarch.actor._actor_mesh import ActorMesh
from monarch.actor._backend_choice import enable_transport, shutdown_context
from monarch.actor._channels import Channel, port, ranked_port
from monarch.actor._constructors import (
    hosts_from_config,
    local_host_mesh,
    local_proc_mesh,
    proc_mesh,
    sim_proc_mesh,
    this_host,
    this_proc,
)
from monarch.actor._context import (
    Context,
    MonarchContext,
    config,
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from monarch.actor._debugging import debug_client, debug_controller
from monarch.actor._decorators import (
    EndpointProperty,
    concurrent_endpoint,
    endpoint,
    returns_future,
)
from monarch.actor._endpoint import Accumulator, Endpoint, as_endpoint, send
from monarch.actor._host_mesh import HostMesh, default_bootstrap_cmd
from monarch.actor._monitor import ProcEvent
from monarch.actor._proc_mesh import ProcMesh
from monarch.actor._singletons import get_or_spawn_controller
from monarch.actor._status import MeshStatus
from monarch.actor._value_mesh import ValueMesh
from monarch.actor._workers import (
    attach,
    attach_to_workers,
    run_worker_loop_forever,
    run_worker_loop_until_shutdown,
    start_worker_loop_forever,
)
from monarch.runtime.errors import ActorError, MeshFailure, QueueFullError, SupervisionError
from monarch.runtime.nodes import unhandled_fault_hook
from monarch.runtime.proc import Future
from monarch.runtime.proc.calling import Port, PortReceiver
from monarch.runtime.settings import ChannelTransport
from monarch.shape import Extent, Point

if TYPE_CHECKING:
    from monarch.telemetry import get_meter, span, traced
else:
    __getattr__ = partial(_aliases.look_up, __name__)

ActorFuture = Future
ActorMeshRef = ActorMesh

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorFuture",
    "ActorMesh",
    "ActorMeshRef",
    "Channel",
    "ChannelTransport",
    "Context",
    "Endpoint",
    "EndpointProperty",
    "Extent",
    "Future",
    "HostMesh",
    "MeshFailure",
    "MeshStatus",
    "MonarchContext",
    "Point",
    "Port",
    "PortReceiver",
    "ProcEvent",
    "ProcMesh",
    "QueueFullError",
    "SupervisionError",
    "ValueMesh",
    "as_endpoint",
    "attach",
    "attach_to_workers",
    "concurrent_endpoint",
    "config",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "debug_client",
    "debug_controller",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_meter",
    "get_or_spawn_controller",
    "hosts_from_config",
    "local_host_mesh",
    "local_proc_mesh",
    "port",
    "proc_mesh",
    "ranked_port",
    "returns_future",
    "run_worker_loop_forever",
    "run_worker_loop_until_shutdown",
    "send",
    "shutdown_context",
    "sim_proc_mesh",
    "span",
    "start_worker_loop_forever",
    "this_host",
    "this_proc",
    "traced",
    "unhandled_fault_hook",
]

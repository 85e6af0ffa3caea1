"""Import paths that programs use, and the modules where their names really live."""

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ACTOR = "monarch.actor"
_BINDINGS = "monarch._rust_bindings.monarch_hyperactor"
_SOURCE = "monarch._src.actor"
_RECORDS = "monarch._compat.records"
_NOT_OFFERED = "monarch._compat.not_offered"

_ENGINE = "monarch.tensor_engine"
_ERRORS = {f"{_ENGINE}._errors": "DeviceException RemoteException"}
_FETCH = {f"{_ENGINE}._calls.shards": "fetch_shard inspect show"}
_FUTURE = {f"{_ENGINE}._calls.fetch": "Future"}
_MESH = {f"{_ENGINE}._objects.mesh": "DeviceMesh RemoteProcessGroup get_active_mesh no_mesh"}
_OPAQUE_REF = {f"{_ENGINE}._objects.opaque": "OpaqueRef"}
_STREAM = {f"{_ENGINE}._objects.stream": "Stream get_active_stream"}
_TENSOR = {f"{_ENGINE}._objects.tensor": "Tensor"}
_COMMUNICATION = {f"{_ENGINE}._objects.over_trees": "reduce reduce_ slice_mesh to_mesh"}
_SPAWN = {f"{_ENGINE}._objects.spawning": "spawn_tensor_engine"}

# Import path: {real module: names}
ALIASES: dict[str, dict[str, str]] = {
    "monarch": {
        _ACTOR: "ActorFuture",
        "monarch.config": (
            "clear_runtime_config configure configured get_global_config get_runtime_config"
        ),
        "monarch.shape": "Extent NDSlice Shape",
        "monarch.gradient": "grad_function grad_generator",
        "monarch.simulator": "Simulator set_meta",
        f"{_ENGINE}._calls.coalescing": "coalescing",
        f"{_ENGINE}._calls.compile": "compile",
        f"{_ENGINE}._calls.remote": "call_on_shard_and_fetch function_resolvers remote",
        f"{_ENGINE}._calls.waiting": "waiting_for_values",
        **_ERRORS | _FETCH | _FUTURE | _MESH | _OPAQUE_REF | _STREAM | _TENSOR,
        **_COMMUNICATION | _SPAWN,
    },
    _ACTOR: {"monarch.telemetry": "get_meter span traced"},
    "monarch.actor_mesh": {
        _ACTOR: (
            "Accumulator Actor ActorError ActorMeshRef Endpoint Future MonarchContext Point Port"
            " PortReceiver ValueMesh current_actor_name current_rank current_size endpoint port"
            " ranked_port send"
        )
    },
    "monarch.common.shape": {"monarch.shape": "NDSlice Shape Slice"},
    "monarch.common._coalescing": {
        f"{_ENGINE}._calls.coalescing": "coalescing",
        f"{_ENGINE}._calls.compile": "compile",
    },
    "monarch.common.device_mesh": _MESH | {f"{_ENGINE}._objects.over_trees": "slice_mesh to_mesh"},
    "monarch.common.future": _FUTURE,
    "monarch.common.invocation": _ERRORS,
    "monarch.common.opaque_ref": _OPAQUE_REF,
    "monarch.common.remote": {
        f"{_ENGINE}._calls.remote": "Remote call_on_shard_and_fetch remote remote_identity"
    },
    "monarch.common.stream": _STREAM,
    "monarch.common.tensor": _TENSOR | _COMMUNICATION,
    "monarch.common.tree": {f"{_ENGINE}._wire.trees": "flatten"},
    "monarch.fetch": _FETCH,
    "monarch.gradient_generator": {
        "monarch.gradient": "GradGenerator grad_function grad_generator gradient_execution_order"
    },
    "monarch.mesh_controller": _SPAWN | {f"{_ENGINE}._errors": "RemoteException"},
    "monarch.utils": {"monarch.spmd._setup": "setup_env_for_distributed"},
    "monarch._testing": {f"{_ENGINE}._mock": "mock_mesh"},
    "monarch.future": {_ACTOR: "ActorFuture"},
    "monarch.proc_mesh": {_ACTOR: "ProcMesh local_proc_mesh proc_mesh sim_proc_mesh"},
    "monarch.tensor_engine": {
        "monarch.rdma": "RDMABuffer RDMAReadTransferWarning RDMAWriteTransferWarning is_available"
    },
    f"{_SOURCE}.actor_mesh": {"monarch._compat.started": "_context"},
    f"{_SOURCE}.mock": {"monarch.actor._patching": "patch_actor"},
    "monarch.tools.config": {_RECORDS: "Config Workspace"},
    "monarch.tools.config.workspace": {_RECORDS: "Workspace"},
    "monarch.tools.network": {_RECORDS: "AddrType"},
    # These import, and raise an error when they are used.
    f"{_BINDINGS}.alloc": {_NOT_OFFERED: "AllocConstraints"},
    f"{_SOURCE}.allocator": {_NOT_OFFERED: "RemoteAllocator TorchXRemoteAllocInitializer"},
    "monarch.job": {_NOT_OFFERED: "PortForwarder"},
    "monarch.job.spmd": {_NOT_OFFERED: "SPMDJob serve"},
    "monarch.tools.commands": {
        _NOT_OFFERED: "create get_or_create info kill kill_and_confirm server_ready"
    },
    "monarch.tools.components.hyperactor": {_NOT_OFFERED: "host_mesh"},
}


def _under(package: str, modules: str, *homes: str) -> dict[str, tuple[str, ...]]:
    return {f"{package}.{module}": homes for module in modules.split()}


# Meta's private modules. Each has every public name of ours on its subject, since Meta has moved
# names among them from release to release. Import path: the modules whose `__all__` it has.
MIRRORS: dict[str, tuple[str, ...]] = {
    **_under(_SOURCE, "actor_mesh bootstrap concurrent endpoint future host_mesh", _ACTOR),
    **_under(_SOURCE, "proc_mesh returns_future supervision", _ACTOR),
    **_under(_SOURCE, "debugger.debug_controller", _ACTOR),
    **_under(_SOURCE, "telemetry", "monarch.telemetry"),
    **_under(_SOURCE, "shape", "monarch.shape"),
    **_under(_BINDINGS, "channel config", "monarch.config"),
    **_under(_BINDINGS, "proc_mesh supervision", _ACTOR),
    **_under(_BINDINGS, "shape", "monarch.shape"),
    **_under("monarch._src.job", "host_mesh job job_state process shell slurm", "monarch.job"),
    **_under("monarch._src.job", "job_components telemetry_config", "monarch.job"),
    **_under("monarch._src.job", "kubernetes", "monarch.job.kubernetes"),
    **_under("monarch._src.job", "spmd", "monarch.job.spmd"),
    **_under("monarch._src.rdma", "rdma", "monarch.rdma"),
    **_under("monarch._src", "spmd", "monarch.spmd"),
    **_under("monarch._src.spmd", "actor", "monarch.spmd"),
    **_under("monarch._src.spmd", "host_mesh", "monarch.job.spmd"),
    **_under("monarch.simulator", "config interface", "monarch.simulator"),
}

# Pickles that an earlier release saved name things by the private modules that then defined them.
MOVED: dict[str, dict[str, str]] = {
    "monarch.actor._controllers": {_ACTOR: "get_or_spawn_controller"},
    "monarch.actor._jobs": {_ACTOR: "ChannelTransport enable_transport shutdown_context"},
    "monarch.debugger._desk": {"monarch.debugger": "ParkedRank"},
    "monarch.runtime.client": {_ACTOR: "unhandled_fault_hook"},
    "monarch.runtime.future": {_ACTOR: "Future"},
    "monarch.runtime.ports": {_ACTOR: "Port PortReceiver"},
    "monarch.simulator._costs": {"monarch.simulator": "Device"},
    "monarch.runtime.trace": {"monarch.runtime.observe.event": "Event"},
    f"{_ENGINE}._communication": _COMMUNICATION,
    f"{_ENGINE}._compile": {"monarch": "compile"},
    f"{_ENGINE}._fetch": _FUTURE,
    f"{_ENGINE}._mesh": _MESH,
    f"{_ENGINE}._opaque": _OPAQUE_REF,
    f"{_ENGINE}._recording": {"monarch": "coalescing"},
    # A pickled Remote names the two private functions.
    f"{_ENGINE}._remote": {
        f"{_ENGINE}._calls.remote": "Remote call_on_shard_and_fetch remote _identity _resolve",
        **_FETCH,
    },
    f"{_ENGINE}._stream": _STREAM,
    f"{_ENGINE}._tensor": _TENSOR,
    f"{_ENGINE}._trees": {f"{_ENGINE}._wire.trees": "flatten"},
}
_PATHS: dict[str, dict[str, str]] = {path: {} for path in MIRRORS} | ALIASES | MOVED

# Those that are attributes of `monarch` with no import of their own.
SUBMODULES = ("builtins", "memory", "profiler", "random", "timer")


def look_up(path: str, name: str) -> Any:
    if name == "__all__":
        return [it for it in names_in(path) if not it.startswith("_")]
    # Tools ask every loaded module for names such as `__file__`, which must not import anything.
    for module, names in () if name.startswith("__") else _homes(path):
        if name in names:
            value = getattr(importlib.import_module(module), name)
            setattr(sys.modules[path], name, value)  # pickle asks again for each message
            return value
    if name in SUBMODULES if path == "monarch" else _is_alias(f"{path}.{name}"):
        return importlib.import_module(f"{path}.{name}")
    raise AttributeError(f"module {path!r} has no attribute {name!r}")


def names_in(path: str) -> list[str]:
    return [name for _, names in _homes(path) for name in names]


def _homes(path: str) -> Iterator[tuple[str, list[str]]]:
    for module, names in _PATHS.get(path, {}).items():
        yield module, names.split()
    for module in MIRRORS.get(path, ()):
        yield module, importlib.import_module(module).__all__


def _is_package(path: str) -> bool:
    return any(alias.startswith(f"{path}.") for alias in _PATHS)


def _is_alias(path: str) -> bool:
    return path in _PATHS or _is_package(path)


class _Importer:
    def find_spec(self, path: str, *_: object) -> ModuleSpec | None:
        if _is_alias(path):
            return ModuleSpec(path, self, is_package=_is_package(path))  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=partial(look_up, module.__name__))


def install() -> None:
    sys.meta_path.append(_Importer())

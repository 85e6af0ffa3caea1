"""Stock `torch.distributed`: every backend is the simulated one, and its globals are per proc."""

import contextlib
import importlib
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from typing import Any, Final

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import register
from monarch.sim._torch import fake, labels, meeting
from monarch.sim._torch.collectives import Part
from monarch.sim._torch.cuda import gpus_of
from monarch.sim._torch.exchange import abridge
from monarch.sim._torch.group_backends import GroupBackends
from monarch.sim._torch.groups import SimGroup
from monarch.sim._torch.stand_ins import note_missing, replace, replace_class
from monarch.sim._torch.stores import SimStore
from monarch.sim._torch.work import NCCL_TIMEOUT, SimWork
from monarch.sim._waits import line_to_warn_at

c10d: Any = distributed_c10d
_KEEP_A_RANK: Final = (
    *("accelerate", "deepspeed", "lightning", "lightning_fabric", "pytorch_lightning"),
    *("megatron", "torchtitan"),
)
_TABLES: Final = (
    "_pg_map",
    "_pg_names",
    "_pg_group_ranks",
    "_pg_backend_config",
    "_tags_to_pg",
    "_pg_to_tag",
)

_reducers_gpus: "weakref.WeakKeyDictionary[Any, int | None]" = weakref.WeakKeyDictionary()


class OwnGlobals:
    """One proc's values of the globals that `torch.distributed` sets."""

    def __init__(self) -> None:
        self.job = ""  # names the latest default group, the same on all its ranks
        self.stores: list[SimStore] = []  # C++ does not keep their Python halves alive
        self._excepthook = sys.excepthook
        self._values: dict[str, Any] = {name: {} for name in _TABLES}
        self._values.update(
            _world=c10d._World(), _group_count=0, _backend=None, _default_pg_init_method=None
        )

    def swap(self) -> None:
        """Trades them with those in place."""
        namespace = vars(c10d)
        incoming, self._values = self._values, {name: namespace[name] for name in self._values}
        namespace.update(incoming)
        sys.excepthook, self._excepthook = self._excepthook, sys.excepthook
        # Functional collectives find groups by name, in C++.
        for name in self._values["_pg_names"].values():
            c10d._unregister_process_group(name)
        for group, name in c10d._pg_names.items():
            c10d._register_process_group(name, group)


def _name_group(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    proc.world.overlay(OwnGlobals)  # this is the first step that changes any
    return original(*args, **kwargs)


def _default_timeout(proc: SimProc, original: Any, backend: str) -> Any:
    return NCCL_TIMEOUT if backend == "nccl" else original(backend)


def _new_store(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> SimStore:
    stores = proc.world.overlay(OwnGlobals).stores
    stores.append(SimStore(proc, *args, **kwargs))
    return stores[-1]


class _Backend:
    """Answers torch when it turns to a group's C++ backend."""

    supports_coalescing = supports_splitting = supports_time_estimate = False

    def __init__(self, group: SimGroup) -> None:
        self._group = group
        self.set_timeout = self._set_default_timeout = group.set_timeout

    @property
    def options(self) -> SimpleNamespace:
        return SimpleNamespace(_timeout=self._group.member.timeout)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """torch changes the timeout only of the backends that it knows."""
        return getattr(c10d, "ProcessGroupGloo", _Backend)


class _StockGroup(SimGroup):
    served: tuple[SimStore, ...] = ()
    config = ""  # such as "cpu:gloo,cuda:nccl"
    first_timeout: timedelta | None = None
    backends: GroupBackends

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device(pair.partition(":")[0]) for pair in self.config.split(",")]

    def barrier(self, opts: Any = None) -> SimWork:
        work = super().barrier(opts)
        if (timeout := getattr(opts, "timeout", None)) and timeout > timedelta(0):
            work.time_limit = timeout
        return work

    def _transfer(self, part: Part, peer: int | None, tag: int) -> SimWork:
        work = super()._transfer(part, peer, tag)
        if part.backend == "gloo":
            work.time_limit = self.first_timeout  # gloo changes only that of its collectives
        return work

    def _begin(self, post: Callable[..., SimWork], part: Part, *details: Any) -> SimWork:
        begin = partial(super()._begin, post, part, *details)
        return self.backends.begin(begin, part, self._coalesced is not None, *details)

    def shutdown(self) -> None:
        super().shutdown()
        self._release()

    def abort(self) -> None:
        super().abort()
        self._release()

    def _has_hooks(self) -> bool:
        return False  # torch's own would look for a C++ backend

    def _get_backend(self, device: torch.device) -> _Backend:
        return _Backend(self)

    def _release(self) -> None:
        self.backends.close()
        gpus_of(self.member.proc).nccl_members.pop(self.member, None)
        for store in self.served:
            store.server.in_use = False


def _end_group(how: str, proc: SimProc, original: Any, group: Any) -> None:
    """torch 2.6 ends a group through its C++ backend; later ones call the group's own method."""
    if isinstance(group, SimGroup):
        getattr(group, how)()
    else:
        original(group)


def _new_group(
    proc: SimProc,
    original: Any,
    size: int,
    rank: int,
    ranks: list[int],
    backend: str,
    store: dist.Store,
    name: str,
    backend_options: Any = None,
    timeout: timedelta | None = None,
    pg_tag: str | None = None,
    device_id: torch.device | None = None,
    group_desc: str | None = None,
    **newer_options: object,
) -> tuple[Any, dist.Store | None]:
    if wanted := [option for option, value in newer_options.items() if value]:
        raise NotImplementedError(f"a process group's {', '.join(wanted)} is not simulated")
    if backend == "fake":
        return original(size, rank, ranks, backend, store, name, backend_options, timeout, pg_tag)  # type: ignore[no-any-return]
    if device_id is not None and (device_id.index or 0) >= (count := gpus_of(proc).count):
        raise ValueError(f"device_id {device_id} is out of range: this proc sees {count} GPUs")
    config = "cpu:gloo,cuda:nccl" if backend == "undefined" else _config(backend)
    own = proc.world.overlay(OwnGlobals)
    if size > 1 and proc.channel is None:
        _warn_of_shared_ranks(proc)
    if pg_tag and (existing := c10d._find_pg_by_ranks_and_tag(pg_tag, ranks)):
        return existing, c10d._world.pg_map[existing][1]
    if ranks and dist.get_rank() not in ranks:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    if ranks:
        label = f"group {name} (global ranks {abridge(ranks)})"
        member = meeting.join(proc, f"{own.job}/{name}/{ranks}", rank, size, label, ranks=ranks)
    else:
        # Any store can say who shares it, without a wait that would block the simulation.
        token = store.compare_set("monarch/job", "", str(proc.pid)).decode()
        member = meeting.join(proc, f"job {token}", rank, size, "the default group", whole=True)
        own.job = member.meeting.serial
    # DDP would look inside a group that called itself "gloo".
    group = _StockGroup(member, name, "nccl" if backend == "nccl" else "simulated")
    group.setGroupDesc(group_desc or "undefined")
    group.member.timeout = group.first_timeout = timeout
    group.config = config
    group.backends = GroupBackends(proc, member, config)
    if not ranks:
        group.served = tuple(s for s in own.stores[-1:] if s.is_for_init and s.server.proc is proc)
    if not ranks or "gloo" in config:  # NCCL connects at its first collective
        group.connect("new_group" if ranks else "init_process_group")
    if backend == "nccl" or device_id is not None:
        gpus_of(proc).use()
    if device_id is not None:
        group.backends.claim(device_id.index or 0)
    if "nccl" in config:
        gpus_of(proc).nccl_members[member] = None
    prefixed = dist.PrefixStore(f"{name}/", store)
    _record(group, name, backend, config, prefixed, pg_tag)
    return group, prefixed


def _warn_of_shared_ranks(proc: SimProc) -> None:
    if library := next((name for name in _KEEP_A_RANK if name in sys.modules), None):
        proc.world.warn(
            f"{library} keeps its rank in a global, which all the procs of this simulation share."
            ' Give each a process with Simulation(isolation="process"), or --isolation process',
            *line_to_warn_at(),
        )


def _config(backend: str) -> str:
    config = c10d.BackendConfig(backend)
    if unknown := set(config.get_device_backend_map().values()) - {*dist.Backend.backend_list}:
        raise ValueError(f"Unknown backend type {unknown.pop()}")
    return str(config)


def _record(
    group: SimGroup, name: str, backend: str, config: str, store: dist.Store, tag: str | None
) -> None:
    world = c10d._world
    world.pg_map[group] = (backend, store)
    world.pg_names[group] = name
    world.pg_backend_config[group] = config
    c10d._register_process_group(name, group)
    if not tag:
        world.tags_to_pg.setdefault("", []).append(group)
    world.pg_to_tag[group] = f"user:{tag}" if tag else f"ptd:{name}"
    world.tags_to_pg.setdefault(world.pg_to_tag[group], []).append(group)


def _verify_params(proc: SimProc, original: Any, group: Any, params: Any, logger: Any) -> None:
    """DDP would send the shapes in a cuda tensor, and a fake one holds nothing."""
    if isinstance(group, _StockGroup) and params and params[0].is_cuda:
        group.backends.claim(params[0].device.index)
    if proc.world.tensors == "fake":
        params = [torch.empty((), dtype=p.dtype, device="cpu").expand(p.shape) for p in params]
    original(group, params, logger)


def _rebuild_buckets(proc: SimProc, original: Any, reducer: Any) -> bool:
    """Likewise, for their new order. With a `device` it matters: the first bucket holds all."""
    if proc.gpus is not None and proc.gpus.meter is not None and proc.gpus.in_use:
        with proc.gpus.metering(_reducers_gpus.get(reducer), "gradients"):
            return bool(original(reducer))
    is_fake = proc.gpus is not None and proc.gpus.fake and proc.gpus.in_use
    return False if is_fake else bool(original(reducer))


def _new_reducer(proc: SimProc, original: Any, reducer: Any, /, *args: Any, **kwargs: Any) -> None:
    """DDP makes its buckets in C++, where their memory would not count."""
    parameters = args[0] if args else kwargs["params"]
    index = labels.index_of(labels.memory_of(parameters[0]))
    with gpus_of(proc).metering(index, "gradients"):
        original(reducer, *args, **kwargs)
    _reducers_gpus[reducer] = index


def _broadcast_coalesced(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> None:
    """DDP copies parameters and buffers in C++, where known values would go stale."""
    is_fake = proc.gpus is not None and proc.gpus.fake and proc.gpus.in_use
    first = next(labels.tensors_in((*args, *kwargs.values())), None)
    with (
        gpus_of(proc).metering(None if first is None else labels.index_of(labels.memory_of(first))),
        fake.reading_zeros(proc.world) if is_fake else contextlib.nullcontext(),
    ):
        original(*args, **kwargs)


def _object_device(proc: SimProc, original: Any, group: Any = None) -> Any:
    """NCCL's would be the GPU, where a large pickle would be lost if tensors are fake."""
    return "cpu" if isinstance(group or c10d._get_default_group(), SimGroup) else original(group)


def _device_handle(proc: SimProc, original: Any, device_type: str = "cuda") -> Any:
    """A mesh of GPUs may count them before anything else has used one."""
    if device_type == "cuda":
        gpus_of(proc).use()
    return original(device_type)


def _mesh_owner(mesh: DeviceMesh) -> object:
    """Part of a mesh's hash, which keeps ranks out of each other's entries in DTensor's caches."""
    proc = here.proc
    return vars(mesh).get("_thread_id") if proc is None else hash((proc.job, proc.pid))


def _set_mesh_owner(mesh: DeviceMesh, value: object) -> None:
    vars(mesh)["_thread_id"] = value


def _new_init_store(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> SimStore:
    store = _new_store(proc, original, *args, **kwargs)
    store.is_for_init = True
    return store


def install() -> None:
    replace(c10d, "_process_group_name", _name_group)
    replace(c10d, "_get_default_timeout", _default_timeout)
    replace(c10d, "_new_process_group_helper", _new_group)
    for how in ("shutdown", "abort"):
        replace(c10d, f"_{how}_backend", partial(_end_group, how), optional="gone by torch 2.11")
    replace(dist, "is_nccl_available", lambda proc, original: True)
    replace_class(dist, "TCPStore", _new_store, SimStore)
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    replace_class(rendezvous, "TCPStore", _new_init_store, SimStore)
    replace(dist, "_verify_params_across_processes", _verify_params)
    replace(dist.Reducer, "__init__", _new_reducer)
    replace(dist.Reducer, "_rebuild_buckets", _rebuild_buckets)
    replace(dist, "_broadcast_coalesced", _broadcast_coalesced)
    replace(c10d, "_get_object_coll_device", _object_device)
    replace(device_mesh, "_get_device_handle", _device_handle)
    # Only instances have this attribute, so look for the code that sets it.
    if "_thread_id" not in DeviceMesh.__init__.__code__.co_names:
        note_missing(DeviceMesh, "_thread_id")
    owner: Any = property(_mesh_owner, _set_mesh_owner)
    register(DeviceMesh, "_thread_id", object(), owner)

"""`torch.cuda` and `torch.accelerator`, as a simulated proc sees them."""

import contextlib
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Final, NamedTuple

import torch
import torch.cuda.nccl
from torch.nn.parallel import _functions

from monarch.sim._backend import SimProc
from monarch.sim._stand_ins.registry import is_importing_library
from monarch.sim._torch import cuda_streams
from monarch.sim._torch.cuda import Gpus, gpus_of
from monarch.sim._torch.stand_ins import replace, replace_class

_NAME: Final = "Simulated GPU"
_MEMORY_BYTES: Final = 80 * 2**30
_CAPABILITY: Final = (9, 0)
_RNG_STATE: Final = struct.Struct("QQ")
# The rest of torch would go on to call into CUDA itself, so it is told about the real machine.
_ALWAYS_TOLD: Final = ("torch.amp", "torch.cuda", "torch.distributed.distributed_c10d")
_TOLD_ONCE_IN_USE: Final = (
    "torch._utils",
    "torch.distributed",
    "torch.nn.parallel",
    "torch.random",
    "torch.utils.checkpoint",
)


def _is_told(gpus: Gpus) -> bool:
    """Whether the code that asks about GPUs should hear of the simulated ones."""
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__") or "").startswith(_GO_BETWEENS):
        frame = frame.f_back
    if module.partition(".")[0] == "torch":
        told = _ALWAYS_TOLD + _TOLD_ONCE_IN_USE if gpus.in_use else _ALWAYS_TOLD
        if not module.startswith(told):
            return False
    return not is_importing_library()  # what a library learns then, it keeps


_GO_BETWEENS: Final = ("monarch.sim._torch", "torch.accelerator")


def _query(answer: Callable[..., Any]) -> Callable[..., Any]:
    def virtual(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        gpus = gpus_of(proc)
        return answer(gpus, *args, **kwargs) if _is_told(gpus) else original(*args, **kwargs)

    return virtual


def _action(act: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proc, original, /, *args, **kwargs: act(gpus_of(proc), *args, **kwargs)


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _accelerator(gpus: Gpus, check_available: bool = False) -> torch.device:
    return torch.device("cuda")


def _any_stream(proc: SimProc, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.Stream`, which is the accelerator's unless it is given another device."""
    gpus, device = gpus_of(proc), args[0] if args else kwargs.get("device")
    is_cuda = _is_told(gpus) if device is None else gpus.index_for(device) is not None
    if "stream_id" in kwargs or not is_cuda:
        return original(*args, **kwargs)
    return cuda_streams.new_stream(gpus, *args, **kwargs)


_index: Final = Gpus.index_of_device


def _set_device(gpus: Gpus, device: Any) -> None:
    if (index := _index(gpus.use(), device)) >= 0:
        gpus.thread().device, gpus.has_chosen = gpus.require(index), True


@contextlib.contextmanager
def _on_device(gpus: Gpus, device: Any) -> Iterator[None]:
    previous = gpus.current
    _set_device(gpus, device)
    try:
        yield
    finally:
        gpus.thread().device = previous


def _name(gpus: Gpus, device: Any = None) -> str:
    return _NAME if gpus.meter is None else f"Simulated {gpus.meter.device.name}"


def _total_bytes(gpus: Gpus) -> int:
    return _MEMORY_BYTES if gpus.meter is None else int(min(gpus.meter.device.memory, 2**63))


def _properties(gpus: Gpus, device: Any = None) -> SimpleNamespace:
    major, minor = _CAPABILITY
    return SimpleNamespace(
        name=_name(gpus),
        major=major,
        minor=minor,
        total_memory=_total_bytes(gpus),
        multi_processor_count=132,
    )


class _Usage(NamedTuple):
    allocated: int
    peak_allocated: int
    reserved: int
    peak_reserved: int


def _usage(gpus: Gpus, device: Any = None) -> _Usage:
    index = _index(gpus, device)
    if gpus.meter is None:
        return _Usage(*(gpus.ledger.held[index], gpus.ledger.peak[index]) * 2)
    memory = gpus.meter.memory(index)
    return _Usage(
        memory.allocator.allocated_bytes,
        memory.peak_allocated_bytes,
        memory.allocator.reserved_bytes,
        memory.peak_reserved_bytes,
    )


def _reset_peak(gpus: Gpus, device: Any = None) -> None:
    index = _index(gpus, device)
    gpus.ledger.peak[index] = gpus.ledger.held[index]
    if gpus.meter is not None:
        gpus.meter.memory(index).reset_peaks()


def _empty_cache(gpus: Gpus) -> None:
    if gpus.meter is not None:
        gpus.meter.empty_cache()


def _memory_stats(gpus: Gpus, device: Any = None) -> dict[str, int]:
    stats: dict[str, int] = defaultdict(int)
    usage = _usage(gpus, device)
    for kind in ("allocated", "reserved", "active", "requested"):
        figures = usage[2:] if kind == "reserved" else usage[:2]
        stats[f"{kind}_bytes.all.current"], stats[f"{kind}_bytes.all.peak"] = figures
    return stats


def _memory_summary(gpus: Gpus, device: Any = None, abbreviated: bool = False) -> str:
    usage = _usage(gpus, device)
    return f"{_name(gpus)}: {usage.allocated} bytes allocated, at most {usage.peak_allocated}"


def _free_and_total(gpus: Gpus, device: Any = None) -> tuple[int, int]:
    return max(0, _total_bytes(gpus) - _usage(gpus, device).reserved), _total_bytes(gpus)


def _get_rng_state(gpus: Gpus, device: Any = None) -> torch.Tensor:
    state = _RNG_STATE.pack(gpus.generator.seed, gpus.generator.offset)
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)  # no op, for a mesh to take


def _set_rng_state(gpus: Gpus, new_state: torch.Tensor, device: Any = None) -> None:
    gpus.generator.set(*_RNG_STATE.unpack(bytes(new_state.tolist())))


def _set_rng_states(gpus: Gpus, new_states: Any) -> None:
    _set_rng_state(gpus, list(new_states)[gpus.current])


def _seed(gpus: Gpus, seed: int | None = None) -> None:
    gpus.generator.set(gpus.proc.entropy.getrandbits(64) if seed is None else int(seed))


_QUERIES: Final[dict[str, Callable[..., Any]]] = {
    "is_available": lambda gpus: gpus.count > 0,
    "device_count": lambda gpus: gpus.count,
    "is_initialized": lambda gpus: gpus.has_chosen or bool(gpus.ledger.peak),
    "is_bf16_supported": lambda *_, **__: True,
    "is_current_stream_capturing": lambda gpus: False,
}
_ACTIONS: Final[dict[str, Callable[..., Any]]] = {
    "init": lambda gpus: _set_device(gpus, None),
    "current_device": _index,
    "set_device": _set_device,
    "get_device_name": _name,
    "get_device_capability": lambda gpus, device=None: _CAPABILITY,
    "get_device_properties": _properties,
    "synchronize": cuda_streams.synchronize,
    "current_stream": cuda_streams.current_stream,
    "default_stream": cuda_streams.default_stream,
    "set_stream": cuda_streams.set_stream,
    "stream": cuda_streams.on_stream,
    "manual_seed manual_seed_all seed seed_all": _seed,
    "initial_seed": lambda gpus: gpus.generator.seed,
    "get_rng_state": _get_rng_state,
    "set_rng_state": _set_rng_state,
    "get_rng_state_all": lambda gpus: [_get_rng_state(gpus) for _ in range(gpus.count)],
    "set_rng_state_all": _set_rng_states,
    "memory_allocated": lambda gpus, device=None: _usage(gpus, device).allocated,
    "memory_reserved": lambda gpus, device=None: _usage(gpus, device).reserved,
    "max_memory_allocated": lambda gpus, device=None: _usage(gpus, device).peak_allocated,
    "max_memory_reserved": lambda gpus, device=None: _usage(gpus, device).peak_reserved,
    "empty_cache": _empty_cache,
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached": _reset_peak,
    "memory_stats": _memory_stats,
    "memory_summary": _memory_summary,
    "mem_get_info": _free_and_total,
    "_sleep ipc_collect reset_accumulated_memory_stats": _nothing,
    "set_per_process_memory_fraction set_sync_debug_mode": _nothing,
}
# What `torch.accelerator` has too, under the same names.
_SHARED: Final = "is_available device_count synchronize current_stream set_stream"
_SHARED_LATER: Final = """get_device_capability memory_allocated memory_reserved
    max_memory_allocated max_memory_reserved reset_peak_memory_stats memory_stats empty_cache
    reset_accumulated_memory_stats"""
_NEWER: Final = "torch 2.6 does not have it"


def install() -> None:
    queries = {name: _query(answer) for name, answer in _QUERIES.items()}
    actions = {name: _action(act) for names, act in _ACTIONS.items() for name in names.split()}
    for name, virtual in (queries | actions).items():
        for home in (torch.cuda.random, torch.cuda.memory):  # libraries use these names too
            if name in home.__all__:
                replace(home, name, virtual)
        replace(torch.cuda, name, virtual)
    _install_accelerator(queries | actions)
    replace(torch._C, "_get_accelerator", _query(_accelerator))
    replace_class(torch.cuda, "device", _action(_on_device))
    replace_class(torch.cuda, "Stream", _action(cuda_streams.new_stream), cuda_streams.CudaStream)
    replace_class(torch.cuda, "Event", _action(cuda_streams.CudaEvent), cuda_streams.CudaEvent)
    # In a CUDA build with no driver, it leaves torch a pointer into the calling thread's memory.
    replace(torch._C, "_ensureCUDADeviceGuardSet", _nothing, optional=_NEWER)
    replace(_functions, "_get_stream", _action(cuda_streams.copy_stream))
    replace(torch.cuda.nccl, "version", _action(lambda gpus: (2, 27, 0)))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        replace(torch.cuda.nvtx, name, _nothing)


def _install_accelerator(of_cuda: dict[str, Callable[..., Any]]) -> None:
    module = torch.accelerator
    for name in _SHARED.split():
        replace(module, name, of_cuda[name])
    for name in _SHARED_LATER.split():
        replace(module, name, of_cuda[name], optional=_NEWER)
    replace(module, "current_accelerator", _query(_accelerator))
    for index in ("index", "idx"):
        replace(module, f"current_device_{index}", of_cuda["current_device"])
        replace(module, f"set_device_{index}", of_cuda["set_device"])
    replace(module, "get_memory_info", of_cuda["mem_get_info"], optional=_NEWER)
    replace_class(torch, "Stream", _any_stream, cuda_streams.CudaStream)
    replace_class(module, "device_index", _action(_on_device), optional=_NEWER)

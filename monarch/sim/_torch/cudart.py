"""`torch.cuda.cudart()`, as much of it as pins memory and drives a profiler."""

import enum
import functools
import importlib.util
from typing import Any, Final

import torch
import torch.cuda.profiler

from monarch.sim._backend import SimProc
from monarch.sim._carriers import here
from monarch.sim._stand_ins.registry import register
from monarch.sim._torch.stand_ins import replace, target

_PINNING: Final = "torch.cuda._pin_memory_utils"


class _Error(enum.IntEnum):
    success = 0


def _succeed(*args: Any) -> _Error:
    return _Error.success


class _Runtime:
    cudaError = _Error
    cudaHostRegister = cudaHostUnregister = staticmethod(_succeed)
    cudaProfilerStart = cudaProfilerStop = staticmethod(_succeed)

    def cudaGetErrorString(self, error: _Error) -> str:
        return "no error"

    def cudaMemGetInfo(self, device: int) -> Any:
        return torch.cuda.mem_get_info(device)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"torch.cuda.cudart().{name} is not simulated")


def _check_error(proc: SimProc, original: Any, res: int) -> None:
    if res != _Error.success:
        raise RuntimeError(f"CUDA error {res}")


def _unpin(original: Any, address: int) -> None:
    """A finalizer calls it, perhaps long after the proc that pinned the memory."""
    if here.proc is None and torch.cuda.is_initialized():
        original(address)


def install() -> None:
    for module in (torch.cuda, torch.cuda.profiler):
        replace(module, "cudart", lambda proc, original: _Runtime())
        replace(module, "check_error", _check_error)
    if importlib.util.find_spec(_PINNING):  # torch 2.6 does not have it
        module = importlib.import_module(_PINNING)
        if original := target(module, "unpin_memory"):
            register(module, "unpin_memory", original, functools.partial(_unpin, original))

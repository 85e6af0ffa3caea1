"""`torch.cuda.cudart()`, as much of it as pins memory and drives a profiler."""

import enum
from typing import Any

import torch
import torch.cuda.profiler

from monarch.sim._backend import SimProc
from monarch.sim._torch.stand_ins import replace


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


def install() -> None:
    for module in (torch.cuda, torch.cuda.profiler):
        replace(module, "cudart", lambda proc, original: _Runtime())
        replace(module, "check_error", _check_error)

"""Passing one thread's choice of GPU to others. CUDA starts each thread on the first."""

import sys


def chosen_gpu() -> int | None:
    """The index of this thread's GPU, if its process has started CUDA."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return int(torch.cuda.current_device())


def use_gpu(index: int) -> None:
    sys.modules["torch"].cuda.set_device(index)

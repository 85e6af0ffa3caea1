"""Prepares procs for `torch.distributed`, as torchrun would. See docs/spmd.md."""

from monarch.spmd._actor import SPMDActor
from monarch.spmd._setup import setup_torch_elastic_env, setup_torch_elastic_env_async
from monarch.spmd._torchrun import torchrun

__all__ = ["SPMDActor", "setup_torch_elastic_env", "setup_torch_elastic_env_async", "torchrun"]

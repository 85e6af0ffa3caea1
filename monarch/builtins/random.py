"""Torch's functions for seeds and generator states, run on the workers."""

import os

import torch

from monarch.tensor_engine._calls.remote import remote

__all__ = [
    "get_rng_state_all_cuda_remote",
    "get_rng_state_remote",
    "manual_seed_all_cuda_remote",
    "manual_seed_cuda_remote",
    "random_seed_remote",
    "seed_remote",
    "set_manual_seed_remote",
    "set_rng_state_all_cuda_remote",
    "set_rng_state_remote",
]


def _set_manual_seed(seed: int, process_idx: int = 0) -> None:
    """Seeds torch with `seed ^ process_idx`."""
    torch.manual_seed(int(seed) ^ int(process_idx))


def _seed() -> int:
    """From the proc's own entropy, which a simulation makes repeatable."""
    seed = int.from_bytes(os.urandom(8)) >> 1
    torch.manual_seed(seed)
    return seed


set_manual_seed_remote = remote(_set_manual_seed, propagate="inspect")
seed_remote = remote(_seed, propagate="inspect")
random_seed_remote = remote(_seed, propagate="inspect")
get_rng_state_remote = remote("torch.get_rng_state")
set_rng_state_remote = remote("torch.set_rng_state", propagate="inspect")
manual_seed_cuda_remote = remote("torch.cuda.manual_seed", propagate="inspect")
manual_seed_all_cuda_remote = remote("torch.cuda.manual_seed_all", propagate="inspect")
get_rng_state_all_cuda_remote = remote("torch.cuda.get_rng_state_all")
set_rng_state_all_cuda_remote = remote("torch.cuda.set_rng_state_all", propagate="inspect")

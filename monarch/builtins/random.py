"""Torch's functions for seeds and generator states, run on the workers."""

import os
from typing import Any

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
    """Seeds torch with `seed ^ process_idx` on each rank of the active mesh.

    Args:
        seed: An int, or a Tensor with one element on each rank.
        process_idx: Likewise. Give `mesh.rank(...)` for a different seed on each rank.
    """
    torch.manual_seed(int(seed) ^ int(process_idx))


def _seed() -> int:
    """Seeds torch on each rank of the active mesh from that proc's own entropy, which a simulation
    makes repeatable.

    Returns:
        The seed, to an adverb such as `call`. A plain call returns None.
    """
    seed = int.from_bytes(os.urandom(8)) >> 1
    torch.manual_seed(seed)
    return seed


def _of_torch(name: str, propagate: str | None, doc: str) -> Any:
    """By name, so that each rank finds its own, which a simulation may stand in for."""
    function = remote(name, propagate=propagate)
    function.__doc__ = doc
    return function


set_manual_seed_remote = remote(_set_manual_seed, propagate="inspect")
seed_remote = remote(_seed, propagate="inspect")
random_seed_remote = remote(_seed, propagate="inspect")
get_rng_state_remote = _of_torch(
    "torch.get_rng_state",
    None,
    """Returns the state of each rank's CPU generator, as a Tensor on the active mesh.""",
)
set_rng_state_remote = _of_torch(
    "torch.set_rng_state",
    "inspect",
    """Sets the state of each rank's CPU generator.

    Args:
        new_state: A result of `get_rng_state_remote`.
    """,
)
manual_seed_cuda_remote = _of_torch(
    "torch.cuda.manual_seed",
    "inspect",
    """Seeds the generator of each rank's own GPU, on the active mesh.

    Args:
        seed: An int, or a Tensor with one element on each rank.
    """,
)
manual_seed_all_cuda_remote = _of_torch(
    "torch.cuda.manual_seed_all",
    "inspect",
    """Seeds the generators of all the GPUs that each rank of the active mesh sees.

    Args:
        seed: An int, or a Tensor with one element on each rank.
    """,
)
get_rng_state_all_cuda_remote = _of_torch(
    "torch.cuda.get_rng_state_all",
    None,
    """Returns a list of Tensors, with the generator's state for each GPU that a rank sees.""",
)
set_rng_state_all_cuda_remote = _of_torch(
    "torch.cuda.set_rng_state_all",
    "inspect",
    """Sets the generator's state for each GPU that a rank sees.

    Args:
        new_states: A result of `get_rng_state_all_cuda_remote`.
    """,
)

"""The workers' random generators, with their states as Tensors."""

import os
from typing import Any, NamedTuple

import torch

from monarch.tensor_engine._calls.remote import Remote

__all__ = ["State", "get_state", "make_deterministic", "new_state", "set_state"]


class State(NamedTuple):
    """The states of each rank's random generators, as Tensors of bytes.

    Args:
        cpu: The state of the CPU's generator.
        cuda: The state of the GPU's. It is empty where there is no GPU.
    """

    cpu: Any
    cuda: Any


def get_state() -> State:
    """Returns the generators' `State` on each rank of the active mesh, after the ops so far."""
    state: State = Remote(_get_state)()
    return state


def set_state(state: State) -> None:
    """Sets the generators on each rank of the active mesh, for the ops that follow.

    Args:
        state: A result of `get_state` or `new_state`.
    """
    Remote(_set_state, "inspect")(State(*state))


def new_state(seed: Any) -> State:
    """Makes the state that a seed would give on each rank. The generators stay as they are.

    Args:
        seed: An int, or a Tensor with one element on each rank, such as `mesh.rank("gpus")`.

    Returns:
        A `State` for `set_state`.
    """
    state: State = Remote(_new_state)(seed)
    return state


def make_deterministic() -> None:
    """Makes torch choose deterministic kernels on each rank of the active mesh. It sets no seed."""
    Remote(_make_deterministic, "inspect")()


def _get_state() -> State:
    has_gpu = torch.cuda.is_available()
    cuda = torch.cuda.get_rng_state() if has_gpu else torch.empty(0, dtype=torch.uint8)
    return State(torch.get_rng_state(), cuda)


def _set_state(state: State) -> None:
    torch.set_rng_state(state.cpu.clone())  # it ignores a view's offset
    if state.cuda.numel():
        torch.cuda.set_rng_state(state.cuda.clone())


def _new_state(seed: Any) -> State:
    cpu, cuda = torch.Generator().manual_seed(int(seed)).get_state(), _get_state().cuda
    if not cuda.numel():
        return State(cpu, cuda)
    try:
        torch.cuda.manual_seed(int(seed))
        return State(cpu, torch.cuda.get_rng_state())
    finally:
        torch.cuda.set_rng_state(cuda)


def _make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False

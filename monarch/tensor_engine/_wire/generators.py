"""What a rank does to its random generators when the script seeds, saves or restores its own."""

import warnings
import zlib
from typing import Any, Final

import torch

from monarch.runtime import ids
from monarch.runtime.proc import Proc, context
from monarch.tensor_engine._wire.trees import Opaque

_LOW: Final = 1 << 32  # the CPU's generator heeds only these bits of a seed
_STEP: Final = 0x9E3779B3  # between the seeds of neighbouring ranks


class Saved(Opaque):
    def __init__(self, cpu: Any, cuda: Any) -> None:
        self.cpu = cpu
        self.cuda = cuda


def save() -> Saved:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    return Saved(torch.default_generator.get_state(), cuda)


def restore(saved: Saved) -> None:
    _warn_if_shared("a checkpoint that has dropout gets wrong gradients")
    torch.default_generator.set_state(saved.cpu)
    if saved.cuda is not None:
        torch.cuda.set_rng_state(saved.cuda)


def seed(number: int) -> None:
    _warn_if_shared("torch.manual_seed does not make their draws repeatable")
    lanes = _proc().feature(_Lanes)
    torch.default_generator.manual_seed(lanes.seed_for("cpu", torch.initial_seed(), number))
    if torch.cuda.is_available():
        torch.cuda.manual_seed(lanes.seed_for("cuda", torch.cuda.initial_seed(), number))


class _Lanes:
    """Each generator's seed is the script's plus a multiple of its *lane*, which is its rank.

    But ranks that the user has seeded alike must go on drawing alike. So a seed that is too small
    to have come by chance gives its generator a lane instead. The high bits of our own seeds name
    the lane, by which we know them again.
    """

    def __init__(self, proc: Proc) -> None:
        self._rank = ids.rank_of(proc.id)
        self._lanes: dict[str, int] = {}

    def seed_for(self, device: str, current: int, number: int) -> int:
        lane = self._lanes.get(device, self._rank)
        if current < _LOW:
            lane = current - number
        elif current // _LOW != _tag(lane):
            lane = self._rank
        self._lanes[device] = lane
        return _tag(lane) * _LOW + (number + lane * _STEP) % _LOW


def _tag(lane: int) -> int:
    return zlib.crc32(str(lane).encode()) >> 1 | 1


def _proc() -> Proc:
    instance = context.running()
    assert instance is not None
    return instance.proc


def _warn_if_shared(consequence: str) -> None:
    proc = _proc()
    if proc.backend.shares_process and ids.rank_of(proc.id):
        warnings.warn(
            f"The ranks of a local_proc_mesh share one random generator, so {consequence}."
            " Use proc_mesh or a Simulation.",
            stacklevel=1,
        )

"""Spares a rank the work that torch does for every rank of the world, and then throws away."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import device_mesh, distributed_c10d


class _Chunks:
    """As `torch.chunk`, filled up with empty ones. FSDP looks at two for each parameter."""

    def __init__(self, tensor: Tensor, num_chunks: int, dim: int) -> None:
        self._tensor, self._count, self._dim = tensor, num_chunks, dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: int) -> Tensor:
        length = self._tensor.shape[self._dim]
        each = -(-length // self._count)
        if (start := range(self._count)[place] * each) >= length > 0:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(each, length - start))


def _new_mesh_group(ranks: Any = None, **options: Any) -> Any:
    """A mesh has every rank make every group. Of another's, a rank keeps only the count."""
    if ranks is None or dist.get_rank() in ranks or options.get("use_local_synchronization"):
        return dist.new_group(ranks=ranks, **options)
    distributed_c10d._world.group_count += 1
    return dist.GroupMember.NON_GROUP_MEMBER


def take_shortcuts() -> None:
    """For good, so only in a rank's own process. Without one, an estimate is only slower."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    fsdp: Any = _fsdp_param
    fsdp._chunk_with_empty = _Chunks
    mesh: Any = device_mesh
    mesh.new_group = _new_mesh_group

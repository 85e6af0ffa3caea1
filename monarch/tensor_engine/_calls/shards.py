"""Copying one rank's values of some Tensors to the script."""

from collections.abc import Mapping
from typing import Any

from monarch.tensor_engine._calls.fetch import Future
from monarch.tensor_engine._calls.remote import Remote, remote_identity
from monarch.tensor_engine._objects.mesh import no_mesh
from monarch.tensor_engine._sending.client import block_on
from monarch.tensor_engine._wire.commands import FETCH

_fetcher = Remote(remote_identity, "inspect", FETCH)


def fetch_shard(
    obj: Any, shard: Mapping[str, int] | None = None, **coordinates: int
) -> Future[Any]:
    """Starts to copy one rank's values of some Tensors to the script.

    Args:
        obj: A Tensor, or a tree of lists, tuples and dicts with Tensors in it.
        shard: The rank's coordinate in every dimension. The default is the first rank.
        **coordinates: The same, as keywords.

    Returns:
        A Future of `obj`, with each Tensor replaced by an ordinary one, on the CPU and without
        grad.

    Raises:
        KeyError: A coordinate is for a dimension that the mesh lacks.
        ValueError: There are coordinates for only some dimensions.
    """
    return _fetcher.call_on_shard_and_fetch(obj, shard={**(shard or {}), **coordinates})


def inspect(obj: Any, shard: Mapping[str, int] | None = None, **coordinates: int) -> Any:
    """Copies one rank's values of some Tensors to the script, and waits for them.

    `inspect(None)` waits for the active stream on every rank.

    Args:
        obj: A Tensor, or a tree of lists, tuples and dicts with Tensors in it.
        shard: The rank's coordinate in every dimension. The default is the first rank.
        **coordinates: The same, as keywords.

    Returns:
        `obj`, with each Tensor replaced by an ordinary one, on the CPU and without grad.

    Raises:
        KeyError: A coordinate is for a dimension that the mesh lacks.
        ValueError: There are coordinates for only some dimensions.
        RemoteException: A value depends on an op that failed.
        DeviceException: The engine has lost a worker.
    """
    return block_on(fetch_shard(obj, shard, **coordinates))


def show(obj: Any, shard: Mapping[str, int] | None = None, **coordinates: int) -> Any:
    """Fetches one rank's values of some Tensors, as `inspect` does, and draws them with
    `torchshow`.

    Args:
        obj: A Tensor, or a tree of lists, tuples and dicts with Tensors in it.
        shard: The rank's coordinate in every dimension. The default is the first rank.
        **coordinates: The same, as keywords.

    Returns:
        What `torchshow.show` returns.

    Raises:
        ImportError: `torchshow` is not installed. The errors of `inspect` apply too.
    """
    try:
        import torchshow
    except ImportError as error:
        error.add_note("monarch.show draws with torchshow: pip install torchshow")
        raise
    value = inspect(obj, shard, **coordinates)
    with no_mesh.activate():
        return torchshow.show(value)

import contextlib
import itertools
from unittest import mock

import pytest
import torch

import monarch
from monarch.tensor_engine._sending.engine import Engine

ALL = ("hosts", "gpus")


def local():
    return monarch.no_mesh.activate()


def points(mesh):
    indices = itertools.product(*map(range, mesh.sizes.values()))
    return [dict(zip(mesh.sizes, index, strict=True)) for index in indices]


def shards(tensor):
    futures = [monarch.fetch_shard(tensor, point) for point in points(tensor.mesh)]
    return [future.result() for future in futures]


def values(tensor):
    return [shard.tolist() for shard in shards(tensor)]


def value(tensor, **coordinates):
    return monarch.inspect(tensor, **coordinates).tolist()


def ranks(mesh):
    """0.0, 1.0, 2.0 and 3.0 on the four ranks."""
    return mesh.rank(ALL).float()


def assert_close(actual, expected, **options):
    with local():
        torch.testing.assert_close(actual, expected, **options)


def like_first(tensor, *_, **__):
    return torch.empty_like(tensor)


def _fail_on(tensor, number, message="planted"):
    if tensor.flatten()[0].item() == number:
        raise ArithmeticError(message)
    return tensor.clone()


fail_on = monarch.remote(_fail_on, propagate=like_first)


def failure_of(tensor, **coordinates):
    with pytest.raises(monarch.RemoteException) as caught:
        monarch.inspect(tensor, **coordinates)
    return caught.value


@contextlib.contextmanager
def refused(error, match=None):
    """The block raises, and issues nothing."""
    spy = mock.patch.object(Engine, "submit", autospec=True, side_effect=Engine.submit)
    with spy as submit, pytest.raises(error, match=match) as caught:
        yield caught
    assert submit.call_count == 0

"""The door from meshes and endpoints to the tensor engine, which loads torch."""

from typing import Any


def engine() -> Any:
    from monarch.tensor_engine import _actors

    return _actors
